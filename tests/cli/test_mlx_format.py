"""The mlx format without mlx-lm: what is refused, what is stored where, and what is read back."""

import json
import shutil
import signal

import numpy as np
import pytest

from support import checkpoint, faults, plans, tiny
from support.checkpoint import Checkpoint

RTN = ("--format", "mlx", "--method", "rtn", "--threads", 1)
YARN = tiny.rope("yarn", factor=4.0, original_max_position_embeddings=64)


def decode(tensors, name, bits):
    stream = np.unpackbits(tensors[f"{name}.weight"].view("u1"), axis=-1, bitorder="little")
    scales, biases = (tensors[f"{name}.{piece}"][..., None] for piece in ("scales", "biases"))
    codes = stream.reshape(*scales.shape[:-1], -1, bits) @ (1 << np.arange(bits))
    return (codes * scales + biases).reshape(*scales.shape[:-2], -1)


def test_experts_are_stacked_and_odd_modules_are_listed(quench, synthetic_model, tmp_path):
    model, name = synthetic_model("qwen3_moe"), "model.layers.1.mlp.switch_mlp.up_proj"
    rules = ["--set", "*.1.mlp.experts.*.up_proj=W5A16-g32", "--ignore", "lm_head"]
    report = quench.convert(model, tmp_path / "out", *RTN, *rules)
    output, source = Checkpoint(tmp_path / "out"), Checkpoint(model)
    usual = {"group_size": 64, "bits": 4, "mode": "affine"}
    odd = {name: {**usual, "group_size": 32, "bits": 5}, "lm_head": False}
    assert output.config["quantization"] == output.config["quantization_config"] == usual | odd
    errors = {module["name"]: module["error"] for module in report["modules"]}
    for expert, values in enumerate(decode(output, name, 5)):
        own = name.replace("switch_mlp", f"experts.{expert}")
        weights = source[f"{own}.weight"]
        error = np.square(values - weights).sum() / np.square(weights).sum()
        assert error == pytest.approx(errors[own], rel=1e-4)
    assert np.array_equal(output["lm_head.weight"], source["lm_head.weight"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"),
    [("out", ["--format", "mlx"]), ("out.gguf", ["--format", "gguf", "--rotate"])],
)
def test_a_killed_run_resumes_to_the_same_bytes(
    quench, synthetic_model, calibration, tmp_path, name, options
):
    job = [synthetic_model("qwen3_moe"), *calibration(), "--method", "best", *options, "--no-reuse"]
    whole, killed = tmp_path / "whole" / name, tmp_path / "killed" / name
    for output in (whole, killed):
        output.parent.mkdir()
    calls, log = "write *.@(safetensors|gguf)", tmp_path / "calls.log"
    quench("run", *job, "-o", whole, env=faults.logged(calls, log))
    fault = faults.signal_at(calls, len(log.read_text().splitlines()) * 3 // 4, signal.SIGKILL)
    quench("run", *job, "-o", killed, env=fault, code=-signal.SIGKILL)
    quench("resume")
    assert checkpoint.file_digests(killed.parent) == checkpoint.file_digests(whole.parent)


def test_outliers_of_both_signs_leave_a_level_near_zero(quench, synthetic_model, tmp_path):
    """Min-max would move all other weights to a third of their size, and lose over the whole."""
    source, name = Checkpoint(shutil.copytree(synthetic_model(), tmp_path / "model")), "lm_head"
    weights = source[f"{name}.weight"].copy()
    size = 50 * weights.std()
    weights[:, 0::64], weights[:, 1::64] = size, -size
    source[f"{name}.weight"] = weights
    quench.convert(source.folder, tmp_path / "out", *RTN, "--bits", 2)
    lost = np.square(decode(Checkpoint(tmp_path / "out"), name, 2) - weights).sum()
    assert lost < 0.2 * np.square(weights).sum()


def test_rope_is_spelled_as_mlx_lm_reads_it(quench, synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model(), tmp_path / "model")
    scaling = {**YARN["rope_parameters"], "rope_theta": 5e5}
    checkpoint.edit_config(model, rope_theta=None, rope_parameters=scaling)
    quench.convert(model, tmp_path / "out", *RTN)
    config = Checkpoint(tmp_path / "out").config
    assert "rope_parameters" not in config
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, {**scaling, "type": "yarn"})


def test_a_default_has_the_type_that_transformers_checks(quench, synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model("glm4_moe"), tmp_path / "model")
    config = Checkpoint(model).config
    del config["routed_scaling_factor"]
    (model / "config.json").write_text(json.dumps(config))
    quench.convert(model, tmp_path / "out", *RTN)
    assert repr(Checkpoint(tmp_path / "out").config["routed_scaling_factor"]) == "1.0"


def test_a_gguf_source_is_compared_with_its_output(quench, synthetic_model, tmp_path):
    source, output = tmp_path / "source.gguf", tmp_path / "out"
    quench.convert(synthetic_model(), source, "--format", "gguf", "--scheme", "BF16")
    quench.convert(source, output, *RTN, "--bits", 8)
    for pair in ((source, output), (output, source)):
        errors = [tensor["error"] for tensor in quench.json("diff", *pair)["tensors"]]
        assert len(errors) == 16 and 0 < min(errors) <= max(errors) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "options", "reason"),
    [
        ("llama", {}, ["--bits", 7], "no 7-bit"),
        ("llama", {}, ["--scheme", "W4A16-channel"], "groups of 32, 64 and 128"),
        ("llama", {}, ["--scheme", "W4A16-g128"], "groups of 128 do not divide"),
        ("llama", {}, ["--scheme", "MXFP4", "--bits", 3], "leave out --bits"),
        ("llama", {}, ["--serve", "vllm"], "does not load the mlx format"),
        ("llama", {}, ["--emit-adapter", 4], "PEFT"),
        ("llama", {}, ["--method", "hqq"], "no float offset"),
        ("llama", {"hidden_act": "gelu_new"}, [], "this activation"),
        ("qwen2", {"head_dim": 64}, [], "head_dim"),
        ("qwen3_moe", YARN, [], "RoPE scaling"),
        ("qwen3_moe", {}, ["--set", "*.experts.2.*=W8A16"], "one scheme"),
        ("qwen2_moe", {"norm_topk_prob": True}, [], "norm_topk_prob"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, [], "layer_types"),
        ("gemma3", {"final_logit_softcapping": 2.0}, [], "final_logit_softcapping"),
        ("olmoe", {"clip_qkv": 1.0}, [], "clip_qkv"),
        ("deepseek_v3", {}, ["--set", "*.kv_b_proj=W8A16"], "round it again"),
        ("deepseek_v3", {"rope_interleave": False}, [], "rope_interleave"),
        ("glm_moe_dsa", {}, [], "share an indexer"),
        ("lfm2", {}, [], "not tied"),
        ("deepseek_v4", {}, [], "not been checked against mlx-lm"),
    ],
)
def test_what_mlx_lm_would_not_run_is_refused(quench, tmp_path, family, changes, options, reason):
    done = quench("plan", plans.config_only(tmp_path, family, **changes), *RTN, *options, code=2)
    assert reason in " ".join((done.stdout + done.stderr).split())


def test_what_stays_unquantized_and_what_is_ignored_is_said(quench, tmp_path):
    plan = plans.make(quench, plans.config_only(tmp_path, "mistral", intermediate_size=100), *RTN)
    assert not any("down_proj" in name for name in plans.schemes(plan))
    warnings = "\n".join(plans.notes(plan, "warning"))
    assert "2 modules stay unquantized" in warnings
    assert "within 24 tokens" in warnings


def test_a_mode_that_is_not_read_is_named(quench, synthetic_model, tmp_path):
    """MXFP8 has MXFP4's scales, and twice the words."""
    model, output = synthetic_model(), tmp_path / "out"
    quench.convert(model, output, *RTN, "--scheme", "MXFP4")
    assert "MLX weights" in quench("plan", output, code=2).stderr
    old = Checkpoint(output)
    tensors = {name: np.array(old.stored(name)) for name in old}
    tensors["lm_head.weight"] = np.tile(tensors["lm_head.weight"], 2)
    entries = {name: (old.entries[name]["dtype"], v.shape) for name, v in tensors.items()}
    checkpoint.write(output, entries, tensors.get)
    assert "neither of the modes" in quench("diff", model, output, code=2).stderr
    assert json.loads((output / "config.json").read_text())["quantization"]["mode"] == "mxfp4"
