"""Merging an adapter while reading, and writing one that corrects the rounding."""

import json
import shutil
import signal

import numpy as np
import pytest

from support import MIB, adapters, faults, plans, program, tokens
from support.checkpoint import Checkpoint, digests

RTN = ["--method", "rtn"]
Q = "model.layers.0.self_attn.q_proj"
long = pytest.mark.long


@pytest.fixture
def model(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture
def adapter(model, tmp_path):
    return adapters.random(model, tmp_path / "lora")


@pytest.fixture
def text(tmp_path):
    return tokens.options(tmp_path / "text.jsonl", tokens.random_rows(8, 64, seed=9), "--text")


# ---- Merging ----


@pytest.mark.parametrize("form", ["compressed-tensors", "gptq", "hqq", "mlc", "gguf"])
def test_merging_equals_converting_the_merged_model(quench, model, adapter, tmp_path, form):
    merged = tmp_path / "merged"
    quench.convert(model, merged, *RTN, "--format", "dense", "--ignore", "*", "--adapter", adapter)
    before, after = Checkpoint(model), Checkpoint(merged)
    for name, product in adapters.products(adapter).items():
        expected = before[f"{name}.weight"] + 2 * product
        np.testing.assert_allclose(after[f"{name}.weight"], expected, rtol=2**-8, atol=1e-6)

    job = [*RTN, "--format", form, *([] if form == "mlc" else ["--ignore", "*.1.mlp.*"])]
    quench.convert(model, tmp_path / "a", *job, "--adapter", adapter)
    quench.convert(merged, tmp_path / "b", *job)
    assert quench.json("diff", tmp_path / "a", tmp_path / "b")["identical"]


def test_rows_that_straddle_a_copied_piece(quench, synthetic_model, tmp_path):
    model = synthetic_model("llama", hidden_size=384, vocab_size=1000, num_hidden_layers=1)
    tensors = adapters.random_factors(model, suffix="lm_head")
    tensors["lm_head.lora_magnitude_vector"] = np.linspace(1, 2, 1000)
    adapter = adapters.write(tmp_path / "dora", tensors, r=4, use_dora=True)
    quench.convert(model, tmp_path / "out", *RTN, "--adapter", adapter)
    lengths = np.linalg.norm(Checkpoint(tmp_path / "out")["lm_head.weight"], axis=1)
    np.testing.assert_allclose(lengths, np.linspace(1, 2, 1000), rtol=2e-3)


def test_eval_measures_against_the_merged_model(quench, model, adapter, text, tmp_path):
    output = tmp_path / "out"
    run = quench.convert(model, output, *RTN, "--bits", 8, "--adapter", "lora/", cwd=tmp_path)
    by_run = quench.json("eval", run["id"], *text)["kl_mean"]
    moved = shutil.copytree(output, tmp_path / "moved")
    elsewhere = ["eval", moved, "--reference", model, *text]
    assert quench.json(*elsewhere, "--reference-adapter", adapter)["kl_mean"] == by_run
    assert quench.json(*elsewhere)["kl_mean"] > 50 * by_run
    assert "--reference-adapter" in quench(*elsewhere).stderr
    shutil.rmtree(adapter)
    assert "--reference-adapter" in quench("eval", run["id"], *text, code=2).stderr


def test_reuse_and_resume_know_the_adapter(quench, model, adapter, tmp_path):
    def run(name, *options, **keywords):
        return quench("run", model, "-o", tmp_path / name, *RTN, *options, "--json", **keywords)

    run("plain")
    assert run("first", "--adapter", adapter).json["layers_reused"] == 0
    assert run("second", "--adapter", adapter).json["layers_reused"] == 2
    assert digests(tmp_path / "first") == digests(tmp_path / "second")

    kill = faults.signal_at(faults.WEIGHT_WRITES, 12, signal.SIGKILL)
    run("third", "--adapter", adapter, "--no-reuse", env=kill, code=-signal.SIGKILL)
    adapters.random(model, adapter, seed=1)
    assert "adapter has changed" in quench("resume", code=2).stderr


def without(suffix):
    return lambda tensors: tensors.pop(Q + suffix)


def adding(name, *shape, value=0.0):
    return lambda tensors: tensors.update({name: np.full(shape, value)})


REFUSALS = {
    "peft_type is 'IA3'": ({"peft_type": "IA3"}, None),
    "layer_replication": ({"layer_replication": [[0, 1]]}, None),
    "no such experts": ({}, adding("model.layers.0.mlp.experts.lora_A.weight", 4, 128)),
    "adds the head": ({}, adding("score.weight", 2, 128)),
    "lacks the head's rows": ({}, adding("model.embed_tokens.weight", 300, 128)),
    "must list rows": (
        {"trainable_token_indices": [999]},
        adding("model.embed_tokens.token_adapter.trainable_tokens_delta", 1, 128),
    ),
    "init_lora_weights is pissa_niter_4": ({"init_lora_weights": "pissa_niter_4"}, None),
    "with novel_config": ({"eva_config": {"rho": 2}, "novel_config": {}}, None),
    "check r": ({"r": 5}, None),
    "number, without quotes": ({"lora_alpha": "16"}, None),
    "true or false": ({"use_rslora": "true"}, None),
    "regular expression": ({"rank_pattern": {"(": 4}}, None),
    "lacks base_model.model.model.layers.0.mlp": ({"use_dora": True}, None),
    f"lacks base_model.model.{Q}.lora_B": ({}, without(".lora_B.weight")),
    "no part of an update": ({}, without(".lora_A.weight")),
    "no such matrix": ({}, adding("model.layers.7.mlp.up_proj.lora_A.weight", 4, 128)),
    "another shape": ({}, adding("lm_head.weight", 300, 128)),
    "which has none": ({}, adding(f"{Q}.lora_B.bias", 128)),
    "NaN": ({}, adding(f"{Q}.lora_B.weight", 128, 4, value=np.nan)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(quench, model, tmp_path, message):
    config, change = REFUSALS[message]
    tensors = adapters.random_factors(model)
    if change:
        change(tensors)
    adapter = adapters.write(tmp_path / "lora", tensors, **{"r": 4, **config})
    done = quench("run", model, "-o", tmp_path / "out", *RTN, "--adapter", adapter, code=2)
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_missing_files(quench, model, adapter):
    assert "adapter_config.json" in quench("plan", model, "--adapter", model, code=2).stderr
    (adapter / "non_lora_trainables.bin").touch()
    assert "non_lora_trainables" in quench("plan", model, "--adapter", adapter, code=2).stderr
    (adapter / adapters.WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "safe_serialization" in quench("plan", model, "--adapter", adapter, code=2).stderr


# ---- Emitting ----


@pytest.mark.parametrize("rank", [8, 100])
def test_correction_is_near_the_truncated_svd(quench, synthetic_model, tmp_path, rank):
    """The MLP has several tiles, and k_proj fewer rows than the larger rank."""
    model = synthetic_model("llama", intermediate_size=4224, num_hidden_layers=1, dtype="F32")
    job = [model, *RTN, "--format", "dense", "--emit-adapter", rank]
    quench.convert(*job[:1], tmp_path / "out", *job[1:])
    before, after = Checkpoint(model), Checkpoint(tmp_path / "out")
    products = adapters.products(tmp_path / "out" / "adapter")
    assert len(products) == 7
    for name, product in products.items():
        error = before[f"{name}.weight"] - after[f"{name}.weight"]
        best = np.sum(np.linalg.svd(error, compute_uv=False)[:rank] ** 2)
        assert np.sum(error**2) - np.sum((error - product) ** 2) > 0.97 * best, name
    stored = Checkpoint(tmp_path / "out" / "adapter")
    assert quench.json("plan", *job)["adapter_bytes"] == stored.data_bytes


def test_correction_is_weighted_by_the_inputs(quench, synthetic_model, tmp_path):
    """Four distinct tokens span four directions, in which rank four leaves next to no error."""
    model, output = synthetic_model("llama", dtype="F32"), tmp_path / "out"
    rows = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(16, 128, vocabulary=4))
    job = ["--method", "gptq", "--format", "dense", "--emit-adapter", 8, *rows]
    quench.convert(model, output, *job)
    before = Checkpoint(model)
    inputs = (
        before["model.embed_tokens.weight"][:4] * before["model.layers.0.input_layernorm.weight"]
    )
    error = before[f"{Q}.weight"] - Checkpoint(output)[f"{Q}.weight"]
    left = error - adapters.products(output / "adapter")[Q]
    assert np.sum((left @ inputs.T) ** 2) < 0.5 * np.sum((error @ inputs.T) ** 2)


def test_a_taken_adapter_path_is_refused_before_any_work(quench, model, calibration, tmp_path):
    (tmp_path / "out.adapter").write_text("mine")
    job = [*calibration(2, 32), "--format", "gguf", "--emit-adapter", 2]
    refusal = quench("run", model, "-o", tmp_path / "out", *job, code=2).stderr
    assert "out.adapter already exists" in refusal
    assert not (tmp_path / "out.partial").exists()


@pytest.mark.parametrize(
    "job", ["rtn gguf --scheme Q4_0 --dora", "hqq hqq", "gptq gptq", "best compressed-tensors"]
)
def test_correction_lowers_kl(quench, model, calibration, text, tmp_path, job):
    method, form, *more = job.split()
    job = [*calibration(32, 64), "--method", method, "--format", form, *more]
    output = tmp_path / "out"
    run = quench.convert(model, output, *job, "--emit-adapter", 32)
    adapter = tmp_path / "out.adapter" if form == "gguf" else output / "adapter"
    plain = quench.json("eval", run["id"], *text)["kl_mean"]
    assert quench.json("eval", run["id"], *text, "--adapter", adapter)["kl_mean"] < 0.8 * plain
    assert quench.json("show", run["id"])["evaluation"]["kl_mean"] == plain
    assert quench.json("verify", output)["ok"]
    quench.convert(model, tmp_path / "alone", *[word for word in job if word != "--dora"])
    assert quench.json("diff", output, tmp_path / "alone")["identical"]


def test_same_bytes_on_any_device_and_after_damage(quench, synthetic_model, calibration, tmp_path):
    model = synthetic_model("glm4_moe", n_routed_experts=4)
    job = [*calibration(), "--method", "best", "--emit-adapter", 4, "--dora"]
    quench.convert(model, tmp_path / "one", *job, "--threads", 1)
    sealed = program.Quench(quench.database, program.tool("quench-sealed"))
    sealed.convert(model, tmp_path / "sealed", *job, "--threads", 3, "--device", "sealed")
    expected = digests(tmp_path / "one")
    assert digests(tmp_path / "sealed") == expected

    kill = faults.signal_at(f"write *{adapters.WEIGHTS}", 30, signal.SIGKILL)
    quench("run", model, "-o", tmp_path / "broken", *job, env=kill, code=-signal.SIGKILL)
    stored = Checkpoint(tmp_path / "broken.partial" / "data" / "adapter")
    stored[f"{adapters.PREFIX}{Q}.lora_B.weight"] = 0
    assert "1 finished modules were damaged" in quench("resume").stderr
    assert digests(tmp_path / "broken") == expected

    config = json.loads((tmp_path / "one" / "adapter" / "adapter_config.json").read_text())
    assert "model.layers.1.mlp.shared_experts.up_proj" in config["target_modules"]
    assert not any(".experts." in name for name in config["target_modules"])


def test_plan_says_what_the_adapter_cannot_hold(quench, synthetic_model, model):
    assert "--emit-adapter RANK" in quench("plan", model, "--dora", code=2).stderr
    moe = [synthetic_model("mixtral"), "--emit-adapter", 4]
    assert any("leaves out 24" in note for note in plans.notes(quench.json("plan", *moe), "note"))
    assert "nothing to correct" in quench("plan", *moe, "--ignore", "*self_attn*", code=2).stderr


@pytest.mark.parametrize("method", ["rtn", pytest.param("best", marks=long)])
def test_memory_is_planned(quench, synthetic_model, calibration, tmp_path, method):
    model = synthetic_model("llama", intermediate_size=4096, vocab_size=60_000, num_hidden_layers=1)
    adapter = adapters.write(
        tmp_path / "lora", adapters.random_factors(model, 64, suffix="lm_head"), r=64
    )
    job = [model, *calibration(), "--method", method, "--adapter", adapter, "--emit-adapter", 64]
    predicted = quench.json("plan", *job)["ram_peak_bytes"]
    _, peak = quench.measure("run", *job, "-o", tmp_path / "out")
    assert peak <= predicted <= 1.1 * peak + 32 * MIB
