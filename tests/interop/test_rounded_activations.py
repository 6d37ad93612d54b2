"""Calibrated scales against the activations that transformers meets, and `eval` against its KL."""

import numpy as np
import pytest

from support import needs, peer, tokens
from support.checkpoint import Checkpoint

ROWS, HELD_OUT = tokens.random_rows(4, 48), tokens.random_rows(16, 48, seed=1)
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1}
CACHE = ["--kv-cache", "fp8", "--serve", "vllm"]
long = pytest.mark.long


def peaks_in_transformers(model):
    """{module: its largest input}, with "ATTENTION.k" and ".v" for what enters the cache."""
    torch, peaks = needs.module("torch"), {}
    for name, part in model.named_modules():
        if isinstance(part, torch.nn.Linear):
            part.register_forward_pre_hook(
                lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max().item()})
            )
    with torch.no_grad():
        cache = model(torch.tensor(ROWS), use_cache=True).past_key_values
    for i, layer in enumerate(cache.layers):
        for side, cached in (("k", layer.keys), ("v", layer.values)):
            peaks[f"model.layers.{i}.self_attn.{side}"] = cached.abs().max().item()
    return peaks


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3", "NVFP4"), *(pytest.param(f, "FP8", marks=long) for f in ("phi3", "qwen2"))],
)
def test_scales_are_those_of_the_largest_activations(quench, tiny_model, tmp_path, family, scheme):
    """`imatrix` runs the original model. Qwen3 has a norm between k_proj and the cache."""
    model, output = tiny_model(family), tmp_path / "out"
    options = [*tokens.options(tmp_path / "rows.jsonl", ROWS), "--method", "imatrix", *CACHE]
    report = quench.convert(model, output, *options, "--scheme", scheme)
    written, peaks = Checkpoint(output), peaks_in_transformers(peer.load(model))
    found = {name: 448 * written[f"{name}_scale"][0] for name in peaks if name[-2] == "."}
    for name in (module["name"] for module in report["modules"]):
        if scheme == "NVFP4":
            found[name] = 448 * 6 / written[f"{name}.input_global_scale"][0]
        else:
            found[name] = 448 * written[f"{name}.input_scale"][0]
    del peaks["lm_head"]
    assert found == pytest.approx(peaks, rel=0.02)


@long
def test_experts_take_the_largest_inputs_of_them_all(unchecked, tiny_model, tmp_path):
    """Without the gates, by which calibration multiplies an expert's inputs."""
    torch = needs.module("torch")
    model, output = tiny_model("qwen3_moe"), tmp_path / "out"
    options = [*tokens.options(tmp_path / "rows.jsonl", ROWS), "--method", "imatrix"]
    unchecked.convert(model, output, *options, "--scheme", "FP8")
    loaded, seen = peer.load(model), []
    experts = loaded.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with torch.no_grad():
        loaded(torch.tensor(ROWS))
        gate, up = torch.einsum("th,tenh->ten", seen[0], experts.gate_up_proj[seen[1]]).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
    for role, inputs in (("up", seen[0]), ("down", inner)):
        scale = Checkpoint(output)[f"model.layers.1.mlp.experts.0.{role}_proj.input_scale"][0]
        assert 448 * scale == pytest.approx(inputs.abs().max().item(), rel=0.02)


@pytest.mark.parametrize(
    "recipe",
    [
        "--scheme W8A16 --kv-cache fp8",
        *(pytest.param(f"--scheme {s}", marks=long) for s in ("NVFP4", "MXFP4", "MXFP8", "FP8")),
    ],
)
def test_eval_simulates_what_the_server_rounds(quench, tiny_model, tmp_path, recipe):
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    quench.convert(model, output, *tokens.options(tmp_path / "rows.jsonl", ROWS), *recipe.split())
    text = tokens.options(tmp_path / "held-out.jsonl", HELD_OUT, "--text")
    whole, weights_alone = (
        quench.json("eval", each, "--reference", model, *text)
        for each in (output, peer.write_unpacked(output, tmp_path / "unpacked"))
    )
    theirs = peer.score(peer.load_rounding(output), peer.load(model), HELD_OUT)
    assert whole["kl_mean"] == pytest.approx(theirs["kl_mean"], rel=0.1)
    assert whole["kl_mean"] > 1.3 * weights_alone["kl_mean"]
    # Inputs near a tie round either way, which moves a token's loss by about sqrt(KL).
    noise = 3 * np.sqrt(theirs["kl_mean"] / theirs["tokens"])
    assert whole["perplexity"] == pytest.approx(theirs["perplexity"], rel=noise)


@long
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4", "MXFP4A16", "MXFP8", "FP8"])
def test_the_library_decodes_our_values(unchecked, tiny_model, tmp_path, family, scheme):
    """It rounds NVFP4's to bf16; the others' are exact."""
    model, output = tiny_model(family), tmp_path / "out"
    options = tokens.options(tmp_path / "rows.jsonl", ROWS)
    modules = unchecked.convert(model, output, *options, "--scheme", scheme)["modules"]
    unpacked = peer.write_unpacked(output, tmp_path / "unpacked")
    report = unchecked.json("diff", output, unpacked, "--reference", model, "--all", code=None)
    errors = {each["name"]: each["error"] for each in report["tensors"]}
    worst = max(errors[f"{module['name']}.weight"] for module in modules)
    assert worst <= (2**-16 if scheme == "NVFP4" else 0)
