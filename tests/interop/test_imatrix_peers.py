"""Importance matrices against llama.cpp's, and layer similarity against transformers."""

import numpy as np
import pytest

from interop.test_gguf_models import WITHIN_LLAMA_CPP
from interop.test_gguf_types import TYPES, WIDE
from support import ROOT, imatrix, llama_cpp, tiny, tokens

long = pytest.mark.long
TEXT = ROOT / "share" / "text" / "evaluation-prose.txt"
SAMPLES, LENGTH = 4, 128


def some(names, *quick):
    return [pytest.param(name, marks=() if name in quick else long) for name in names]


def convert(quench, model, output, scheme, *options):
    quench.convert(model, output, "--format", "gguf", "--scheme", scheme, *options)
    return output


def gather(quench, model, output, *options):
    """On the windows that llama-imatrix takes."""
    rows = tokens.text_rows(model, TEXT.read_text(), SAMPLES, LENGTH)
    text = tokens.options(output.with_name("rows.jsonl"), rows)
    quench("imatrix", model, "-o", output, *text, *options)
    return output


def their_imatrix(original, output, *options):
    sizes = ["-c", LENGTH, "-b", LENGTH, "--chunks", SAMPLES, "-t", 1, "-fit", "off"]
    llama_cpp.call("llama-imatrix", "-m", original, "-f", TEXT, "-o", output, *sizes, *options)
    return output


def distance(values, reference):
    return np.linalg.norm(values - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("family", some([*tiny.DENSE, *tiny.MOE], "llama", "glm4_moe"))
def test_sums_match_llama_imatrix(quench, tiny_model, tmp_path, family):
    model = tiny_model(family, **WITHIN_LLAMA_CPP.get(family, {}))
    original = convert(quench, model, tmp_path / "f32.gguf", "F32")
    theirs = imatrix.read_gguf(their_imatrix(original, tmp_path / "a.gguf", "--process-output"))
    ours = imatrix.read_gguf(gather(quench, model, tmp_path / "b.gguf", "--process-output"))
    # Routers are never quantized, and llama.cpp runs latent attention in another form.
    unused = ("ffn_gate_inp", "attn_k_b", "attn_v_b", "attn_kv_b")
    wanted = {name for name in theirs if not any(part in name for part in unused)}
    assert wanted == {name for name in ours if "attn_kv_b" not in name}
    for name in wanted:
        # A rounding error can turn a token's routing, and so move it to another expert.
        moved = np.abs(ours[name].counts - theirs[name].counts).sum() / theirs[name].counts.sum()
        assert moved <= (0.02 if "_exps" in name else 0), name
        assert distance(ours[name].sums, theirs[name].sums) < (0.05 if "_exps" in name else 0.01)


def test_each_side_reads_both_of_the_others_forms(quench, synthetic_model, tmp_path):
    model = synthetic_model("mixtral", num_hidden_layers=1)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    name = "blk.0.ffn_down_exps.weight"

    def by_llama_quantize(label, *options):
        path = llama_cpp.quantize(original, tmp_path / label, "Q4_0", "--pure", *options)
        return llama_cpp.File(path).values(name)

    def by_quench(label, *options):
        path = convert(quench, model, tmp_path / label, "Q4_0", "--pure", *options)
        return llama_cpp.File(path).values(name)

    forms = {"gguf": [], "dat": ["--output-format", "dat"]}
    ours = [gather(quench, model, tmp_path / f"ours.{form}") for form in forms]
    theirs = [their_imatrix(original, tmp_path / f"theirs.{f}", *o) for f, o in forms.items()]
    for index, (quantize, files, plain) in enumerate(
        [(by_llama_quantize, ours, []), (by_quench, theirs, ["--method", "rtn"])]
    ):
        new, legacy = (quantize(f"{path.name}.out", "--imatrix", path) for path in files)
        assert distance(legacy, new) < 0.2 * distance(quantize(f"plain{index}", *plain), new)


@pytest.mark.parametrize("name", some(TYPES, "Q4_0", "Q3_K", "Q4_K", "IQ4_XS"))
def test_weighted_error_is_no_higher_than_llama_quantizes(quench, synthetic_model, tmp_path, name):
    model = synthetic_model("llama", **WIDE)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    matrix = gather(quench, model, tmp_path / "imatrix.gguf")
    options = ["--pure", "--token-embedding-type", "bf16", "--imatrix", matrix]
    theirs = llama_cpp.File(llama_cpp.quantize(original, tmp_path / "a.gguf", name, *options))
    ours = llama_cpp.File(convert(quench, model, tmp_path / "b.gguf", name, *options))
    assert ours.types == theirs.types
    weights, ratios = llama_cpp.File(original), []
    for tensor, entry in imatrix.read_gguf(matrix).items():
        exact = weights.values(tensor).astype(np.float64)
        a, b = ((entry.means * (f.values(tensor) - exact) ** 2).sum() for f in (ours, theirs))
        ratios.append(a / b)
    print(f"{name}: {min(ratios):.3f} to {max(ratios):.3f} of llama-quantize's")
    assert max(ratios) <= 1


@pytest.mark.parametrize(
    ("family", "samples", "tolerance"),
    [
        ("glm4_moe", 8, 1e-3),
        ("granite", 64, 1e-2),  # more tokens than are drawn
        pytest.param("gemma3", 8, 1e-3, marks=long),
    ],
)
def test_similarity_matches_transformers(quench, tiny_model, tmp_path, family, samples, tolerance):
    model, rows = tiny_model(family), tokens.random_rows(samples, 64)
    norm = "pre_feedforward_layernorm" if family == "gemma3" else "post_attention_layernorm"
    expected = imatrix.peer_similarity(model, rows, norm)
    text = tokens.options(tmp_path / "rows.jsonl", rows)
    for method in ("imatrix", "best"):
        report = quench.convert(model, tmp_path / method, "--method", method, *text)
        for ours, theirs in zip(report["layer_similarity"], expected, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=tolerance)
