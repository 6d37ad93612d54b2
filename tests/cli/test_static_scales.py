"""Input scales and KV cache scales that come from calibration: NVFP4, FP8 and --kv-cache fp8."""

import shutil
import signal

import numpy as np
import pytest

from support import faults, plans, quantized, ranks, tokens
from support.checkpoint import Checkpoint, digests

long = pytest.mark.long
CACHE = ["--kv-cache", "fp8"]
SUFFIXES = {"NVFP4": "input_global_scale", "FP8": "input_scale"}
STATIC = (*SUFFIXES.values(), "k_scale", "v_scale")


def scales(output):
    written = Checkpoint(output)
    return {name: written[name].item() for name in written if name.endswith(STATIC)}


def slow(*values):
    return pytest.param(*values, marks=long)


@pytest.mark.parametrize(
    ("scheme", "method"),
    [("NVFP4", "best"), ("FP8", "rtn"), slow("FP8", "gptq"), slow("NVFP4", "imatrix")],
)
def test_what_servers_fuse_shares_its_scales(
    unchecked, synthetic_model, calibration, tmp_path, scheme, method
):
    """Three tokens leave most experts without one."""
    model, output = synthetic_model("glm4_moe"), tmp_path / "out"
    options = [*calibration(1, 3), "--method", method, "--scheme", scheme]
    report = unchecked.convert(model, output, *options)
    written, found = Checkpoint(output), scales(output)
    assert len(found) == len(report["modules"]) and all(0 < x < np.inf for x in found.values())

    def distinct(suffix, *parts):
        names = [name for name in written if name.endswith(suffix) and ".1." in name]
        chosen = [name for name in names if any(part in name for part in parts)]
        assert len(chosen) > 1
        return {written[name].item() for name in chosen}

    inputs = SUFFIXES[scheme]
    weights = "weight_global_scale" if scheme == "NVFP4" else "weight_scale"
    for suffix in (inputs, weights):
        assert len(distinct(suffix, ".q_proj", ".k_proj", ".v_proj")) == 1
        assert len(distinct(suffix, ".experts.0.gate", ".experts.0.up")) == 1
    ups, downs = (distinct(f"{role}_proj.{inputs}", ".experts.") for role in ("up", "down"))
    assert len(ups) == len(downs) == 1 and ups != downs
    assert ups == distinct(inputs, "shared_experts.up", "shared_experts.gate")
    unchecked("verify", output, "--reference", model)


def test_a_data_free_method_calibrates_only_the_scales(
    quench, synthetic_model, calibration, tmp_path
):
    model, options = synthetic_model(), [*calibration(), "--method", "rtn"]
    assert not plans.make(quench, model, *options, "--scheme", "MXFP4")["calibrated"]
    assert plans.make(quench, model, *options, "--scheme", "NVFP4")["calibrated"]
    for scheme in ("NVFP4", "NVFP4A16"):
        quench.convert(model, tmp_path / scheme, *options, "--scheme", scheme)
    both, alone = Checkpoint(tmp_path / "NVFP4"), Checkpoint(tmp_path / "NVFP4A16")
    assert all(np.array_equal(both[name], alone[name]) for name in alone)
    assert len(set(both) - set(alone)) == 14
    quench("diff", tmp_path / "NVFP4", tmp_path / "NVFP4A16", "--reference", model)


@pytest.mark.parametrize("method", ["rtn", slow("best")])
def test_a_source_in_fp4_keeps_its_codes_and_gains_input_scales(
    quench, synthetic_model, calibration, tmp_path, method
):
    source = quantized.write(synthetic_model(), tmp_path / "source", "nvfp4")
    options = [*calibration(), "--method", method, "--scheme", "NVFP4"]
    report = quench.convert(source, tmp_path / "out", *options)
    assert {module["error"] for module in report["modules"]} == {0}
    assert len(set(scales(tmp_path / "out").values())) == 8  # one for each stage


def test_calibration_sees_the_rounded_inputs(quench, synthetic_model, calibration, tmp_path):
    """The first stage's inputs differ in nothing else."""
    model, name = synthetic_model(), "model.layers.0.self_attn.q_proj.weight_packed"
    for scheme in ("MXFP4", "MXFP4A16"):
        quench.convert(model, tmp_path / scheme, *calibration(), "--scheme", scheme)
    assert not np.array_equal(*(Checkpoint(tmp_path / s)[name] for s in ("MXFP4", "MXFP4A16")))


def test_the_cache_scales_change_no_module(quench, synthetic_model, calibration, tmp_path):
    """So every module is reused, and then the scales too. Attention need not be quantized."""
    job = [synthetic_model(), *calibration(), "--ignore", "*.self_attn.*"]
    quench.convert(job[0], tmp_path / "plain", *job[1:])
    for name in ("cached", "again"):
        assert quench.json("run", *job, *CACHE, "-o", tmp_path / name)["layers_reused"] == 2
    quench.convert(job[0], tmp_path / "fresh", *job[1:], *CACHE)
    assert (
        digests(tmp_path / "cached") == digests(tmp_path / "again") == digests(tmp_path / "fresh")
    )
    assert len(scales(tmp_path / "fresh")) == 4
    plain, cached = (plans.make(quench, *job, *extra) for extra in ([], CACHE))
    assert plain["serve_cache_bytes"] == 2 * cached["serve_cache_bytes"]
    assert cached["output_bytes"] == Checkpoint(tmp_path / "fresh").data_bytes


@pytest.mark.parametrize(("method", "places"), [("gptq", 3), slow("best", 25), slow("rtn", 25)])
def test_a_killed_run_resumes_to_the_same_scales(
    unchecked, synthetic_model, calibration, tmp_path, method, places
):
    model, log = synthetic_model("glm4_moe", n_routed_experts=4), tmp_path / "calls.log"
    options = [*calibration(4, 32), "--method", method, "--scheme", "NVFP4", *CACHE]
    unchecked.convert(model, tmp_path / "whole", *options, env=faults.logged(faults.SYNCS, log))
    calls = len(log.read_text().splitlines())
    for place in np.linspace(0.25, 0.85, places):
        kill = faults.signal_at(faults.SYNCS, int(place * calls), signal.SIGKILL)
        run = ["run", model, "-o", tmp_path / "out", "--no-reuse", *options]
        unchecked(*run, env=kill, code=-signal.SIGKILL)
        unchecked("resume", unchecked.json("runs")[0]["id"], "--threads", 1)
        assert digests(tmp_path / "out") == digests(tmp_path / "whole")
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("method", ["rtn", slow("best")])
@pytest.mark.parametrize("kind", ["threads", slow("ranks")])
def test_a_team_finds_one_workers_scales(
    unchecked, synthetic_model, calibration, tmp_path, kind, method
):
    model = synthetic_model("glm4_moe")
    options = [*calibration(6, 32), "--method", method, "--scheme", "FP8", *CACHE, "--threads", 1]
    unchecked.convert(model, tmp_path / "alone", *options)
    unchecked.convert(model, tmp_path / "threads", *options, "--device", "cpu,cpu,cpu")
    near = pytest.approx(scales(tmp_path / "alone"), rel=0.01 if method == "rtn" else 0.1)
    assert scales(tmp_path / "threads") == near
    if kind == "ranks":
        options += ["--device", "cpu"]
        unchecked.convert(model, tmp_path / "ranks", *options, launcher=ranks.launcher(3))
        assert digests(tmp_path / "ranks") == digests(tmp_path / "threads")


@pytest.mark.parametrize(
    ("config", "options", "way_out"),
    [
        ({}, "--format gptq --kv-cache fp8", "only the compressed-tensors format"),
        ({}, "--kv-cache int4", "fp8"),
        ({"hidden_act": "mish"}, "--scheme FP8 --method rtn", "give it FP8_DYNAMIC"),
        ({"hidden_act": "mish"}, "--kv-cache fp8", "leave out --kv-cache"),
        ({}, "--scheme NVFP4 --imatrix absent.gguf", "leave out --imatrix"),
        ({}, "--kv-cache fp8 --imatrix absent.gguf", "leave out --imatrix"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(
    quench, synthetic_model, tmp_path, config, options, way_out
):
    run = ["run", synthetic_model(**config), "-o", tmp_path / "out", *options.split()]
    assert way_out in quench(*run, code=2).stderr


def test_an_overflow_gives_no_scale(quench, synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model(), tmp_path / "model")
    Checkpoint(model)["model.layers.1.post_attention_layernorm.weight"] = 3e38
    options = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(2, 16))
    run = ["run", model, "-o", tmp_path / "out", "--method", "rtn", "--scheme", "NVFP4", *options]
    assert "model.layers.1.mlp.gate_proj are not finite" in quench(*run, code=2).stderr
