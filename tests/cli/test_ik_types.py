"""ik_llama.cpp's types, without that fork. interop/test_ik_llama_cpp.py has it judge them."""

import shutil

import numpy as np
import pytest

from support import ik_llama_cpp, plans, program, tokens
from support.checkpoint import Checkpoint

long = pytest.mark.long
GGUF = ["--format", "gguf"]
# Of normal weights' energy, the most that rounding may lose.
LOSSES = {
    "IQ2_KS": 0.1,
    "IQ2_K": 0.083,
    "IQ2_KL": 0.053,
    "IQ3_KS": 0.026,
    "IQ3_K": 0.019,
    "IQ4_KSS": 0.0082,
    "IQ4_KS": 0.0056,
    "IQ4_K": 0.0042,
    "IQ5_KS": 0.00145,
    "IQ5_K": 0.0011,
    "Q6_0": 0.00042,
    "IQ6_K": 0.00029,
}
ROLES = {
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
}
PLACES = [
    (f"model.layers.{layer}.{module}", f"blk.{layer}.{tensor}.weight")
    for layer in (0, 1)
    for module, tensor in ROLES.items()
]
PLACE_OF = dict(zip(LOSSES, PLACES, strict=False))
EVERY_TYPE = ["--custom-q", ",".join(f"{at[1]}={name.lower()}" for name, at in PLACE_OF.items())]
SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
# Rows of three blocks, so that the runs in which tensors are read start in the middle of some.
RAGGED = {"hidden_size": 768, "head_dim": 128, "intermediate_size": 512}


@pytest.fixture
def model(synthetic_model):
    return synthetic_model("llama", **SHAPE)


def convert(quench, model, output, scheme, *options):
    report = quench.convert(model, output, *GGUF, "--scheme", scheme, *options)
    return {module["name"]: module["error"] for module in report["modules"]}


def differences(quench, a, b):
    tensors = quench.json("diff", a, b, "--all", code=None)["tensors"]
    return {each["name"]: each["error"] or 0 for each in tensors}


def test_the_file_holds_what_the_method_chose(quench, synthetic_model, tmp_path):
    """A module's recorded error comes from its codes, before they are packed."""
    model, output = synthetic_model("llama", **RAGGED), tmp_path / "ik.gguf"
    errors = convert(quench, model, output, "BF16", "--method", "rtn", *EVERY_TYPE)
    convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    lost = differences(quench, tmp_path / "bf16.gguf", output)
    listed = {each["name"]: each for each in quench.json("inspect", output, "--tensors")["tensors"]}
    for name, (module, tensor) in PLACE_OF.items():
        assert lost[tensor] == pytest.approx(errors[module], rel=1e-4), name
        assert errors[module] < LOSSES[name], name
        (bits, row_scale), (rows, columns) = (
            ik_llama_cpp.TYPES[name],
            Checkpoint(model)[f"{module}.weight"].shape,
        )
        assert listed[tensor]["bytes"] == rows * (columns * bits / 8 + row_scale), name
    quench("verify", output)
    convert(quench, output, tmp_path / "f32.gguf", "F32")
    assert not any(differences(quench, output, tmp_path / "f32.gguf").values())


def test_errors_are_fed_forward(quench, model, calibration, tmp_path):
    """With fewer tokens than columns, most of an error can be hidden from them."""
    options = ["--method", "gptq", *calibration(1, 32), *EVERY_TYPE]
    errors = convert(quench, model, tmp_path / "a.gguf", "BF16", *options)
    for name, (module, _) in PLACE_OF.items():
        assert errors[module] < 0.5 * LOSSES[name], name


@long
def test_threads_and_splitting_change_no_weight(quench, synthetic_model, calibration, tmp_path):
    model = synthetic_model("qwen3_moe", **SHAPE, moe_intermediate_size=256, num_experts=4)
    rules = "embd=iq4_ks,gate_exps=iq2_kl,up_exps=iq4_kss,down_exps=iq2_ks,^output=iq5_ks"
    options = ["--custom-q", rules, *calibration(2, 64), "--no-reuse", "--threads"]
    convert(quench, model, tmp_path / "a.gguf", "IQ3_K", *options, 1)
    convert(quench, model, tmp_path / "b.gguf", "IQ3_K", *options, 3, "--split-max-size", "200K")
    rows = tokens.random_rows(1, 16)
    a, b = (program.logits(model, rows, tmp_path / f"{name}.gguf") for name in "ab")
    assert np.isfinite(a).all() and np.array_equal(a, b)


@long
@pytest.mark.parametrize("method", ["rtn", "best"])
def test_hard_weights(quench, model, calibration, tmp_path, method):
    source = Checkpoint(shutil.copytree(model, tmp_path / "source"))
    for module, _ in PLACE_OF.values():
        weights = source[f"{module}.weight"].copy()
        weights[0], weights[2, 5], weights[3], weights[4, :64] = 0, 10, 1e-30, 0
        source[f"{module}.weight"] = weights
    options = [*EVERY_TYPE, "--method", method, *(calibration(2, 64) if method == "best" else [])]
    convert(quench, source.folder, tmp_path / "a.gguf", "BF16", *options)
    convert(quench, source.folder, tmp_path / "bf16.gguf", "BF16")
    quench("verify", tmp_path / "a.gguf")
    lost = differences(quench, tmp_path / "bf16.gguf", tmp_path / "a.gguf")
    assert max(lost.values()) < (0.1 if method == "rtn" else 1)
    for name, (module, _) in PLACE_OF.items():
        weights = source[f"{module}.weight"].copy()
        weights[1, 7] = np.nan
        source[f"{module}.weight"] = weights
        job = [*GGUF, "--scheme", "BF16", "--set", f"{module}={name}", "--method", "rtn"]
        failed = quench.convert(source.folder, tmp_path / f"{name}.gguf", *job, code=2)
        assert "NaN" in failed["error"], name


def test_only_the_fork_serves_them(quench, model, tmp_path):
    job = ["plan", model, *GGUF, "--custom-q", "ffn_up=iq4_ks"]
    assert "mainline llama.cpp cannot load" in quench(*job).stdout
    assert "mainline llama.cpp cannot load" in quench(*job, "--serve", "ik_llama.cpp").stdout
    refusal = quench(*job, "--serve", "llama.cpp", code=2).stderr
    assert "cannot load IQ4_KS" in refusal and "--serve ik_llama.cpp" in refusal
    assert "cannot load Q2_0" in quench(*job, "--scheme", "Q2_0", code=2).stderr
    assert "ik_llama.cpp" not in quench("plan", model, *GGUF).stdout
    convert(quench, model, tmp_path / "a.gguf", "IQ4_KS", "--method", "rtn")
    card = (tmp_path / "a.gguf").read_bytes()
    assert b"| llama.cpp | no |" in card and b"| ik_llama.cpp | yes |" in card


def test_a_repositorys_card_names_the_files_that_need_the_fork(quench, model, tmp_path):
    for name in ("IQ4_KS", "Q8_0"):
        convert(quench, model, tmp_path / f"{name[0]}.gguf", name, "--method", "rtn")
    quench("card", tmp_path)
    assert "and not llama.cpp, loads I.gguf.**" in (tmp_path / "README.md").read_text()


def test_what_the_fork_would_run_wrongly_is_refused(quench, synthetic_model):
    job = ["plan", synthetic_model("mixtral", **SHAPE), *GGUF, "--scheme"]
    assert "not known to run Mixtral's experts" in quench(*job, "IQ4_K", code=2).stderr
    quench(*job, "Q4_K")


def test_the_forks_other_types(quench, model):
    job = [model, *GGUF, "--custom-q"]
    refusal = quench("plan", *job, "ffn_up=iq3_kt", code=2).stderr
    assert "iq3_kt is ik_llama.cpp's own" in refusal and "nearest is IQ3_KS" in refusal
    assert "-rtr" in quench("plan", *job, "ffn_up=iq5_k_r4").stdout
    plan = plans.make(quench, *job, "ffn_up=iq5_k_r4")
    assert plans.schemes(plan)["model.layers.0.mlp.up_proj"] == "IQ5_K"


@long
def test_a_fit_takes_them_only_for_the_fork(quench, model, calibration, tmp_path):
    def fitted(name, *options):
        recipe = tmp_path / f"{name}.yaml"
        quench("fit", model, "-o", recipe, *GGUF, "--bpw", 4.2, *calibration(4, 64), *options)
        plan = plans.make(quench, model, "--recipe", recipe)
        assert 4.1 < plan["bits_per_weight"] <= 4.2
        return set(plans.schemes(plan).values()) & set(LOSSES)

    assert not fitted("usual")
    assert len(fitted("fork", "--serve", "ik_llama.cpp")) >= 2
    assert fitted("pinned", "--custom-q", "attn_v=iq6_k") > {"IQ6_K"}
