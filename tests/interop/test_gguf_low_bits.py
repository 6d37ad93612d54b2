"""The codebook, 1- to 2-bit and FP4 types against ggml's decoders and llama.cpp's programs."""

import re
import shutil

import numpy as np
import pytest

from interop.test_gguf_models import WITHIN_LLAMA_CPP, assert_runs_alike, convert
from interop.test_gguf_types import ROWS, SHAPES, WIDE
from interop.test_imatrix_peers import gather, some
from support import codebooks, imatrix, llama_cpp, plans, program, quantized, tiny, tokens
from support.checkpoint import Checkpoint

long = pytest.mark.long
# Of normal weights' energy, the most that rounding may lose.
CODEBOOKS = {
    "IQ1_S": 0.22,
    "IQ1_M": 0.18,
    "IQ2_XXS": 0.115,
    "IQ2_XS": 0.09,
    "IQ2_S": 0.062,
    "IQ3_XXS": 0.034,
    "IQ3_S": 0.018,
}
SCALARS = {"Q1_0": 0.37, "TQ1_0": 0.2, "TQ2_0": 0.2, "Q2_0": 0.125, "MXFP4": 0.014, "NVFP4": 0.01}
TYPES = CODEBOOKS | SCALARS
MIXES = [*CODEBOOKS, "IQ2_M", "IQ3_XS", "IQ3_M", "Q2_K_S", "MXFP4_MOE", "TQ1_0", "Q2_0"]
ROLES = {
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
}
PLACES = [
    (f"model.layers.{layer}.{module}", f"blk.{layer}.{tensor}")
    for layer in (0, 1)
    for module, tensor in ROLES.items()
]
TYPE_AT = dict(zip(PLACES, TYPES, strict=False))
RULES = ",".join(f"{at[1]}={name.lower()}" for at, name in TYPE_AT.items())
EVERY_TYPE = ["--custom-q", RULES]
RTN = ["--method", "rtn"]


@pytest.fixture
def model(synthetic_model):
    return synthetic_model("llama", **{**WIDE, "intermediate_size": 256, "num_hidden_layers": 2})


def expand(quench, model, path):
    """To F32 by ggml. Logits pass through every weight, so they are equal only if those are."""
    expanded = llama_cpp.quantize(path, path.with_name("f32.gguf"), "F32", "--allow-requantize")
    assert np.array_equal(program.logits(model, ROWS, path), program.logits(model, ROWS, expanded))
    return expanded


def errors_of(report):
    errors = {module["name"]: module["error"] for module in report["modules"]}
    return {name: errors[module] for (module, _), name in TYPE_AT.items()}


def test_the_codebooks_are_ggmls():
    assert codebooks.PATH.read_text() == codebooks.header()


def test_ggml_decodes_what_the_method_chose(quench, model, tmp_path):
    """A module's recorded error comes from its codes, before they are packed."""
    output = convert(quench, model, tmp_path / "model.gguf", "Q8_0", *RTN, *EVERY_TYPE)
    errors = errors_of(quench.json("show", 1))
    original = llama_cpp.File(convert(quench, model, tmp_path / "bf16.gguf", "BF16"))
    expanded = llama_cpp.File(expand(quench, model, output))
    for (_, tensor), name in TYPE_AT.items():
        weights = original.values(f"{tensor}.weight").astype(np.float64)
        scale = expanded.values(f"{tensor}.scale") if name == "NVFP4" else 1
        lost = np.square(expanded.values(f"{tensor}.weight") * scale - weights).sum()
        assert lost / np.square(weights).sum() == pytest.approx(errors[name], rel=1e-5), name
        assert errors[name] < TYPES[name], name
    quench("verify", output)


def test_llama_cpp_runs_every_type(quench, model, calibration, tmp_path):
    """But Q2_0, whose number the `gguf` package does not know."""
    options = [
        "--method",
        "best",
        *calibration(4, 64),
        "--custom-q",
        RULES.replace("=q2_0", "=q8_0"),
    ]
    output = convert(quench, model, tmp_path / "model.gguf", "Q8_0", *options)
    assert_runs_alike(quench, model, output, tmp_path)


def test_errors_are_fed_forward(quench, model, calibration, tmp_path):
    """With fewer tokens than columns, most of an error can be hidden from them."""
    options = ["--format", "gguf", "--scheme", "Q8_0", *EVERY_TYPE, *calibration(1, 32)]
    report = quench.convert(model, tmp_path / "a.gguf", *options, "--method", "gptq")
    for name, error in errors_of(report).items():
        assert error < 0.5 * TYPES[name], name


@long
def test_threads_do_not_change_the_bytes(quench, model, calibration, tmp_path):
    options = ["--method", "best", *calibration(2, 64), *EVERY_TYPE, "--no-reuse", "--threads"]
    a, b = (convert(quench, model, tmp_path / f"{n}.gguf", "Q8_0", *options, n) for n in (1, 3))
    assert np.array_equal(program.logits(model, ROWS, a), program.logits(model, ROWS, b))


@long
@pytest.mark.parametrize("method", ["rtn", "best"])
@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XS", "IQ3_XXS", "MXFP4", "Q1_0"])
def test_hard_weights(quench, model, calibration, tmp_path, method, name):
    tensor = "model.layers.0.self_attn.q_proj.weight"
    source = Checkpoint(shutil.copytree(model, tmp_path / "source"))
    weights = source[tensor].copy()
    weights[0], weights[2, 5], weights[3] = 0, 100, 1e-30
    source[tensor] = weights
    options = ["--format", "gguf", "--scheme", "Q8_0", "--set", f"*.0.*q_proj={name}"]
    options += ["--method", method, *(calibration(2, 64) if method == "best" else [])]
    quench.convert(source.folder, tmp_path / "a.gguf", *options)
    values = llama_cpp.File(expand(quench, model, tmp_path / "a.gguf")).values(
        "blk.0.attn_q.weight"
    )
    assert np.isfinite(values).all() and not values[0].any()
    weights[1, 7] = np.nan
    source[tensor] = weights
    assert "NaN" in quench.convert(source.folder, tmp_path / "b.gguf", *options, code=2)["error"]


def test_weights_that_are_mxfp4_already_lose_nothing(quench, model, tmp_path):
    source, random = (
        Checkpoint(shutil.copytree(model, tmp_path / "source")),
        np.random.default_rng(0),
    )
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[
        random.integers(0, np.arange(1, 9)[:, None], (256, 8, 32))
    ]
    weights = (
        levels * random.choice([-1, 1], (256, 8, 32)) * 2.0 ** random.integers(-12, -4, (256, 8, 1))
    )
    source["model.layers.0.mlp.up_proj.weight"] = weights.reshape(256, 256).astype(np.float32)
    output = convert(quench, source.folder, tmp_path / "model.gguf", "MXFP4", *RTN)
    assert np.array_equal(
        llama_cpp.File(output).values("blk.0.ffn_up.weight"), weights.reshape(256, 256)
    )


@pytest.mark.parametrize(("kind", "name"), [("mxfp4", "MXFP4"), ("nvfp4", "NVFP4")])
def test_fp4_checkpoints_keep_their_codes(quench, model, tmp_path, kind, name):
    source = quantized.write(model, tmp_path / "source", kind)
    output = convert(quench, source, tmp_path / "model.gguf", name, *RTN)
    tensors = quench.json("diff", source, output, "--all", code=None)["tensors"]
    errors = [each["error"] for each in tensors if each["name"].endswith("_proj.weight")]
    assert len(errors) == 14 and max(errors) <= 2**-44  # NVFP4's quotient becomes a product


@long
@pytest.mark.parametrize("name", [name for name in TYPES if name != "NVFP4"])
def test_beside_llama_quantize(quench, model, tmp_path, name):
    """Its files are read, and from one importance matrix their weighted errors are no lower."""
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    matrix = gather(quench, model, tmp_path / "imatrix.gguf")
    options = ["--imatrix", matrix, "--tensor-type", f"ffn_down={name}"]
    tensor = "blk.1.ffn_down.weight"
    exact, importance = llama_cpp.File(original).values(tensor), imatrix.read_gguf(matrix)[tensor]
    ours, theirs = (
        (
            importance.means
            * (llama_cpp.File(expand(quench, model, path)).values(tensor) - exact) ** 2
        ).sum()
        for path in (
            convert(quench, model, tmp_path / "a.gguf", "Q8_0", *options),
            llama_cpp.quantize(original, tmp_path / "b.gguf", "Q8_0", *options),
        )
    )
    assert ours <= theirs * 1.001


@pytest.mark.parametrize("shape", some([*SHAPES, "shared-expert"], "eight-experts"))
def test_mixes_choose_as_llama_quantize(quench, synthetic_model, tmp_path, shape):
    narrow = {**SHAPES["dense"][1], "moe_intermediate_size": 256, "n_routed_experts": 4}
    family, changes = SHAPES.get(shape, ("glm4_moe", {**narrow, "num_hidden_layers": 24}))
    model = synthetic_model(family, **changes)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    rows = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(1, 16))
    quench("imatrix", model, "-o", tmp_path / "imatrix.gguf", *rows)
    for mix in MIXES:
        options = ["--dry-run", "--imatrix", tmp_path / "imatrix.gguf", original, mix]
        lines = llama_cpp.call("llama-quantize", *options).stderr
        theirs = dict(re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", lines))
        plan = quench.json("plan", model, "--format", "gguf", "--scheme", mix, "--tensors")
        ours = {tensor["name"]: tensor["type"] for tensor in plan["tensors"]}
        assert {name: own for name, own in ours.items() if own not in ("F32", "BF16")} == {
            name: own.upper() for name, own in theirs.items()
        }, mix


def test_iq2_s_is_a_mix_of_iq2_xs_unless_it_is_pure(quench, model):
    def up(*options):
        plan = plans.make(quench, model, "--format", "gguf", "--scheme", *options)
        return plans.schemes(plan)["model.layers.1.mlp.up_proj"]

    assert [up("iq2_s"), up("IQ2_S", "--pure"), up("IQ2_M")] == ["IQ2_XS", "IQ2_S", "IQ2_S"]


@pytest.mark.parametrize("family", some([*tiny.DENSE, *tiny.MOE], "deepseek_v3"))
def test_llama_cpp_applies_tensor_scales(quench, tiny_model, tmp_path, family):
    model = tiny_model(family, **WITHIN_LLAMA_CPP.get(family, {}))
    output = convert(quench, model, tmp_path / "model.gguf", "NVFP4", "--pure", *RTN)
    file = llama_cpp.File(output)
    scaled = [name for name, own in file.types.items() if own == "NVFP4"]
    assert scaled and file.key("general.tensor_extra.name") == scaled
    assert_runs_alike(quench, model, output, tmp_path)


@long
def test_tensor_scales_are_reused_split_and_compared(quench, synthetic_model, tmp_path):
    model = synthetic_model("glm4_moe")
    whole = convert(quench, model, tmp_path / "whole.gguf", "NVFP4", *RTN)
    convert(quench, model, tmp_path / "cut.gguf", "NVFP4", *RTN, "--split-max-size", "20K")
    logits = program.logits(model, ROWS, whole)
    assert np.array_equal(program.logits(model, ROWS, tmp_path / "cut.gguf"), logits)
    quench("verify", tmp_path / "cut.gguf")
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    errors = [
        each["error"]
        for each in quench.json("diff", original, whole, "--all", code=None)["tensors"]
    ]
    assert 0.005 < max(error or 0 for error in errors) < 0.02


def test_a_fit_reaches_two_bits(quench, model, calibration, tmp_path):
    options = ["--format", "gguf", "--bpw", 2.2, *calibration(4, 64)]
    quench("fit", model, "-o", tmp_path / "fit.yaml", *options)
    plan = plans.make(quench, model, "--recipe", tmp_path / "fit.yaml")
    assert 2.1 < plan["bits_per_weight"] <= 2.2
    assert len(set(plans.schemes(plan).values()) & set(CODEBOOKS)) >= 2
