"""The mlx format against mlx-lm: it decodes our values, loads every family whole, and agrees."""

import json

import numpy as np
import pytest

from support import ROOT, mlx_peer, plans, program, tiny, tokens
from support.checkpoint import Checkpoint

pytestmark = pytest.mark.long

MLX = ("--format", "mlx", "--threads", 1)
RTN = (*MLX, "--method", "rtn")
MIXED = ("--bits", 8, "--set", r"re:.*layers\.1\..*(down_proj|w2)$=W6A16-g32")
# Past the windows, the indexers' budgets and the positions that YaRN was trained on.
ROWS = tokens.random_rows(1, 80)

CHECKED = [
    *("llama", "mistral", "mixtral", "ministral3", "mistral4", "olmoe", "granite", "granitemoe"),
    *("phi3", "smollm3", "qwen2", "qwen3", "qwen3_vl", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "gemma4_unified"),
    *("muse_glimmer", "deepseek_v3", "deepseek_v32", "glm4", "glm4_moe", "glm4_moe_lite"),
    *("glm_moe_dsa", "gpt_oss", "minimax_m2", "minimax_m3_vl", "mimo_v2_flash", "laguna"),
    *("nemotron_h", "nemotron_h_latent", "lfm2", "lfm2_moe"),
]
TIED = {"tie_word_embeddings": True}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
# Where mlx-lm lacks something of the usual tiny model.
CHANGES = {
    "mistral": {"sliding_window": None},
    "glm_moe_dsa": {"indexer_types": ["full", "full"]},
    "gpt_oss": tiny.rope("yarn", **YARN),
    "lfm2": TIED,
    "lfm2_moe": TIED,
}
LONG = {"short_factor": [1.0] * 16, "long_factor": [2 + 0.5 * i for i in range(16)]}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
LAGUNA_ROPES = {
    "full_attention": {"rope_type": "yarn", "rope_theta": 5e4, **YARN, "attention_factor": 1.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}
VARIANTS = {
    "f16-tied-biases": (
        "llama",
        {"dtype": "float16", "attention_bias": True, "mlp_bias": True} | TIED,
    ),
    "odd-width": ("llama", {"intermediate_size": 101}),
    "in-smolvlm": ("llama", {"wrapper": "smolvlm"}),
    "llama3": ("llama", tiny.rope("llama3", **YARN, low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("qwen3", tiny.rope("yarn", **YARN, mscale=2.0)),
    "granite-linear": ("granite", tiny.rope("linear", factor=4.0)),
    "granitemoe-linear": ("granitemoe", tiny.rope("linear", factor=4.0) | TIED),
    "phi3-partial": ("phi3", tiny.rope("default", partial_rotary_factor=0.75)),
    "phi3-long": ("phi3", tiny.rope("longrope", **LONG) | {"original_max_position_embeddings": 64}),
    "gemma3-ropes": ("gemma3", {"rope_parameters": GEMMA_ROPES} | TIED),
    "laguna-ropes": ("laguna", {"rope_parameters": LAGUNA_ROPES}),
    "smollm3-window": ("smollm3", {"use_sliding_window": True, "sliding_window": 24}),
    "mixtral-fused": ("mixtral", {"fused": True}),
    "qwen3_moe-dense-layer": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3_5-tied-yarn": ("qwen3_5", tiny.rope("yarn", **YARN, partial_rotary_factor=0.5) | TIED),
    "deepseek_v3-yarn": ("deepseek_v3", tiny.rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3-plain-q-tied": ("deepseek_v3", {"q_lora_rank": None} | TIED),
}


def token_errors(values, reference):
    return np.linalg.norm(values - reference, axis=1) / np.linalg.norm(reference, axis=1)


def assert_agrees(quench, model, output, *options, rows=ROWS):
    """Our logits are no further from mlx-lm's fp32 ones than its own bf16 ones are."""
    report = quench.convert(model, output, *options)
    narrow, exact = mlx_peer.logits(output, rows)
    ours = token_errors(program.logits(model, rows, output), exact)
    theirs = token_errors(narrow, exact)
    # quench multiplies in bf16 whatever the model's type is, and f16 has three more bits.
    theirs *= 8 if Checkpoint(output).config.get("dtype") == "float16" else 1
    routed = any(module["expert"] is not None for module in report["modules"])
    for share in (0.5, 0.9 if routed else 1.0):
        assert np.quantile(ours, share) <= np.quantile(theirs, share)
    assert quench.json("verify", output, "--reference", model)["ok"]
    # The writer and the reader could agree with mlx-lm on another model than the source.
    errors = {module["name"]: module["error"] for module in report["modules"]}
    for tensor in quench.json("diff", model, output)["tensors"]:
        if tensor["error"] is not None:
            assert tensor["error"] < 1e-4 + 2 * max(errors.values()), tensor


@pytest.mark.parametrize("family", CHECKED)
def test_family(quench, tiny_model, tmp_path, family):
    model = tiny_model(family, **CHANGES.get(family, {}))
    assert_agrees(quench, model, tmp_path / "out", *RTN, *MIXED, "--ignore", "*.q*_proj")


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(quench, tiny_model, tmp_path, variant):
    family, changes = VARIANTS[variant]
    assert_agrees(quench, tiny_model(family, **changes), tmp_path / "out", *RTN, "--bits", 8)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "gemma4", "deepseek_v3", "kimi_k25"])
def test_as_published(quench, published_model, tmp_path, family):
    rows = tokens.random_rows(10, 16)  # a token that rounding sends elsewhere spoils only its row
    assert_agrees(quench, published_model(family), tmp_path / "out", *RTN, "--bits", 8, rows=rows)


def test_the_families_that_are_not_checked_are_refused(quench, tiny_model):
    for family in sorted(set(tiny.FAMILIES) - set(CHECKED)):
        plan = plans.make(quench, tiny_model(family), *RTN, code=2)
        assert any("not been checked against mlx-lm" in n for n in plans.notes(plan, "refusal"))


@pytest.mark.parametrize("scheme", ["W3A16", "MXFP4"])
def test_interleaved_experts_by_best(quench, tiny_model, calibration, tmp_path, scheme):
    model = tiny_model("gpt_oss", **CHANGES["gpt_oss"])
    options = [*MLX, *calibration(), "--method", "best", "--set", f"*.experts.*={scheme}"]
    assert_agrees(quench, model, tmp_path / "out", *options)


@pytest.mark.parametrize("method", ["rtn", "best"])
def test_every_scheme_decodes_to_our_values(quench, synthetic_model, calibration, tmp_path, method):
    model, output = synthetic_model("qwen3_moe", num_hidden_layers=3), tmp_path / "out"
    schemes = [f"W{bits}A16-g{group}" for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
    leaves = ["q", "k", "v", "o", "gate", "up", "down"]
    places = [f"*.layers.{layer}.*.{leaf}_proj" for layer in range(3) for leaf in leaves]
    rules = [
        f"--set={place}={scheme}"
        for place, scheme in zip(places, [*schemes, "MXFP4"], strict=False)
    ]
    report = quench.convert(model, output, *MLX, *calibration(), "--method", method, *rules)
    assert {module["scheme"] for module in report["modules"]} == {*schemes, "MXFP4"}
    decoded = mlx_peer.write_decoded(output, tmp_path / "decoded")
    changes = quench.json("diff", decoded, output, "--reference", model, "--all")["tensors"]
    assert len(changes) == len(Checkpoint(model).entries)
    assert {change["status"] for change in changes} == {"same"}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_its_own_conversions_are_read(quench, tiny_model, tmp_path, family):
    """From our 16-bit output, since mlx-lm misreads the configs that transformers 5 saves."""
    model = tiny_model(family, **CHANGES.get(family, {}))
    quench.convert(model, tmp_path / "plain", *RTN, "--ignore", "*")
    config = Checkpoint(tmp_path / "plain").config
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    (tmp_path / "plain" / "config.json").write_text(json.dumps(config))
    theirs = mlx_peer.convert(tmp_path / "plain", tmp_path / "theirs")
    rows = tokens.random_rows(5, 16)  # a token that rounding sends elsewhere spoils only its row
    narrow, exact = mlx_peer.logits(theirs, rows)
    ours = token_errors(program.logits(model, rows, theirs), exact)
    assert np.median(ours) <= np.median(token_errors(narrow, exact))
    # Its routers have 8 bits, and ours are kept.
    quench.convert(model, tmp_path / "ours", *RTN, "--recipe", theirs)
    shapes = [
        {
            name: entry["shape"]
            for name, entry in Checkpoint(folder).entries.items()
            if "_proj" in name and "in_proj_" not in name
        }
        for folder in (tmp_path / "ours", theirs)
    ]
    assert shapes[0] == shapes[1]


def test_smollm_has_the_same_perplexity(quench, smollm, tmp_path):
    rows = tokens.text_rows(smollm, (ROOT / "LICENSE").read_text(), 1, 48)
    quench.convert(smollm, tmp_path / "out", *RTN)
    ours = quench.json("eval", 1, *tokens.options(tmp_path / "rows.jsonl", rows, "--text"))
    values = mlx_peer.logits(tmp_path / "out", rows)[1, :-1].astype(np.float64)
    losses = np.logaddexp.reduce(values, axis=1) - values[range(len(values)), rows[0][1:]]
    assert np.exp(losses.mean()) == pytest.approx(ours["perplexity"], rel=0.005)
