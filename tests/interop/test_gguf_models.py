"""llama.cpp runs quench's GGUF files as quench runs the originals."""

import numpy as np
import pytest

from support import ROOT, llama_cpp, program, released, tiny, tokens

long = pytest.mark.long
TEXT = ROOT / "share" / "text" / "evaluation-prose.txt"
LENGTH = 64

# llama.cpp ignores Mistral's window, and gives each of OLMoE's heads its own keys.
WITHIN_LLAMA_CPP = {"mistral": {"sliding_window": None}, "olmoe": {"num_key_value_heads": 4}}
QUICK = ("llama", "gemma3", "deepseek_v3")
TRAINED = {"original_max_position_embeddings": 64}
FACTORS = {
    "short_factor": [1 + pair / 8 for pair in range(16)],
    "long_factor": [1 + pair / 8 for pair in range(16)],
}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "fused-experts": ("mixtral", {"fused": True}),
    "float16": ("llama", {"dtype": "float16"}),
    "soft-cap": ("gemma3", {"final_logit_softcapping": 2.0, "tie_word_embeddings": True}),
    "no-q-rank": ("deepseek_v3", {"q_lora_rank": None}),
    "linear": ("llama", tiny.rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        tiny.rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED),
    ),
    "yarn": ("qwen2", tiny.rope("yarn", factor=4.0, **TRAINED)),
    "yarn-magnitude": ("qwen2", tiny.rope("yarn", factor=4.0, attention_factor=1.5, **TRAINED)),
    "latent-yarn": (
        "deepseek_v3",
        tiny.rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED),
    ),
    "laguna-yarn": ("laguna", tiny.LAGUNA_YARN),
    "longrope": ("phi3", {**TRAINED, **tiny.rope("longrope", **FACTORS, **TRAINED)}),
}


def convert(quench, model, output, scheme, *options):
    quench.convert(model, output, "--format", "gguf", "--scheme", scheme, *options)
    return output


def assert_runs_alike(quench, model, output, folder, tolerance=0.03):
    """`tolerance` bounds the typical difference of log-probabilities, whose spread is about 1."""
    theirs = llama_cpp.score(output, TEXT, folder / "scores", 2, LENGTH)
    rows = tokens.options(folder / "rows.jsonl", theirs.rows, "--text")
    ours = quench.json(
        "eval", output, "--reference", model, *rows, "--score-from", theirs.score_from
    )
    assert theirs.perplexity == pytest.approx(ours["perplexity"], rel=tolerance)

    logits = program.logits(model, theirs.rows, output).reshape(len(theirs.rows), LENGTH, -1)
    logits = logits[:, theirs.score_from - 1 : -1]
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    expected = np.maximum(expected, expected.max(-1, keepdims=True) - 16)
    # The median passes over the few tokens whose routing a rounding error turns.
    assert np.median(np.abs(theirs.log_probabilities - expected).mean(-1)) < tolerance
    return ours


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else long) for name in (*tiny.DENSE, *tiny.MOE)],
)
def test_every_family(quench, tiny_model, tmp_path, family):
    model = tiny_model(family, **WITHIN_LLAMA_CPP.get(family, {}))
    output = convert(quench, model, tmp_path / "model.gguf", "BF16")
    ours = assert_runs_alike(quench, model, output, tmp_path)
    assert ours["kl_mean"] < 1e-4


@pytest.mark.parametrize("family", released.FAMILIES)
def test_families_that_transformers_lacks(quench, any_model, tmp_path, family):
    output = convert(quench, any_model(family), tmp_path / "model.gguf", "BF16")
    assert assert_runs_alike(quench, any_model(family), output, tmp_path)["kl_mean"] < 1e-4


def test_deepseek_v41_chooses_in_two_steps(quench, any_model, tmp_path):
    """llama.cpp tells it from the same weights choosing in one."""
    layers = {"index_source_layer_ids": [1, 2, 3, 4, 5], "index_topk": 4}
    layers |= {"compress_ratios": [0, *[2] * 5], "kv_source_layer_ids": [1, 4]}
    layers |= {"candidate_source_layer_id": 1, "candidate_block_size": 3}
    model, plain = (any_model("deepseek_v41", **layers, candidate_topk_blocks=n) for n in (2, 64))
    output = convert(quench, model, tmp_path / "model.gguf", "BF16")
    assert_runs_alike(quench, model, output, tmp_path)
    with pytest.raises(AssertionError):
        assert_runs_alike(quench, plain, output, tmp_path, tolerance=0.06)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "llama3" else long) for name in VARIANTS]
)
def test_settings_within_a_family(quench, tiny_model, tmp_path, name):
    family, changes = VARIANTS[name]
    model = tiny_model(family, **changes)
    output = convert(quench, model, tmp_path / "model.gguf", "F32")
    assert assert_runs_alike(quench, model, output, tmp_path)["kl_mean"] < 1e-3


def test_calibrated_split_file(quench, synthetic_model, calibration, tmp_path):
    model = synthetic_model("glm4_moe", hidden_size=256, num_nextn_predict_layers=1)
    options = [*calibration(), "--split-max-size", "300K"]
    convert(quench, model, tmp_path / "model.gguf", "Q4_K_M", *options)
    parts = sorted(tmp_path.glob("model*"))
    assert len(parts) > 2 and parts[0].name == f"model-00001-of-{len(parts):05}.gguf"
    # llama.cpp rounds activations to 8 bits before it multiplies them by blocks.
    assert_runs_alike(quench, model, parts[0], tmp_path, tolerance=0.06)


ROTATED = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    **dict.fromkeys(("mixtral", "qwen3_moe"), {}),
}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name == "qwen3" else long)
        for name in (*ROTATED, "qwen3_5", "qwen3_5_moe", "qwen3_next")
    ],
)
def test_rotated_weights(quench, tiny_model, published_model, calibration, tmp_path, family):
    model = tiny_model(family, **ROTATED[family]) if family in ROTATED else published_model(family)
    options = [*calibration(4, 32), "--method", "best", "--pure", "--rotate"]
    output = convert(quench, model, tmp_path / "out.gguf", "Q8_0", *options)
    assert llama_cpp.File(output).key("prism.hadamard.version") == (2 if family == "qwen3" else 1)
    assert assert_runs_alike(quench, model, output, tmp_path, tolerance=0.06)["kl_mean"] < 0.01


@long
def test_smollm(quench, smollm, tmp_path):
    output = convert(quench, smollm, tmp_path / "model.gguf", "BF16")
    assert_runs_alike(quench, smollm, output, tmp_path, tolerance=0.1)


@long
def test_gptq_beats_llama_quantize(quench, smollm, shared, tmp_path):
    """Both sides calibrate on the same windows and write the same number of bytes."""
    model, scheme, windows = smollm, "Q4_0", 8
    valid, test = shared / "data" / "wiki.valid.raw", shared / "data" / "wiki.test.raw"
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    types = ["--pure", "--token-embedding-type", "bf16"]
    matrix = tmp_path / "imatrix.gguf"
    llama_cpp.call(
        "llama-imatrix",
        "-t",
        1,
        "--no-ppl",
        "-m",
        original,
        "-f",
        valid,
        "-c",
        512,
        "--chunks",
        windows,
        "-o",
        matrix,
    )
    theirs = llama_cpp.quantize(
        original, tmp_path / "theirs.gguf", scheme, *types, "--imatrix", matrix
    )
    rows = tokens.text_rows(model, valid.read_text(), windows, 512)
    options = ["--method", "gptq", *tokens.options(tmp_path / "calibration.jsonl", rows)]
    ours = convert(quench, model, tmp_path / "ours.gguf", scheme, *types, *options)
    assert llama_cpp.File(ours).data_bytes == llama_cpp.File(theirs).data_bytes

    base = ["-c", 512, "--kl-divergence-base", tmp_path / "base"]
    llama_cpp.perplexity(original, "-f", test, "--chunks", windows // 4, *base)

    def divergence(path):
        return llama_cpp.perplexity(path, *base, "--kl-divergence", figure=r"Mean +KLD: +(\S+)")

    figures = divergence(ours), divergence(theirs)
    print("KL of quench and of llama-quantize:", *figures)
    assert figures[0] < figures[1]
