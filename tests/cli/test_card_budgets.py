"""Where data lives when a card is short of memory. The CPU plays the card, which is quicker."""

import itertools
import json
import shutil

import numpy as np
import pytest

from support import faults, program, synthetic
from support.checkpoint import Checkpoint, digests, file_digests

long = pytest.mark.long
MOE = {**synthetic.SMALLEST, "n_routed_experts": 4, "num_hidden_layers": 2}


@pytest.fixture
def apart(quench, cards, monkeypatch):
    for name, value in {**cards("2G", "2G"), "QUENCH_SKIP_SELF_TEST": "1"}.items():
        monkeypatch.setenv(name, value)
    return program.Quench(quench.database, program.tool("quench-sealed"))


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ("--method gptq", "apart:0"),
        pytest.param("--method best", "apart:0", marks=long),
        pytest.param("--method imatrix", "apart:0", marks=long),
        pytest.param("--method best", "apart:0,apart:1", marks=long),
    ],
)
def test_rows_on_the_card_in_ram_and_on_disk(
    apart, synthetic_model, calibration, tmp_path, options, device
):
    """A worker has over two batches of tokens, and the places change within batches."""
    workers = device.count("apart")
    model = synthetic_model("glm4_moe", **MOE)
    job = [*calibration(600 * workers, 64), *options.split(), "--device", device, "--threads", 1]
    env = {"QUENCH_COMMIT_SECONDS": "0"}  # snapshots take the rows from wherever they are

    def plan(*budget):
        return apart.json("plan", model, *job, *budget, code=None)

    roomy, least = plan(), plan("--max-vram", "1M")["vram_peak_bytes"]
    vram = ["--max-vram", (3 * least + roomy["vram_peak_bytes"]) // 4]
    in_ram = plan(*vram)
    ram = ["--max-ram", (roomy["ram_peak_bytes"] + in_ram["ram_peak_bytes"]) // 2]
    assert (in_ram["strategy"], in_ram["scratch_bytes"]) == (
        "activations on the card and in RAM",
        0,
    )
    assert plan(*vram, *ram)["strategy"] == "activations on the card, in RAM and on disk"

    apart.convert(model, tmp_path / "roomy", *job)
    apart.convert(model, tmp_path / "tight", *job, *vram, *ram, env=env)
    assert digests(tmp_path / "tight") == digests(tmp_path / "roomy")


@pytest.mark.parametrize("device", ["apart:0", pytest.param("apart:0,apart:1", marks=long)])
def test_experts_inputs_that_leave_the_card_and_return(
    apart, synthetic_model, calibration, tmp_path, device
):
    """One expert gets every token, which is more than the room for an expert's recent rows."""
    shape = {**MOE, "n_routed_experts": 64, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = shutil.copytree(synthetic_model("glm4_moe", **shape), tmp_path / "model")
    Checkpoint(model)["model.layers.0.mlp.gate.e_score_correction_bias"] = np.eye(64)[5]
    job = [*calibration(600 * device.count("apart"), 64), "--method", "best", "--device", device]
    job += ["--threads", 1]

    def peak(*budget):
        return apart.json("plan", model, *job, *budget, code=None)["vram_peak_bytes"]

    vram = ["--max-vram", (peak() + peak("--max-vram", "1M")) // 2]
    assert apart.json("plan", model, *job, *vram)["strategy"].endswith("on the card and in RAM")
    apart.convert(model, tmp_path / "roomy", *job)
    apart.convert(model, tmp_path / "tight", *job, *vram)
    assert digests(tmp_path / "tight") == digests(tmp_path / "roomy")


@pytest.mark.parametrize(
    ("dtype", "workers", "options"),
    [
        ("BF16", 1, "--method gptq"),
        ("BF16", 2, "--method best --ignore model.layers.1.self_attn.o_proj"),
        ("F16", 1, "--method best"),
        ("F32", 2, "--method gptq --format dense"),
        pytest.param("BF16", 2, "--method gptq --asym", marks=long),
        pytest.param("BF16", 1, "--method best --emit-adapter 4", marks=long),
        pytest.param("BF16", 1, "--method best --format gguf --scheme Q4_0", marks=long),
    ],
)
def test_weights_held_on_the_card_are_the_outputs(
    apart, synthetic_model, calibration, tmp_path, dtype, workers, options
):
    """The CPU holds none: it reads originals from the source, and decodes from the output."""
    job = [*calibration(), *options.split()]
    model, name = synthetic_model("glm4_moe", dtype=dtype), "out" + ".gguf" * ("gguf" in options)
    reports = []
    for device in ("cpu", "apart"):
        (tmp_path / device).mkdir()
        place = ",".join(f"apart:{i}" if device == "apart" else device for i in range(workers))
        reports.append(apart.convert(model, tmp_path / device / name, *job, "--device", place))
    assert reports[0]["modules"] == reports[1]["modules"]
    assert file_digests(tmp_path / "apart") == file_digests(tmp_path / "cpu")


def test_a_write_that_fails_behind_the_card(apart, synthetic_model, calibration, tmp_path):
    """Modules are written on a thread of their own, whose failure must end the run."""
    job = [synthetic_model("glm4_moe"), *calibration(), "--device", "apart:0"]
    full = faults.full_disk_from(faults.WEIGHT_WRITES, 50)
    failure = apart.convert(job[0], tmp_path / "out", *job[1:], env=full, code=4)
    assert "space" in failure["error"] and apart.json("show", 1)["layers_done"] == 1
    apart("resume")
    apart.convert(job[0], tmp_path / "whole", *job[1:])
    assert digests(tmp_path / "out") == digests(tmp_path / "whole")


def plan_glm(quench, shared, samples, *options):
    job = [shared / "configs" / "GLM-4.6", "--recipe", "experts-only", "--samples", samples]
    budget = ["--device", "cuda:0", "--max-vram", "24G", "--max-ram", "128G"]
    return quench.json("plan", *job, *budget, *options)


def test_time_grows_about_as_the_samples_do(quench, shared, tmp_path):
    """The card is full at about 140 samples."""
    text = tmp_path / "text.txt"
    text.write_text("word " * 400_000)
    plans = {count: plan_glm(quench, shared, count, "--calib", text) for count in (128, 160, 200)}
    for count, plan in plans.items():
        assert (plan["calibration_tokens"], plan["scratch_bytes"]) == (2048 * count, 0)
        assert plan["seconds"] / plans[128]["seconds"] <= 1.1 * count / 128
    seconds = [plan["seconds"] for plan in plans.values()]
    assert all(fewer < more for fewer, more in itertools.pairwise(seconds))


def test_samples_that_the_text_cannot_give_take_no_time(quench, shared):
    fewer, more = (plan_glm(quench, shared, count) for count in (160, 400))
    assert fewer["calibration_tokens"] == more["calibration_tokens"] < 160 * 2048
    assert fewer["seconds"] == more["seconds"] and fewer["ram_peak_bytes"] < more["ram_peak_bytes"]


@pytest.mark.parametrize(("method", "vram"), [("gptq", "11G"), ("best", "16G")])
def test_a_small_card_computes_inner_activations_twice(quench, shared, method, vram):
    job = [shared / "configs" / "Llama-3.1-8B", "--method", method, "--samples", 128]
    plan = quench.json("plan", *job, "--seq-len", 2048, "--device", "cuda:0", "--max-vram", vram)
    assert plan["strategy"].endswith("computed twice") and plan["scratch_bytes"] == 0


def test_a_real_vocabulary_does_not_shorten_a_cards_batches(quench, shared, tmp_path):
    """Else the counts of tests/cuda/test_counts.py, with a tiny one, would not hold."""
    config = json.loads((shared / "configs" / "Llama-3.1-8B" / "config.json").read_text())

    def least_activations(vocabulary):
        (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
        job = [tmp_path, "--method", "gptq", "--device", "cuda:0", "--max-vram", "1M"]
        return quench.json("plan", *job, code=3)["worst"]["activations"]

    assert least_activations(128256) == least_activations(512)
