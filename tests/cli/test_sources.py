"""Everything in a source reaches the output, and a damaged source or a bad output is refused."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from support import checkpoint, faults, synthetic
from support.checkpoint import Checkpoint, digests

RTN = ["--method", "rtn"]
STRANGERS = {
    "mtp.fc.weight": (128, 256),
    "visual.blocks.0.attn.qkv.weight": (192, 64),
    "visual.patch_embed.proj.weight": (8, 3, 2, 2),
    "model.layers.0.self_attn.rotary_emb.inv_freq": (16,),
}
SIDE_FILES = {
    "chat_template.jinja": b"{{ messages }}\r\n",
    "generation_config.json": b'{"eos_token_id":[2,  7]}',
    "tokenizer.model": bytes(range(256)),
}


@pytest.fixture
def model(tmp_path):
    return synthetic.write(tmp_path / "model", shards=2)


@pytest.fixture
def with_extras(synthetic_model):
    """Layer 2 is a prediction layer, beyond the configured count."""
    return synthetic_model("glm4_moe", num_nextn_predict_layers=1, extra=STRANGERS)


def test_what_is_not_quantized_is_copied(quench, with_extras, calibration, tmp_path):
    quench.convert(with_extras, tmp_path / "out", *calibration())
    source, output = Checkpoint(with_extras), Checkpoint(tmp_path / "out")
    kept = [name for name in source if name.removesuffix(".weight") not in output.quantized]
    assert {*STRANGERS, *(name for name in source if "layers.2." in name)} < set(kept)
    for name in kept:
        assert output.entries[name]["dtype"] == source.entries[name]["dtype"]
        assert np.array_equal(output.stored(name), source.stored(name)), name

    linears = {name.removesuffix(".weight") for name in kept if source.stored(name).ndim == 2}
    listed = output.config["quantization_config"]["ignore"]
    patterns = [each[3:] if each.startswith("re:") else re.escape(each) + "$" for each in listed]
    ignored = {name for name in linears | output.quantized if re.match("|".join(patterns), name)}
    assert ignored | {"model.embed_tokens"} == linears


def test_extras_are_rounded_or_dropped_on_request(quench, with_extras, calibration, tmp_path):
    rules = ["--set", "model.layers.2.mlp.experts.*=W4A16", "--set", "mtp.fc=drop"]
    report = quench.convert(with_extras, tmp_path / "out", *calibration(), *rules)
    output, expert = Checkpoint(tmp_path / "out"), "model.layers.2.mlp.experts.3.up_proj"
    assert expert in output.quantized
    assert [m["error_kind"] for m in report["modules"] if m["name"] == expert] == ["weight"]
    assert not [name for name in output if name.startswith("mtp.")]


def test_side_files_are_copied_through_links(quench, model, tmp_path):
    """As in the hub cache, where every file is a link."""
    for name, content in SIDE_FILES.items():
        (model / name).write_bytes(content)
    (model / "pytorch_model.bin.index.json").write_text("{}")
    snapshot, output = tmp_path / "snapshot", tmp_path / "out"
    snapshot.mkdir()
    for path in model.iterdir():
        (snapshot / path.name).symlink_to(f"../model/{path.name}")

    quench.convert(snapshot, output, *RTN)
    for name in (*SIDE_FILES, "tokenizer.json", "tokenizer_config.json"):
        assert (output / name).read_bytes() == (model / name).read_bytes()
    assert not [path for path in output.iterdir() if path.is_symlink()]
    assert not (output / "pytorch_model.bin.index.json").exists()
    written = Checkpoint(output)
    assert Checkpoint(model).config.items() <= written.config.items()
    for index in output.glob("*.index.json"):
        places = {name: entry["path"].name for name, entry in written.entries.items()}
        assert json.loads(index.read_text())["weight_map"] == places


def test_tied_embeddings_get_no_head(quench, synthetic_model, calibration, tmp_path):
    quench.convert(synthetic_model(tie_word_embeddings=True), tmp_path / "out", *calibration())
    assert not [name for name in Checkpoint(tmp_path / "out") if name.startswith("lm_head")]


def test_an_unknown_architecture_is_only_rounded(quench, model, calibration, tmp_path):
    checkpoint.edit_config(model, model_type="novel", architectures=["NovelForCausalLM"])
    message = quench.convert(model, tmp_path / "out", *calibration(), code=2)["error"]
    assert "novel" in message and "rtn" in message
    assert len(quench.convert(model, tmp_path / "out", *RTN, "--unverified")["modules"]) == 14


def truncated_shard(model):
    shard = max(model.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    return [], [shard.name, "truncated"]


def missing_shard(model):
    shard = max(model.glob("*.safetensors"))
    shard.unlink()
    return [], [shard.name]


def lfs_pointer(model):
    shard = min(model.glob("*.safetensors"))
    shard.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    return [], [shard.name, "LFS"]


def quantized_source(model):
    checkpoint.edit_config(model, quantization_config={"quant_method": "bitsandbytes", "bits": 4})
    return [], ["bitsandbytes"]


def bad_pattern(_):
    return ["--ignore", "re:(mlp"], ["(mlp", "parenthesis"]


def idle_rule(_):
    return ["--set", "model.layers.0.mlp.dwn_proj=W8A16"], ["dwn_proj", "down_proj"]


@pytest.mark.parametrize(
    "spoil", [truncated_shard, missing_shard, lfs_pointer, quantized_source, bad_pattern, idle_rule]
)
def test_refused_before_any_work(quench, model, tmp_path, spoil):
    options, words = spoil(model)
    message = quench("run", model, "-o", tmp_path / "out", *RTN, *options, code=2).stderr
    assert all(word in message for word in words), message
    assert not list(tmp_path.glob("out*"))


def test_an_existing_output_is_refused(quench, model, tmp_path):
    output = shutil.copytree(model, tmp_path / "out")
    message = quench("run", model, "-o", output, *RTN, code=2).stderr
    assert str(output) in message and "exists" in message
    assert digests(output) == digests(model)


@pytest.mark.parametrize("output", ["model", "model/out", "link", "link/out", "model/../model/out"])
def test_the_source_is_never_written_to(quench, model, tmp_path, output):
    (tmp_path / "link").symlink_to(model)
    before = digests(model)
    quench("run", model, "-o", tmp_path / output, *RTN, code=2)
    assert digests(model) == before


def test_a_foreign_folder_named_like_a_partial_output_is_kept(quench, model, tmp_path):
    precious = tmp_path / "out.partial" / "data" / "notes.txt"
    precious.parent.mkdir(parents=True)
    precious.write_text("mine")
    assert "out.partial" in quench("run", model, "-o", tmp_path / "out", *RTN, code=2).stderr
    assert precious.read_text() == "mine"


def test_too_little_disk_is_refused(quench, tmp_path):
    """The source is a sparse file. Writes are made to fail, in case the run starts after all."""
    model = synthetic.write(tmp_path / "model")
    weights, size = model / "model.safetensors", 2 * shutil.disk_usage(tmp_path).free
    source = Checkpoint(model)
    tensors = {name: np.array(source.stored(name)) for name in source}
    entries = {name: ("BF16", values.shape) for name, values in tensors.items()}
    checkpoint.write(model, {**entries, "ballast": ("U8", (size,))}, lambda n: tensors.get(n, []))
    os.truncate(weights, weights.stat().st_size + size)

    assert "disk" in quench("plan", model, *RTN, "-o", tmp_path / "out").stdout
    guard = faults.full_disk_from(faults.WEIGHT_WRITES, 1)
    assert "disk" in quench("run", model, *RTN, "-o", tmp_path / "out", env=guard, code=3).stderr
    assert not list(tmp_path.glob("out*"))
