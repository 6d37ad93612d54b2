"""Threads, budgets, devices and reuse change how a run goes, and never what it writes."""

import pytest

from support import program, tokens
from support.checkpoint import Checkpoint, digests

# Wider than a tile, so that work is really shared out.
WIDE = {"hidden_size": 384, "intermediate_size": 640, "num_attention_heads": 6, "head_dim": 64}
FOUR_LAYERS = {"num_hidden_layers": 4}
LATE_CHANGE = ["--set", "model.layers.2.mlp.*=W8A16"]

families = pytest.mark.parametrize("family", ["llama", "glm4_moe"])


@pytest.fixture
def written(quench, tmp_path_factory):
    """written(model, *options): the digests of a conversion."""

    def convert(model, *options, by=quench):
        output = tmp_path_factory.mktemp("same") / "out"
        by.convert(model, output, *options)
        return digests(output)

    return convert


@pytest.fixture
def uneven(tmp_path):
    """Calibration rows of many lengths."""
    rows = [tokens.random_rows(1, 2 + 53 * i % 256, seed=i)[0] for i in range(24)]
    return tokens.options(tmp_path / "uneven.jsonl", rows)


@families
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_any_thread_count(written, synthetic_model, uneven, family, method):
    job = [synthetic_model(family, **WIDE), "--method", method, *uneven]
    one, two, five = (written(*job, "--threads", threads) for threads in (1, 2, 5))
    assert one == two == five


@families
def test_tightest_and_loosest_budget(
    quench, written, synthetic_model, calibration, family, tmp_path
):
    job = [synthetic_model(family, **WIDE), *calibration(48, 256)]
    loose = quench.json("plan", *job, "--max-ram", "16G")
    least = loose["min_ram_bytes"]
    assert loose["scratch_bytes"] == 0
    assert quench.json("plan", *job, "--max-ram", least)["scratch_bytes"] > 0

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    expected = written(*job, "--max-ram", "16G")
    for budget in (least, (least + loose["ram_peak_bytes"]) // 2):
        assert written(*job, "--max-ram", budget, "--scratch", scratch) == expected
    assert not list(scratch.iterdir())


@families
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_device_that_the_host_cannot_read(
    quench, written, synthetic_model, uneven, family, method
):
    sealed = program.Quench(quench.database, program.tool("quench-sealed"))
    job = [synthetic_model(family), "--method", method, *uneven]
    on_sealed = written(*job, "--device", "sealed", by=sealed)
    assert "sealed" in quench.json("runs")[0]["kernels"]
    assert on_sealed == written(*job, "--device", "cpu")


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3"])
def test_what_a_backend_lacks_runs_on_the_host(quench, tiny_model, uneven, tmp_path, family):
    sealed = program.Quench(quench.database, program.tool("quench-sealed"))
    job, lacking = [tiny_model(family), *uneven, "--device"], {"SEALED_LACKS": "1"}
    said = sealed("plan", *job, "sealed", env=lacking).stdout
    assert "sealed has no kernel for attention, so that runs on the CPU" in said
    assert "no kernel" not in sealed("plan", *job, "sealed").stdout
    sealed.convert(job[0], tmp_path / "helped", *job[1:], "sealed", env=lacking)
    quench.convert(job[0], tmp_path / "plain", *job[1:], "cpu")
    assert digests(tmp_path / "helped") == digests(tmp_path / "plain")


def test_shards_do_not_matter(written, synthetic_model, calibration):
    whole, sharded = (written(synthetic_model(shards=n), *calibration()) for n in (1, 3))
    assert whole == sharded


@families
@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ([], 4),
        (LATE_CHANGE, 2),
        (["--set", "model.layers.0.self_attn.*=W8A16"], 0),
        (["--damp", 0.1], 0),
    ],
    ids=str,
)
def test_reuse(quench, synthetic_model, calibration, tmp_path, family, change, reused):
    job = [synthetic_model(family, **FOUR_LAYERS), *calibration(), "--serve", "vllm"]
    quench("run", *job, "-o", tmp_path / "first")
    fork = quench.json("run", *job, *change, "-o", tmp_path / "fork")
    fresh = quench.convert(job[0], tmp_path / "fresh", *job[1:], *change)
    assert (fork["layers_reused"], fresh["layers_reused"]) == (reused, 0)
    assert digests(tmp_path / "fork") == digests(tmp_path / "fresh")
    assert fork["modules"] == fresh["modules"]


def test_data_free_layers_are_reused_one_by_one(quench, written, synthetic_model, tmp_path):
    job = [synthetic_model(**FOUR_LAYERS), "--method", "rtn"]
    quench("run", *job, "-o", tmp_path / "first")
    assert quench.json("run", *job, *LATE_CHANGE, "-o", tmp_path / "fork")["layers_reused"] == 3
    assert digests(tmp_path / "fork") == written(*job, *LATE_CHANGE)


def test_other_tokens_or_weights_reuse_nothing(quench, synthetic_model, calibration, tmp_path):
    quench("run", synthetic_model(), *calibration(), "-o", tmp_path / "first")
    others = {
        "tokens": [synthetic_model(), *calibration(seed=1)],
        "weights": [synthetic_model(seed=1), *calibration()],
    }
    for name, job in others.items():
        assert quench.json("run", *job, "-o", tmp_path / name)["layers_reused"] == 0


def test_an_altered_output_is_not_copied(quench, synthetic_model, calibration, tmp_path):
    job = [synthetic_model(**FOUR_LAYERS), *calibration()]
    quench("run", *job, "-o", tmp_path / "first")
    expected = digests(tmp_path / "first")
    first, name = Checkpoint(tmp_path / "first"), "model.layers.1.mlp.up_proj.weight_packed"
    first[name] = first[name] ^ 1
    assert 1 <= quench.json("run", *job, "-o", tmp_path / "second")["layers_reused"] < 4
    assert digests(tmp_path / "second") == expected
