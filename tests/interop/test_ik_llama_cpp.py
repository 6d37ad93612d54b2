"""ik_llama.cpp's types against a build of that fork."""

import re

import numpy as np
import pytest

from cli.test_ik_types import EVERY_TYPE, PLACE_OF, RAGGED, SHAPE, convert, differences
from interop.test_gguf_converter import FAMILIES
from interop.test_gguf_models import LENGTH, TEXT, WITHIN_LLAMA_CPP
from interop.test_gguf_types import SHAPES
from interop.test_imatrix_peers import gather
from support import ik_llama_cpp, imatrix, llama_cpp, needs, tiny, tokens

pytestmark = pytest.mark.long
UNGROUPED = {"n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LINEAR = {"num_hidden_layers": 4, "layer_types": 3 * ["linear_attention"] + ["full_attention"]}
LINEAR |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
WINDOWS = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
PLAIN_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 256,
        "llama_4_scaling_beta": 0.0,
    }
}
# The plan refuses these families' usual tiny models, or warns of them. Real ones are like this.
WITHIN_THE_FORK = {
    **WITHIN_LLAMA_CPP,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), LINEAR),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), LATENT | UNGROUPED),
    "kimi_k25": LATENT,
    "glm_moe_dsa": {**LATENT, **UNGROUPED, "index_topk": LENGTH},
    "glm4_moe": UNGROUPED,
    "gemma3": WINDOWS,
    "ministral3": PLAIN_ROPE,
}
REFUSED = [
    "granite",
    "granitemoe",
    "mixtral",
    "phi3",
    "olmoe",
    "mistral4",
    "minimax_m3_vl",
    "deepseek_v32",
    "qwen4_exp",
    "glm5_next",
]
REFUSED += ["nemotron_h", "nemotron_h_latent", "lfm2", "lfm2_moe"]
REFUSED += ["gemma4", "gemma4_moe", "gemma4_unified", "deepseek_v41", "kimi_k3"]


@pytest.fixture(autouse=True)
def fork():
    ik_llama_cpp.built("libggml.so")


def expand(quench, model, path):
    """The matrices of PLACE_OF as the fork decodes them, which must be quench's values too."""
    expanded, theirs = path.with_suffix(".f32.gguf"), ik_llama_cpp.File(path)
    convert(quench, model, expanded, "F32")
    tensors = {
        each.name: each.data for each in needs.module("gguf").GGUFReader(expanded, "r+").tensors
    }
    for name, (_, tensor) in PLACE_OF.items():
        assert theirs.types[tensor] == name
        tensors[tensor][:] = theirs.values(tensor, tensors[tensor].shape)
    lost = differences(quench, path, expanded)
    assert not {name: lost[at[1]] for name, at in PLACE_OF.items() if lost.get(at[1])}
    return tensors


def assert_runs_alike(quench, model, output, folder, tolerance):
    theirs, rows = ik_llama_cpp.score(output, TEXT, folder / "scores", 2, LENGTH)
    text = tokens.options(folder / "rows.jsonl", rows, "--text")
    ours = quench.json("eval", output, "--reference", model, *text, "--score-from", LENGTH // 2 + 1)
    print(f"perplexity {ours['perplexity']:.3f}, and in the fork {theirs}")
    assert theirs == pytest.approx(ours["perplexity"], rel=tolerance)


def test_it_decodes_a_sweep_and_runs_it(quench, synthetic_model, calibration, tmp_path):
    model, output = synthetic_model("llama", **SHAPE), tmp_path / "ik.gguf"
    rest = ["--token-embedding-type", "IQ4_KS", "--output-tensor-type", "IQ5_KS"]
    convert(quench, model, output, "Q8_0", *calibration(4, 64), *EVERY_TYPE, *rest)
    expand(quench, model, output)
    assert_runs_alike(quench, model, output, tmp_path, 0.01)


def test_beside_its_llama_quantize(quench, synthetic_model, tmp_path):
    """Its files are read, and from one importance matrix their weighted errors are no lower."""
    model, original = synthetic_model("llama", **RAGGED), tmp_path / "bf16.gguf"
    convert(quench, model, original, "BF16")
    matrix = gather(quench, model, tmp_path / "imatrix.dat")
    options = ["--imatrix", matrix, *EVERY_TYPE]
    convert(quench, model, tmp_path / "a.gguf", "Q8_0", *options)
    ik_llama_cpp.quantize(original, tmp_path / "b.gguf", "Q8_0", *options)
    ours, theirs = (expand(quench, model, tmp_path / f"{name}.gguf") for name in "ab")
    exact, importances = llama_cpp.File(original), imatrix.read_legacy(matrix)[0]
    ratios = {}
    for name, (_, tensor) in PLACE_OF.items():
        a, b = (
            (importances[tensor] * np.square(side[tensor] - exact.values(tensor))).sum()
            for side in (ours, theirs)
        )
        ratios[name] = round(float(a / b), 3)
    print(ratios)
    assert max(ratios.values()) <= 1, ratios


@pytest.mark.parametrize("shape", SHAPES)
def test_mixes_choose_as_its_llama_quantize(quench, synthetic_model, tmp_path, shape):
    family, changes = SHAPES[shape]
    model, original = synthetic_model(family, **changes), tmp_path / "bf16.gguf"
    convert(quench, model, original, "BF16")
    for mix in ik_llama_cpp.TYPES:
        options = ["--dry-run", "--ignore-imatrix-rules"]
        printed = ik_llama_cpp.quantize(original, tmp_path / "unused.gguf", mix, *options)
        theirs = dict(re.findall(r"\] +(\S+) - [^\]]*\][^\]]*?converting to (\w+)", printed))
        job = ["--format", "gguf", "--scheme", mix, "--method", "rtn", "--tensors"]
        ours = {each["name"]: each["type"] for each in quench.json("plan", model, *job)["tensors"]}
        assert {name: own for name, own in ours.items() if own not in ("F32", "BF16")} == {
            name: own.upper() for name, own in theirs.items()
        }, mix


@pytest.mark.parametrize("family", dict.fromkeys([*tiny.DENSE, *tiny.MOE, *FAMILIES]))
def test_it_runs_what_the_plan_accepts(quench, tiny_model, published_model, tmp_path, family):
    make, output = published_model if family in FAMILIES else tiny_model, tmp_path / "ik.gguf"
    model = make(family, **WITHIN_THE_FORK.get(family, {}))
    job = ["--format", "gguf", "--scheme", "F32", "--serve", "ik_llama.cpp"]
    if family in REFUSED:
        assert "not known to run" in quench("plan", model, *job, code=2).stderr
        return
    if family in ("qwen3_next", "glm4_moe_lite"):
        assert "prediction" in quench("plan", model, *job, code=2).stderr
        job += ["--set", "mtp.*=drop" if family == "qwen3_next" else "model.layers.2.*=drop"]
    quench.convert(model, output, *job)
    assert_runs_alike(quench, model, output, tmp_path, 0.01)


def test_smollm_beside_its_llama_quantize(quench, smollm, shared, tmp_path):
    """Only ffn_down is a multiple of 256 wide. The layers take the types in turn."""
    names, original = list(ik_llama_cpp.TYPES), tmp_path / "bf16.gguf"
    rules = ",".join(rf"blk\.{layer}\.ffn_down={names[layer % 12].lower()}" for layer in range(30))
    valid, test = shared / "data" / "wiki.valid.raw", shared / "data" / "wiki.test.raw"
    sizes, matrix = ["--samples", 8, "--seq-len", 256], tmp_path / "imatrix.dat"
    quench("imatrix", smollm, "-o", matrix, "--calib", valid, *sizes)
    convert(quench, smollm, original, "BF16")
    options = ["--imatrix", matrix, "--custom-q", rules]
    convert(quench, smollm, tmp_path / "a.gguf", "Q8_0", *options)
    ik_llama_cpp.quantize(original, tmp_path / "b.gguf", "Q8_0", *options)
    ours, theirs = (
        quench.json("eval", tmp_path / name, "--reference", smollm, "--text", test, *sizes)[
            "kl_mean"
        ]
        for name in ("a.gguf", "b.gguf")
    )
    print(f"KL {ours:.4f} against the fork's {theirs:.4f}")
    assert_runs_alike(quench, smollm, tmp_path / "a.gguf", tmp_path, 0.02)
    assert ours <= theirs
