"""PEFT as the judge of adapters that quench merges and of those that it writes."""

import numpy as np
import pytest

from support import adapters, needs, peer, tokens
from support.checkpoint import Checkpoint

KEEP_ALL = ["--format", "dense", "--method", "rtn", "--ignore", "*"]
ROWS = tokens.random_rows(8, 48, seed=3)
KINDS = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {r"layers\.1\..*q_proj": 2, "q_proj": 9, "proj": 1},
        "alpha_pattern": {"mlp.down_proj": 40},
    },
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head", "input_layernorm"], "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    "lora-bias": {"target_modules": ["q_proj", "k_proj"], "lora_bias": True},
}


def merged_by_both(quench, model, folder, dtype, config):
    wrapped = adapters.trained(model, folder / "adapter", dtype, **config)
    quench.convert(model, folder / "out", *KEEP_ALL, "--adapter", folder / "adapter")
    theirs, ours = wrapped.merge_and_unload().state_dict(), Checkpoint(folder / "out")
    assert set(theirs) == set(ours)
    return [(name, ours[name], theirs[name].float().numpy()) for name in ours]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern")
@pytest.mark.parametrize("kind", KINDS)
def test_merge_matches_peft(quench, tiny_model, tmp_path, kind):
    model = tiny_model("qwen2", dtype="float32")
    tensors = merged_by_both(quench, model, tmp_path, "float32", KINDS[kind])
    for name, ours, theirs in tensors:
        np.testing.assert_allclose(ours, theirs, atol=2e-6, err_msg=name)
    original = Checkpoint(model)
    assert sum(not np.array_equal(ours, original[name]) for name, ours, _ in tensors) >= 4


TABLES = ["embed_tokens", "lm_head"]
Q_ONLY = {"target_modules": ["q_proj"]}
STACKS = {**Q_ONLY, "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
TIED = {"tie_word_embeddings": True}
# family, its changes, the adapter's settings, and whether the output is tied
TRAININGS = {
    "experts": ("qwen3_moe", {}, {}, False),
    "renamed experts": ("mixtral", {}, {"use_rslora": True}, False),
    "stacked experts": ("qwen3_moe", {"fused": True}, {}, False),
    "interleaved experts": ("gpt_oss", {}, STACKS, False),
    "experts' down": (
        "glm4_moe",
        {},
        {**Q_ONLY, "target_parameters": ["experts.down_proj"]},
        False,
    ),
    "grown": ("llama", {}, {"vocabulary": 300, "modules_to_save": TABLES}, False),
    "grown, tied": ("llama", TIED, {"vocabulary": 300}, True),
    "grown, untied": ("llama", TIED, {"vocabulary": 300, "modules_to_save": TABLES}, False),
    "shrunk": ("llama", {}, {"vocabulary": 250, "target_modules": TABLES}, False),
    "tied embedding": ("llama", TIED, {"target_modules": TABLES[:1]}, False),
    "tied head": ("llama", TIED, {"vocabulary": 300, "target_modules": TABLES[1:]}, False),
    "saved embedding": ("llama", TIED, {"modules_to_save": TABLES[:1]}, False),
    "kept tied": ("llama", TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}, True),
    "tokens": ("llama", TIED, {"vocabulary": 300, "trainable_token_indices": [290, 3]}, True),
    "tokens by table": (
        "llama",
        {},
        {**Q_ONLY, "trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [7]}},
        False,
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", TRAININGS)
def test_the_output_is_the_trained_model(quench, tiny_model, tmp_path, kind):
    family, changes, settings, tied = TRAININGS[kind]
    model = tiny_model(family, dtype="float32", **{"tie_word_embeddings": False, **changes})
    wrapped = adapters.trained(model, tmp_path / "adapter", **settings)
    quench.convert(model, tmp_path / "out", *KEEP_ALL, "--adapter", tmp_path / "adapter")
    merged, rows = peer.load(tmp_path / "out"), [[*range(1, 250, 2)]]
    assert peer.distance(peer.logits(merged, rows), peer.logits(wrapped, rows)) < 1e-4
    assert merged.config.tie_word_embeddings == tied


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["compressed-tensors", "gguf"])
def test_a_grown_model_with_experts_is_calibrated(quench, tiny_model, calibration, tmp_path, form):
    model = tiny_model("qwen3_moe", **TIED)
    adapters.trained(model, tmp_path / "adapter", vocabulary=300, modules_to_save=TABLES)
    adapter = ["--adapter", tmp_path / "adapter"]
    quench.convert(model, tmp_path / "merged", *KEEP_ALL, *adapter)
    job = [*calibration(), "--method", "gptq", "--format", form]
    run = quench.convert(model, tmp_path / "a", *job, *adapter)
    quench.convert(tmp_path / "merged", tmp_path / "b", *job)
    assert quench.json("diff", tmp_path / "a", tmp_path / "b")["identical"]
    text = tokens.options(tmp_path / "text.jsonl", ROWS, "--text")
    scores = quench.json("eval", tmp_path / "b", "--reference", tmp_path / "merged", *text)
    assert quench.json("eval", run["id"], *text)["kl_mean"] == scores["kl_mean"]


def test_merge_rounds_as_peft_does(quench, tiny_model, tmp_path):
    for name, ours, theirs in merged_by_both(quench, tiny_model("llama"), tmp_path, "bfloat16", {}):
        assert np.mean(ours != theirs) < 1e-3, name


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("dense", ["--dora"]),
        ("compressed-tensors", []),
    ],
)
def test_peft_loads_an_emitted_adapter(quench, tiny_model, tmp_path, form, kind):
    model, output = tiny_model("qwen2", dtype="float32"), tmp_path / "out"
    job = ["--method", "rtn", "--bits", "3" if form == "dense" else "4", "--format", form]
    quench.convert(model, output, *job, "--emit-adapter", 32, *kind)
    reference, base = peer.load(model), peer.load(output)
    without = peer.score(base, reference, ROWS)["kl_mean"]
    adapted = needs.module("peft").PeftModel.from_pretrained(base, output / "adapter").eval()
    theirs = peer.score(adapted, reference, ROWS)["kl_mean"]
    assert theirs < 0.7 * without

    text = tokens.options(tmp_path / "text.jsonl", ROWS, "--text")
    ours = quench.json("eval", output, "--reference", model, *text, "--adapter", output / "adapter")
    assert ours["kl_mean"] == pytest.approx(theirs, rel=0.05)
