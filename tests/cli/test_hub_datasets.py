"""Hub data sets, against a stand-in for the hub on localhost."""

import gzip
import io
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import checkpoint, needs, synthetic, texts
from support.hub import COMMIT, DATA_ID, Hub, serving

SOURCE = f"hf:{DATA_ID}"
SMALL = ["--method", "gptq", "--samples", 4, "--seq-len", 32, "--threads", 1]


def rows(*lines):
    return texts.jsonl({"text": line} for line in lines).encode()


def parquet(lines):
    table, stream = needs.module("pyarrow").table({"text": lines}), io.BytesIO()
    needs.module("pyarrow.parquet").write_table(table, stream, row_group_size=200)
    return stream.getvalue()


def noise(count):
    choose = random.Random(0)
    return [choose.randbytes(500).hex() for _ in range(count)]


@pytest.fixture
def hub(quench, tmp_path):
    with serving(Hub(quench, synthetic.write(tmp_path / "model"), tmp_path / "home")) as hub:
        yield hub


def read(hub, suffix, **env):
    return texts.read(hub.quench, hub.folder, SOURCE + suffix, env=hub.env | env)


def refusal(hub, source, **env):
    return texts.refusal(hub.quench, hub.folder, source, env=hub.env | env)


def test_splits_by_the_names_of_files(hub):
    hub.files = {
        "README.md": b"no",
        "dataset_infos.json": b"{}",
        "data/train_sft-00001-of-00002-ab.parquet": parquet(["b"]),
        "data/train_sft-00000-of-00002-cd.parquet": parquet(["a"]),
        "data/train_gen-00000-of-00001.parquet": parquet(["gen"]),
        "é, more/wiki.valid.jsonl.gz": gzip.compress(rows("valid")),
        "latest.jsonl": rows("one file"),
    }
    assert read(hub, ":train_sft") == read(hub, "") == ["a", "b"]
    assert read(hub, ":validation") == ["valid"]
    assert read(hub, ":latest.jsonl") == ["one file"]
    assert "one of train_sft, train_gen, validation" in refusal(hub, f"{SOURCE}:test")


def test_tables_in_a_long_listing(hub):
    hub.page = 2
    hub.files = {f"train-{i}.csv": texts.table([{"text": i}], "csv") for i in "abcde"}
    hub.files |= {"train notes.txt": b"no", "test.arrow": texts.table([{"text": "t"}], "arrow")}
    assert read(hub, "") == [*"abcde"]
    assert read(hub, ":test") == ["t"]


def test_configurations_and_splits_by_the_card(hub):
    hub.files = {name: rows(name) for name in ["x/1.jsonl", "x/2.jsonl", "y/deep/3.jsonl"]}
    splits = [{"split": "train", "path": "x/1*"}, {"split": "held", "path": ["x/2.jsonl"]}]
    configs = [
        {"config_name": "x", "data_files": splits},
        {"config_name": "y", "data_files": "y/**"},
    ]
    hub.card = {"configs": configs}
    assert read(hub, "/x:held") == ["x/2.jsonl"]
    assert read(hub, "/y:train") == ["y/deep/3.jsonl"]
    assert "NAME is one of x, y" in refusal(hub, f"{SOURCE}:train")
    configs[0]["default"] = True
    assert read(hub, "@main") == ["x/1.jsonl"]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz"])
def test_just_enough_is_downloaded(quench, hub, tmp_path, kind):
    lines = noise(6000)
    content = parquet(lines) if kind == "parquet" else rows(*lines)
    content = gzip.compress(content, 1) if kind.endswith("gz") else content
    hub.files = {f"train-{i}.{kind}": content for i in range(2)}
    options = [*SMALL, "--dataset", DATA_ID, "--dataset_split", "train"]
    predicted = quench.json("plan", hub.folder, *options, env=hub.env)["ram_peak_bytes"]
    assert not hub.requests
    command = ["run", hub.folder, "-o", tmp_path / "remote", *options]
    assert quench.measure(*command, env=hub.env)[1] <= predicted
    assert 0 < hub.sent < 1.1 * 2**20 < len(content) / 2
    (tmp_path / "first.jsonl").write_bytes(rows(lines[0][:128]))
    quench.convert(hub.folder, tmp_path / "local", *SMALL, "--calib", tmp_path / "first.jsonl")
    remote, local = (checkpoint.digests(tmp_path / name) for name in ("remote", "local"))
    assert remote["model.safetensors"] == local["model.safetensors"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_of_several_blocks_is_whole_and_then_cached(hub, ranges):
    hub.files, hub.ranges = {"a.parquet": parquet(noise(600))}, ranges
    assert "HF_HUB_OFFLINE" in refusal(hub, SOURCE, HF_HUB_OFFLINE="1")
    assert read(hub, ":train") == noise(600)
    assert read(hub, ":train", HF_HUB_OFFLINE="1") == noise(600)


def test_several_readers_share_the_cache(hub):
    hub.files = {"a.jsonl": rows("one")}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [hub] * 4, [""] * 4)) == [["one"]] * 4


def test_a_run_stays_with_its_commit(quench, hub, tmp_path):
    hub.files = {"train.jsonl": rows(*texts.sentences(9))}
    read(hub, "")
    options = [*SMALL, "--calib", f"{SOURCE}:train"]
    first = quench.convert(hub.folder, tmp_path / "first", *options, env=hub.env)
    recipe = tmp_path / "stored.yaml"
    quench("recipe", first["id"], "-o", recipe)
    assert f"{SOURCE}@{COMMIT}:train" in recipe.read_text()
    shutil.rmtree(hub.home)
    hub.commit = "d" * 40
    quench.convert(hub.folder, tmp_path / "again", "--recipe", recipe, "--threads", 1, env=hub.env)
    assert checkpoint.digests(tmp_path / "first") == checkpoint.digests(tmp_path / "again")


def test_the_token_goes_to_the_hub_alone(hub):
    hub.files = {"train.parquet": parquet(["secret"])}
    assert read(hub, "", HF_TOKEN="key") == ["secret"]
    sent = {(stored, headers["Authorization"]) for stored, _, _, headers in hub.requests}
    assert sent == {(False, "Bearer key"), (True, None)}


def test_names_from_the_server_stay_in_the_cache(hub, tmp_path):
    outside = tmp_path / "train.jsonl"
    outside.write_bytes(rows("private"))
    hub.files = dict.fromkeys(["../" * 5 + "train.jsonl", str(outside)], rows("served"))
    assert "no Parquet, JSON, Arrow, CSV or text files" in refusal(hub, SOURCE)
    hub.commit = "../../.."
    answer = hub.quench.json("tokenize", hub.folder, f"{SOURCE}@main", code=1, env=hub.env)
    assert "did not answer as a hub does" in answer["error"]


def test_refusals(hub):
    assert "hf:OWNER/NAME:SPLIT" in refusal(hub, "hf:wikitext")
    assert "nor a data set" in refusal(hub, "hf:owner/misspelt")
    hub.status = 401
    assert "HF_TOKEN" in refusal(hub, SOURCE)
