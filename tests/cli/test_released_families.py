"""What is particular to DeepSeek V4.1 and Kimi K3, and what quench refuses in them."""

import json

import pytest

from support import plans, released, tokens
from support.checkpoint import Checkpoint

GGUF = ["--format", "gguf", "--method", "rtn"]


def edited(tmp_path, family, **changes):
    """The usual weights, under a config with these changes."""
    model = released.write(tmp_path / "model", family)
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= changes
    (model / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v41", {"kv_source_layer_ids": [4]}, "layer 1 does not fit compress_ratios"),
        ("deepseek_v41", {"index_source_layer_ids": [1, 3]}, "layer 4 does not fit"),
        ("deepseek_v41", {"candidate_source_layer_id": 5}, "has no indexer"),
        ("deepseek_v41", {"candidate_source_layer_id": 3}, "need that layer's compress ratio"),
        ("deepseek_v41", {"engram_layer_ids": [3, 1]}, "engram_layer_ids must ascend"),
        ("deepseek_v41", {"engram_vocab_size": 102}, "not the sum of the heads' primes"),
        ("deepseek_v41", {"engram_pad_token_id": 288}, "engram_pad_token_id is no token"),
        ("deepseek_v41", {"engram_compressed_vocab_size": 244}, "243 tokens that read differently"),
        ("kimi_k3", {"attn_res_block_size": None}, "attn_res_block_size is missing"),
        ("kimi_k3", {"linear_attn_config": {}}, "must list full_attn_layers"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(quench, tmp_path, family, changes, reason):
    assert reason in quench.json("inspect", edited(tmp_path, family, **changes), code=2)["error"]


@pytest.mark.parametrize(
    "changes", [{"activation_situ_beta": 3}, {"dsa_config": {"index_topk": 8}}]
)
def test_other_kinds_of_kimi_have_no_forward_pass(quench, tmp_path, changes):
    report = quench.json("inspect", edited(tmp_path, "kimi_k3", **changes))
    assert next(iter(changes)) in report["no_forward"]


def test_the_hash_needs_the_tokenizer(quench, tmp_path):
    model = edited(tmp_path, "deepseek_v41")
    (model / "tokenizer.json").unlink()
    assert "hashes tokens by their text" in quench.json("inspect", model, code=2)["error"]


def test_too_few_candidates_have_no_forward_pass(quench, tmp_path):
    model = edited(tmp_path, "deepseek_v41", candidate_topk_blocks=2)
    assert "fewer entries than index_topk" in quench.json("inspect", model)["no_forward"]


def test_both_tables_need_one_type_in_gguf(quench, any_model):
    rule = ["--set", "layers.3.engram.embed=Q8_0"]
    plan = plans.make(quench, any_model("deepseek_v41"), *GGUF, *rule, code=2)
    assert "per_layer_token_embd" in plans.notes(plan, "refusal")[0]


@pytest.mark.parametrize("family", released.FAMILIES)
def test_transformers_is_refused_by_name(quench, any_model, family):
    plan = plans.make(quench, any_model(family), "--serve", "transformers", code=2)
    assert "transformers has no class" in plans.notes(plan, "refusal")[0]


@pytest.mark.parametrize(
    "format_name",
    [
        "compressed-tensors",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("gptq", "dense")),
    ],
)
def test_the_tables_stay_as_released(quench, any_model, tmp_path, format_name):
    model, output = any_model("deepseek_v41"), tmp_path / "out"
    options = ["--method", "rtn", "--format", format_name, "--bits", 8, "--serve", "vllm"]
    quench.convert(model, output, *options)
    source, written = Checkpoint(model), Checkpoint(output)
    names = [name for name in source.entries if ".engram.embed." in name]
    assert len(names) == 4
    assert all(written.stored(name).tobytes() == source.stored(name).tobytes() for name in names)
    quench("verify", output)
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(2, 32), "--text")
    assert quench.json("eval", output, "--reference", model, *text)["kl_mean"] < 0.05
