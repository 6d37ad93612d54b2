"""Held-out KL divergence: `best` beats `gptq`, and each of its steps does its part.

On real weights several steps are worth only a few percent, about what another CPU's rounding
changes. So each of those has a small model on which it decides the result. testing.md has the
measured ratios, with and without each step. test_sink_samples.py covers the sink samples.
"""

import itertools
import json
import shutil

import numpy as np
import pytest

from support import ROOT, checkpoint, tokens
from support.checkpoint import Checkpoint

MLPS_ONLY = "--ignore *.self_attn.*"
DENSE = "--format dense"  # no loader takes experts that are packed only in part
GATE_AND_UP_ONLY = f"{DENSE} {MLPS_ONLY} --ignore *.down_proj"


@pytest.fixture
def divergence(quench, tmp_path):
    """divergence(model, (calibration rows, held-out rows), options, method): the mean KL."""
    outputs = (tmp_path / f"out-{number}" for number in itertools.count())

    def measure(model, rows, options, method="best"):
        output = next(outputs)
        calibration = tokens.options(tmp_path / "calibration.jsonl", rows[0])
        held_out = tokens.options(tmp_path / "held-out.jsonl", rows[1], "--text")
        quench.convert(model, output, *calibration, *f"{options} --method {method}".split())
        return quench.json("eval", output, "--reference", model, *held_out)["kl_mean"]

    return measure


# ---- Real weights ----


def split_into_experts(weights, layer, experts, active):
    """Deals an MLP's neurons out to Mixtral experts. Each one's first neuron routes to it."""
    gate, up, down = (
        weights.pop(f"model.layers.{layer}.mlp.{name}_proj.weight")
        for name in ("gate", "up", "down")
    )
    block = f"model.layers.{layer}.block_sparse_moe"
    weights[f"{block}.gate.weight"] = gate[:experts]
    for expert in range(experts):
        weights[f"{block}.experts.{expert}.w1.weight"] = gate[expert::experts]
        weights[f"{block}.experts.{expert}.w3.weight"] = up[expert::experts]
        weights[f"{block}.experts.{expert}.w2.weight"] = down[:, expert::experts] * active


def cut_down(smollm, folder, samples, layers, experts=0, active=2):
    """SmolLM2's first layers with only the tokens of the bundled texts, and rows of those texts."""
    ids = []
    for name, count in (("calibration-prose", samples), ("evaluation-prose", 16)):
        ids += tokens.text_rows(smollm, (ROOT / f"share/text/{name}.txt").read_text(), count, 256)
    vocabulary, ids = np.unique(ids, return_inverse=True)
    rows = ids.reshape(-1, 256).tolist()

    source = Checkpoint(smollm)
    config = {**source.config, "num_hidden_layers": layers, "vocab_size": len(vocabulary)}
    kept = ("model.norm.", *(f"model.layers.{layer}." for layer in range(layers)))
    weights = {name: source[name] for name in source if name.startswith(kept)}
    weights["model.embed_tokens.weight"] = source["model.embed_tokens.weight"][vocabulary]
    if experts:
        config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        config |= {"num_local_experts": experts, "num_experts_per_tok": active}
        config["intermediate_size"] //= experts
        for layer in range(layers):
            split_into_experts(weights, layer, experts, active)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    entries = {name: ("BF16", values.shape) for name, values in weights.items()}
    checkpoint.write(folder, entries, lambda name: checkpoint.encode(weights[name], "BF16"))
    return folder, (rows[:samples], rows[samples:])


def test_best_beats_gptq_on_a_dense_model(divergence, smollm, tmp_path):
    job = *cut_down(smollm, tmp_path / "model", samples=17, layers=3), "--scheme W3A16-g64"
    best, gptq, rtn = (divergence(*job, method) for method in ("best", "gptq", "rtn"))
    assert best / gptq < 0.5
    assert best / rtn < 0.33  # steadier: gptq's own KL moves by a tenth between CPUs
    assert gptq / rtn < 1


def test_best_beats_gptq_on_a_mixture_of_experts(divergence, smollm, tmp_path):
    job = cut_down(smollm, tmp_path / "model", samples=8, layers=2, experts=8)
    options = f"--scheme W3A16-g64 {MLPS_ONLY}"
    best, gptq, rtn = (divergence(*job, options, method) for method in ("best", "gptq", "rtn"))
    assert best / gptq < 0.6
    assert best / rtn < 0.38


# ---- One step at a time ----


@pytest.fixture
def mlps(synthetic_model, tmp_path):
    """mlps(family, **config): the weights of a random model whose attention adds nothing."""

    def write(family, **config):
        weights = Checkpoint(shutil.copytree(synthetic_model(family, **config), tmp_path / "model"))
        scale(weights, "o_proj", 0)
        return weights

    return write


def scale(weights, module, factor):
    for name in weights:
        if name.endswith(f".{module}.weight"):
            weights[name] = weights[name] * factor


def correlated_embedding(rank):
    normal = np.random.default_rng(0).standard_normal
    return normal((tokens.VOCABULARY, rank)) @ normal((rank, 128)) / rank**0.5


def random_text(samples=31, vocabulary=tokens.VOCABULARY):
    """Under 4,096 tokens to calibrate on, so that `best` adds no sink samples."""
    return [tokens.random_rows(n, 128, seed, vocabulary) for seed, n in enumerate((samples, 32))]


def error_left(divergence, model, later):
    """Layer 0 gets 2 bits. The KL with layer 1's `later` at 8 bits, over that with them exact."""
    text = random_text(vocabulary=32)  # so few that one MLP can fit each token's error
    options = f"{DENSE} --scheme W8A16 {MLPS_ONLY} --set model.layers.0.mlp.*=W2A16 --ignore"
    cancelled = divergence(model, text, f"{options} re:model.layers.1.(?!.*({later})_proj).*")
    return cancelled / divergence(model, text, f"{options} model.layers.1.*")


def test_the_cross_term_cancels_the_error_in_a_modules_inputs(divergence, mlps):
    assert error_left(divergence, mlps("llama").folder, "gate|up") < 0.85


def test_an_output_projection_cancels_the_residual_streams_error(divergence, mlps):
    assert error_left(divergence, mlps("llama").folder, "down") < 0.2


def test_experts_share_the_residual_streams_error(divergence, mlps):
    weights = mlps("qwen3_moe", num_experts=4, num_experts_per_tok=4)
    assert error_left(divergence, weights.folder, "down") < 0.27


def test_a_shared_expert_takes_its_share_too(divergence, mlps):
    weights = mlps("glm4_moe", n_routed_experts=4, num_experts_per_tok=4)
    assert error_left(divergence, weights.folder, "down") < 0.3


def test_a_sinks_huge_error_is_not_cancelled_at_the_cost_of_other_tokens(divergence, mlps):
    """Only token 0 has channel 0, which layer 0 magnifies. The held-out text lacks that token."""
    weights, embedding = mlps("llama"), correlated_embedding(8)
    embedding[0], embedding[:, 0], embedding[0, 0] = 0, 0, 1
    weights["model.embed_tokens.weight"] = embedding
    for name in (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")):
        weights[name] = weights[name] * [100, *[1] * 127]
    calibration, held_out = random_text()
    text = calibration, np.maximum(held_out, 1).tolist()
    options = f"--scheme W8A16 {MLPS_ONLY} --set model.layers.0.mlp.down_proj=W2A16"
    options += " --ignore *.gate_proj --ignore *.up_proj"
    exact = divergence(weights.folder, text, f"{options} --ignore model.layers.1.*")
    assert divergence(weights.folder, text, options) / exact < 0.45


def test_the_search_and_the_polish_each_lower_the_error(divergence, mlps):
    """With inputs of ±1, H's diagonal is flat, so `best`'s relative damping is a plain 0.3."""
    weights = mlps("llama", num_hidden_layers=1)
    weights["model.embed_tokens.weight"] = np.sign(correlated_embedding(32))
    weights["model.layers.0.post_attention_layernorm.weight"] = 1

    def ratio(bits, method):
        job = weights.folder, random_text(), f"--scheme W{bits}A16 {GATE_AND_UP_ONLY}"
        return divergence(*job) / divergence(*job, f"{method} --damp 0.31")

    assert ratio(2, "gptq") < 0.55
    assert ratio(4, "qqq") < 0.94  # where no row gain comes between


def test_starved_experts_borrow_the_layers_hessian(divergence, mlps):
    weights = mlps("qwen3_moe", num_hidden_layers=1, num_experts=32)
    weights["model.embed_tokens.weight"] = correlated_embedding(32)
    job = weights.folder, random_text(samples=1), f"--scheme W3A16 {GATE_AND_UP_ONLY}"
    assert divergence(*job) / divergence(*job, "rtn") < 0.18


def test_an_experts_tokens_count_by_their_gates(divergence, mlps):
    """Every expert gets every token, and one gate of each token is nearly 1."""
    weights = mlps("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=8)
    scale(weights, "gate", 8)
    job = weights.folder, random_text(), f"--scheme W3A16 {MLPS_ONLY}"
    assert divergence(*job) / divergence(*job, "rtn") < 0.18
