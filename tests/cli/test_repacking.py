"""A quantized source keeps its values where the output's grid has them, or is said not to."""

import numpy as np
import pytest

from support import adapters, plans, quantized, tokens
from support.checkpoint import Checkpoint

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
Q = "model.layers.0.self_attn.q_proj"
long = pytest.mark.long


def slow(*values):
    return pytest.param(*values, marks=long)


def gguf(scheme):
    return ["--format", "gguf", "--scheme", scheme, "--set", "re:.*(embed_tokens|lm_head)=BF16"]


def notes(quench, source, *options):
    return "\n".join(note["text"] for note in quench.json("plan", source, *options)["notes"])


def errors(quench, source, output):
    """Of the matrices in the layers, as they decode from the two."""
    report = quench.json("diff", source, output, "--all", code=None)
    found = [each["error"] for each in report["tensors"] if each["name"].endswith("_proj.weight")]
    assert len(found) == 14
    return found


@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [
        ("int4", [], 0),
        slow("int4", gguf("Q4_0"), 0),
        ("int4", gguf("Q4_K_M"), 0),
        slow("int4", [*gguf("Q4_1"), "--pure"], 0),
        slow("int4", [*gguf("Q8_0"), "--pure"], 0),
        slow("int4", ["--format", "gptq"], 0),
        slow("int4", ["--format", "awq"], 0),
        slow("int4-asym", ["--scheme", "W4A16-asym"], 0),
        slow("int8", ["--scheme", "W8A16-channel"], 0),
        slow("int8", gguf("Q8_0"), None),  # which has no -128
        slow("gptq", gguf("Q4_0"), 0),
        slow("gptq-asym", ["--format", "awq"], 0),
        slow("awq", ["--format", "gptq", "--scheme", "W4A16-asym"], 0),
        ("awq", gguf("Q4_1"), 2**-20),
        slow("fp8-channel", ["--scheme", "FP8_DYNAMIC"], 0),
        slow("fp8-tensor", ["--scheme", "FP8_BLOCK"], 0),
        ("fp8-block", ["--scheme", "FP8_BLOCK"], 2**-16),
        slow("nvfp4", ["--scheme", "NVFP4A16"], 0),
        ("modelopt", ["--scheme", "NVFP4A16"], 2**-44),  # a product becomes a quotient
        ("mxfp4", ["--scheme", "NVFP4A16"], 0),
        slow("mxfp4", ["--scheme", "MXFP4"], 0),
        ("mxfp4", gguf("Q4_K_M"), 0),
        ("mxfp4", ["--format", "mlx"], 0),
        slow("int4", ["--format", "mlx"], 0),
        slow("mxfp4", [*gguf("Q5_0"), "--pure"], 0),
        slow("int4", ["--scheme", "W4A16-g64"], None),
        ("int4-asym", [], None),
        slow("gptq-actorder", gguf("Q4_0"), None),
    ],
)
def test_the_plan_and_the_card_say_what_is_lost(
    unchecked, synthetic_model, tmp_path, kind, options, limit
):
    """`limit` bounds the squared error; with None, the weights are rounded again."""
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", kind)
    output = tmp_path / ("out.gguf" if "gguf" in options else "out")
    options = [*options, "--method", "rtn"]
    words = (
        "rounded again" if limit is None else "rounded scales" if limit > 2**-40 else "without loss"
    )
    said = notes(unchecked, source, *options)
    assert f"14 modules, quantized in the source ({quantized.KINDS[kind][0]})" in said
    assert words in said
    report = unchecked.convert(source, output, *options)
    card = output if output.is_file() else output / "QUENCH.md"
    assert words.encode() in card.read_bytes()
    found = errors(unchecked, source, output)
    if limit is None:
        assert min(found) > 1e-6
        return
    assert max(found) <= limit
    recorded = [each["error"] for each in report["modules"] if each["name"].endswith("_proj")]
    assert sorted(recorded) == pytest.approx(sorted(found), rel=1e-3, abs=2**-44)


def test_the_plan_names_a_scheme_that_keeps_the_codes(quench, synthetic_model, tmp_path):
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", "awq")
    assert "W4A16-g64-asym would keep the codes" in notes(quench, source)
    assert "Q4_1 would keep the codes" in notes(quench, source, *gguf("Q4_0"))


@pytest.mark.parametrize("method", [slow("imatrix"), "best"])
def test_calibration_leaves_repacked_modules_alone(
    quench, synthetic_model, calibration, tmp_path, method
):
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", "int4", only="mlp")
    options = [*calibration(), "--method", method, "--scheme", "W4A16-g32", "--device", "cpu,cpu"]
    modules = quench.convert(source, tmp_path / "out", *options)["modules"]
    assert len(modules) == 14
    for module in modules:
        assert (module["error"] == 0) == (module["tokens"] == 0) == ("mlp" in module["name"])
    assert sorted(errors(quench, source, tmp_path / "out"))[5] == 0


@long
def test_an_adapter_is_not_lost(quench, synthetic_model, tmp_path):
    model = synthetic_model(**WIDE)
    source = quantized.write(model, tmp_path / "source", "int4")
    factors = adapters.random_factors(model, suffix="q_proj")
    adapter = adapters.write(tmp_path / "adapter", factors, r=4, lora_alpha=8)
    options = ["--method", "rtn", "--adapter", adapter, "--emit-adapter", 4]
    said = notes(quench, source, *options)
    assert (
        "12 modules" in said
        and "2 modules, quantized in the source (INT4-g32), are rounded" in said
    )
    quench.convert(source, tmp_path / "out", *options)
    assert sum(error > 0 for error in errors(quench, source, tmp_path / "out")) == 2
    emitted = Checkpoint(tmp_path / "out" / "adapter")
    assert all(np.isfinite(emitted[name]).all() for name in emitted)


@pytest.mark.parametrize(
    ("kind", "options", "scheme"),
    [
        ("mxfp4", ["--format", "mlx"], "MXFP4"),
        slow("int4", ["--format", "gguf"], "Q4_0"),
        slow("int4", [], "W4A16-g32"),
        slow("nvfp4", ["--serve", "vllm"], "NVFP4A16"),
    ],
)
def test_a_fit_spends_no_bits_on_codes_that_it_can_keep(
    quench, synthetic_model, tmp_path, kind, options, scheme
):
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", kind, only="mlp")
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(4, 64))
    roomy = ["--bpw", 6.5 if kind == "mxfp4" else 7]  # so that no module has to give any up
    quench("fit", source, "-o", tmp_path / "fit.yaml", *roomy, *options, *text, "--threads", 1)
    job = [quench, source, "--recipe", tmp_path / "fit.yaml"]
    chosen = plans.schemes(plans.make(*job))
    assert {own for name, own in chosen.items() if "mlp" in name} == {scheme}
    others = ["--ignore", "re:.*(attn|embed|head).*"]
    assert plans.make(*job, *others)["predicted_kl"] == 0 < plans.make(*job)["predicted_kl"]


def global_scales(output):
    written = Checkpoint(output)
    return {written[Q.replace("q_", f"{x}_") + ".weight_global_scale"].item() for x in "qkv"}


@pytest.mark.parametrize("kind", ["nvfp4", slow("mxfp4")])
def test_an_adapter_leaves_joined_modules_one_global_scale(quench, synthetic_model, tmp_path, kind):
    """vLLM would apply the largest to all three."""
    model = synthetic_model(**WIDE)
    source = quantized.write(model, tmp_path / "source", kind)
    factors = adapters.random_factors(model, suffix="q_proj")
    adapter = adapters.write(tmp_path / "adapter", factors, r=4, lora_alpha=8)
    options = ["--method", "rtn", "--scheme", "NVFP4A16", "--adapter", adapter]
    assert "6 modules" in notes(quench, source, *options)
    quench.convert(source, tmp_path / "out", *options)
    assert len(global_scales(tmp_path / "out")) == 1


def test_a_sources_unequal_global_scales_are_made_one(quench, synthetic_model, tmp_path):
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", "nvfp4")
    tensors = Checkpoint(source)
    tensors[f"{Q}.weight_global_scale"] *= 1.7
    report = quench.convert(source, tmp_path / "out", "--method", "rtn", "--scheme", "NVFP4A16")
    assert global_scales(tmp_path / "out") == {min(global_scales(source))}
    (module,) = (module for module in report["modules"] if module["fallback"])
    assert module["name"] == Q and "global scales" in module["fallback"]
    *kept, changed = sorted(errors(quench, source, tmp_path / "out"))
    assert not any(kept) and changed == pytest.approx(module["error"], rel=1e-3)
    assert changed < 2**-10  # scales have three bits after the point


@pytest.mark.parametrize(("scale", "code"), [(np.nan, 2), (1e6, 2), (3e-8, 0)])
def test_scales_beyond_the_outputs_range(quench, synthetic_model, tmp_path, scale, code):
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", "int4")
    tensors = Checkpoint(source)
    tensors[f"{Q}.weight_scale"] = np.full_like(tensors[f"{Q}.weight_scale"], scale)
    report = quench.convert(source, tmp_path / "out.gguf", *gguf("Q4_0"), code=code)
    if code:
        assert Q in report["error"]
    else:
        (module,) = (module for module in report["modules"] if module["fallback"])
        assert module["name"] == Q and module["error"] > 0.1


@long
def test_stacked_experts(quench, tiny_model, tmp_path):
    source = quantized.write(tiny_model("gpt_oss"), tmp_path / "source", "gpt-oss")
    output = tmp_path / "out.gguf"
    options = ["--format", "gguf", "--scheme", "Q8_0", "--set", "re:.*(attn|embed|head).*=F32"]
    assert "without loss" in notes(quench, source, *options)
    quench.convert(source, output, *options)
    text = tokens.options(tmp_path / "text.jsonl", tokens.random_rows(2, 16), "--text")
    assert quench.json("eval", output, "--reference", source, *text)["kl_mean"] < 1e-9
