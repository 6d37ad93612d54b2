"""Architectures without a forward pass: an output loads in transformers, or is not written."""

import pytest

from support import needs, peer, plans, tokens
from support.checkpoint import Checkpoint, edit_config

ROWS = tokens.random_rows(2, 24, vocabulary=100)
GEMMA4_EXPERTS = {"enable_moe_block": True}


def build(folder, name, **changes):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    model = needs.module("support.miniatures").build(getattr(transformers, name), changes)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def distance(output, source):
    return peer.typical_distance(*(peer.logits(peer.load(each), ROWS) for each in (output, source)))


@pytest.mark.parametrize(
    ("name", "changes", "options", "kept"),
    [
        ("GPTNeoXForCausalLM", {}, [], "embed_out"),
        ("NemotronHForCausalLM", {}, [], "1.mixer.gate 1.mixer.fc1_latent_proj"),
        ("PhimoeForCausalLM", {}, [], "0.block_sparse_moe.gate"),
        ("Gemma4ForCausalLM", GEMMA4_EXPERTS, ["--ignore", "*.experts.*"], "0.router.proj"),
        ("GlmMoeDsaForCausalLM", {}, ["--recipe", "balanced"], "0.self_attn.indexer.wq_b"),
        ("Qwen3_5ForCausalLM", {}, [], "0.linear_attn.in_proj_a 0.linear_attn.in_proj_b"),
    ],
    ids=lambda value: value if isinstance(value, str) and "For" in value else "",
)
def test_renamed_modules_load_and_sensitive_ones_are_kept(
    quench, tmp_path, name, changes, options, kept
):
    model, output = build(tmp_path / "model", name, **changes), tmp_path / "out"
    quench.convert(model, output, *options, "--method", "rtn", "--scheme", "W8A16")
    assert 0 < distance(output, model) < 0.1
    for module in kept.split():
        assert any(tensor.endswith(f"{module}.weight") for tensor in Checkpoint(output)), module


def test_kimi_delta_attention_is_kept_whole(quench, tmp_path):
    model = build(tmp_path / "model", "KimiLinearForCausalLM")
    attention = {name for name in plans.schemes(plans.make(quench, model)) if "self_attn" in name}
    layers = {name.split(".")[2] for name in Checkpoint(model) if "f_a_proj" in name}
    assert attention and layers
    assert not any(name.split(".")[2] in layers or "kv_b" in name for name in attention)


def test_experts_that_would_be_lost_are_refused(quench, tmp_path):
    model = build(tmp_path / "model", "Gemma4ForCausalLM", **GEMMA4_EXPERTS)
    refusal = quench("run", model, "-o", tmp_path / "out", code=2).stderr
    assert "experts.0.gate_proj" in refusal and "ignore '*.experts.*'" in refusal


def test_a_bare_decoder_loads_with_modules_kept_by_name(quench, tiny_model, tmp_path):
    model = tmp_path / "model"
    source = tiny_model("qwen3", tie_word_embeddings=True)
    peer.load(source, "bfloat16").model.save_pretrained(model)
    edit_config(model, architectures=["Qwen3ForCausalLM"])
    quench.convert(model, tmp_path / "out", "--recipe", "quick", "--ignore", "*.0.mlp.*")
    assert 0 < distance(tmp_path / "out", source) < 0.05
