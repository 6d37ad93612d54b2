"""The forward pass against transformers: no further from its fp32 logits than its bf16 ones are."""

import shutil
import subprocess

import numpy as np
import pytest

from support import ROOT, checkpoint, newest, peer, program, tiny, tokens

# Lengths that cross the sliding windows, and end off every tile size.
ROWS = [tokens.random_rows(1, length, seed=length)[0] for length in (150, 2, 37)]
LONG_ROPE = {
    "short_factor": [1 + 0.1 * i for i in range(16)],
    "long_factor": [2 + 0.5 * i for i in range(16)],
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}

VARIANTS = {
    "f16": ("llama", {"dtype": "float16"}),
    "f32-sharded": ("llama", {"dtype": "float32", "sharded": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd-widths": ("llama", {"hidden_size": 72, "intermediate_size": 101, "vocab_size": 259}),
    "rope-linear": ("llama", tiny.rope("linear", factor=4.0)),
    "rope-llama3": ("llama", tiny.rope("llama3", **LLAMA3)),
    "rope-yarn": ("qwen3", tiny.rope("yarn", **YARN)),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3-bias": ("qwen3", {"attention_bias": True}),
    "gemma3-ropes": ("gemma3", {"rope_parameters": GEMMA_ROPES, "final_logit_softcapping": 2.0}),
    "phi3-partial": ("phi3", tiny.rope("default", partial_rotary_factor=0.75)),
    "phi3-longrope": (
        "phi3",
        {**tiny.rope("longrope", **LONG_ROPE), "original_max_position_embeddings": 64},
    ),
    "mixtral-window": ("mixtral", {"sliding_window": 24}),
    "mixtral-fused": ("mixtral", {"fused": True}),
    "qwen2_moe-dense-layer": ("qwen2_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "qwen2_moe-window": ("qwen2_moe", QWEN_WINDOW),
    "qwen3_moe-fused": ("qwen3_moe", {"fused": True, "norm_topk_prob": False}),
    "olmoe-clipped": ("olmoe", {"clip_qkv": 1.0}),
    "glm4_moe-fused": ("glm4_moe", {"fused": True, "n_shared_experts": 2, "use_qk_norm": False}),
    "deepseek_v3-yarn": ("deepseek_v3", tiny.rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3-plain-q": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "qwen3_5-uneven-heads": ("qwen3_5", {"linear_num_value_heads": 6, "linear_value_head_dim": 20}),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": True}),
    "smollm3-biases": ("smollm3", {"attention_bias": True, "mlp_bias": True}),
    "smollm3-window": ("smollm3", {"use_sliding_window": True, "sliding_window": 24}),
    "laguna-yarn": ("laguna", tiny.LAGUNA_YARN),
    "in-llava": ("llama", {"wrapper": "llava"}),
    "in-smolvlm": ("llama", {"wrapper": "smolvlm"}),
}

# Each indexer's budget of 2,048 tokens.
BUDGETS = {
    "deepseek_v32": ("index_topk", 2048, {}),
    "glm_moe_dsa": ("index_topk", 2048, {}),
    "glm5_next": ("index_topk", 2048, {}),
    "qwen4_exp": ("indexer_budget", 2048, {}),
    "deepseek_v4": ("index_topk", 512, {}),
    "minimax_m3_vl": ("index_topk_blocks", 16, {"index_block_size": 128}),
}


def both_precisions(model, rows):
    return [peer.logits(peer.load(model, dtype), rows) for dtype in newest.PRECISIONS]


def assert_as_close_as_bf16(model, rows, references=None):
    exact, halved = references or both_precisions(model, rows)
    theirs = peer.token_errors(halved, exact)
    ours = peer.token_errors(program.logits(model, rows), exact)
    # Rounding sends a few tokens to other experts, by chance and on either side. Their errors are
    # large, so a routed model is judged without its worst tenth.
    routed = any(".experts." in name or "_moe." in name for name in checkpoint.Checkpoint(model))
    for share in (0.5, 0.9 if routed else 1.0):
        assert np.quantile(ours, share) <= np.quantile(theirs, share)


@pytest.mark.parametrize("family", [*tiny.DENSE, *tiny.MOE, *tiny.RECENT])
def test_family(tiny_model, family):
    assert_as_close_as_bf16(tiny_model(family), ROWS)


@pytest.mark.long
@pytest.mark.parametrize("family", tiny.NEWEST)
def test_family_of_the_newest_transformers(any_model, family):
    model = any_model(family)
    assert_as_close_as_bf16(model, ROWS, newest.logits(model, ROWS))


@pytest.mark.long
@pytest.mark.parametrize("family", BUDGETS)
def test_indexers_past_their_published_budgets(tiny_model, tmp_path, family):
    """The late tokens are far closer to transformers' than they would be without the indexer."""
    rows, (key, budget, others) = tokens.random_rows(1, 2900), BUDGETS[family]
    model = tiny_model(family, max_position_embeddings=4096, **others, **{key: budget})
    if family == "qwen4_exp":  # whose attention would be so even that no key mattered
        model = shutil.copytree(model, tmp_path / "sharper")
        tensors = checkpoint.Checkpoint(model)
        tensors["model.language_model.layers.1.self_attn.q_norm.weight"] = 2
    exact, halved = both_precisions(model, rows)
    dense = shutil.copytree(model, tmp_path / "dense")
    config = checkpoint.Checkpoint(dense).config
    config.get("text_config", config)[key] = 2 * budget
    checkpoint.edit_config(dense, **config)
    ours, theirs, unindexed = (
        np.median(peer.token_errors(logits, exact)[2400:])
        for logits in (program.logits(model, rows), halved, program.logits(dense, rows))
    )
    assert ours <= theirs and ours < unindexed / 3


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tiny_model, variant):
    family, options = VARIANTS[variant]
    assert_as_close_as_bf16(tiny_model(family, **options), ROWS)


def test_config_in_the_spelling_of_transformers_4(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    scaling = {"rope_type": "llama3", **LLAMA3}
    checkpoint.edit_config(model, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    assert_as_close_as_bf16(model, ROWS)


@pytest.mark.parametrize("windowed", [False, True])
def test_smollm3_without_its_lists_of_layers(tiny_model, tmp_path, windowed):
    model = shutil.copytree(tiny_model("smollm3"), tmp_path / "model")
    window = {"use_sliding_window": windowed, "sliding_window": 24}
    checkpoint.edit_config(model, no_rope_layers=None, layer_types=None, **window)
    assert_as_close_as_bf16(model, ROWS)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"no_rope_layers": [1]}, "a 0 or a 1 for every layer"),
        ({"no_rope_layers": None, "no_rope_layer_interval": 0}, "interval is missing or zero"),
        ({"layer_types": 2 * ["sliding_attention"]}, "without use_sliding_window"),
    ],
)
def test_smollm3_with_unclear_layers_is_refused(tiny_model, tmp_path, capfd, changes, reason):
    model = shutil.copytree(tiny_model("smollm3"), tmp_path / "model")
    checkpoint.edit_config(model, **changes)
    with pytest.raises(subprocess.CalledProcessError):
        program.logits(model, ROWS)
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("length", [48, pytest.param(1024, marks=pytest.mark.long)])
def test_smollm(smollm, length):
    text = (ROOT / "LICENSE").read_text() + (ROOT / "bootstrap").read_text()
    assert_as_close_as_bf16(smollm, tokens.text_rows(smollm, text, 1, length))


@pytest.mark.long
def test_granite(granite):
    rows = tokens.text_rows(granite, (ROOT / "LICENSE").read_text(), 1, 128)
    assert_as_close_as_bf16(granite, rows)


def test_deepseek_v4_under_its_publishers_names(tiny_model, tmp_path):
    saved, published = tiny_model("deepseek_v4"), tmp_path / "published"
    tiny.publish_deepseek_v4(saved, published)
    assert "embed.weight" in checkpoint.Checkpoint(published)
    rows = tokens.random_rows(2, 96)
    assert np.array_equal(program.logits(published, rows), program.logits(saved, rows))


@pytest.mark.long
def test_mimo_under_its_publishers_keys(tiny_model, tmp_path):
    """transformers ignores them, and takes the release's values for granted."""
    own = {"layer_types": ["sliding_attention", "full_attention"], "rms_norm_eps": 0.1}
    own["mlp_layer_types"] = ["sparse", "dense"]
    saved = tiny_model("mimo_v2_flash", **own)
    published = shutil.copytree(saved, tmp_path / "published")
    keys = {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "layernorm_epsilon": 0.1}
    checkpoint.edit_config(published, **dict.fromkeys(own), **keys)
    assert np.array_equal(program.logits(published, ROWS), program.logits(saved, ROWS))


@pytest.mark.long
def test_glm5_next_without_a_lower_bound(tiny_model, tmp_path):
    for safe in (True, False):
        model = shutil.copytree(tiny_model("glm5_next"), tmp_path / str(safe))
        config = checkpoint.Checkpoint(model).config
        config["text_config"]["linear_attn_config"] = {"gate_lower_bound": None, "safe_gate": safe}
        checkpoint.edit_config(model, **config)
        assert_as_close_as_bf16(model, ROWS)
