"""compressed-tensors' 8-bit and floating-point schemes, against transformers and llm-compressor."""

import numpy as np
import pytest

from support import needs, peer, program, tokens
from support.checkpoint import Checkpoint, edit_config

HELD_OUT = tokens.random_rows(3, 48, seed=1)
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1}
MOE = {"hidden_size": 256, "moe_intermediate_size": 128}
SCHEMES = ["W8A8", "W4A8-g64", "W4A8-packed", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"]
MIXED = [
    *("--scheme", "W8A8"),
    *("--set", "model.layers.0.mlp.*=FP8_BLOCK"),
    *("--set", "model.layers.1.mlp.*=W4A16-g32"),
    *("--set", "model.layers.1.self_attn.*=W4A8-g32-packed"),
]
RECIPES = {
    **{scheme: ["--scheme", scheme] for scheme in SCHEMES},
    "mixed": MIXED,
    "qqq": ["--method", "qqq"],
    "qqq-channel": ["--method", "qqq", "--scheme", "W4A8-channel"],
    **{f"{scheme}-best": ["--scheme", scheme, "--method", "best"] for scheme in SCHEMES[3:]},
}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
PER_TOKEN = {"strategy": "token", "dynamic": True}


def group(targets, weights, inputs=None):
    return {"targets": [targets], "weights": weights, "input_activations": inputs}


def groups(*entries):
    return {"config_groups": {f"group_{i}": entry for i, entry in enumerate(entries)}}


THEIR_RECIPES = {
    **{name: {"scheme": name} for name in ["W8A8", "W4A8", "FP8", "FP8_BLOCK", "NVFP4A16"]},
    **{name: {"scheme": name} for name in ["MXFP4A16", "MXFP4", "MXFP8", "NVFP4"]},
    "cache": {"scheme": "W8A16", "kv_cache_scheme": {**FP8, "strategy": "tensor"}},
    "static": groups(group("Linear", INT8, {**INT8, "strategy": "tensor", "symmetric": False})),
    "asymmetric": groups(group("Linear", INT8, {**INT8, **PER_TOKEN, "symmetric": False})),
    "alike": groups(group("Linear", FP8), group("re:.*mlp.*", FP8, {**FP8, **PER_TOKEN})),
}


def cases(names, quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.long) for n in names]


def assert_reads_as_we_do(loaded, model, output):
    """An input that is near a tie rounds either way, so the logits agree only roughly. But they
    must be nearer to ours than to the original's, and as far from the original's as ours are."""
    theirs = peer.logits(loaded, HELD_OUT)
    ours, original = program.logits(model, HELD_OUT, output), program.logits(model, HELD_OUT)
    moved = peer.typical_distance(theirs, original)
    assert peer.typical_distance(ours, original) == pytest.approx(moved, rel=0.12)
    assert peer.typical_distance(ours, theirs) < moved


def assert_weights_decode_as_ours(model, output, tmp_path):
    """With the inputs left alone, the logits agree closely."""
    unpacked = peer.write_unpacked(output, tmp_path / "unpacked")
    config = Checkpoint(output).config["quantization_config"]
    for entry in config["config_groups"].values():
        entry["input_activations"] = None
    edit_config(output, quantization_config=config)
    ours, theirs = (program.logits(model, HELD_OUT, each) for each in (output, unpacked))
    assert peer.typical_distance(ours, theirs) < (0.02 if "fp4" in config["format"] else 1e-6)


@pytest.mark.parametrize("recipe", cases(RECIPES, quick={"W8A8", "mixed", "NVFP4A16"}))
def test_recipe_loads(quench, tiny_model, calibration, tmp_path, recipe):
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    quench.convert(model, output, *calibration(), *RECIPES[recipe])
    assert_reads_as_we_do(peer.load_rounding(output), model, output)
    assert_weights_decode_as_ours(model, output, tmp_path)


@pytest.mark.parametrize("scheme", cases(SCHEMES, quick={"W4A8-g64"}))
def test_experts_unpack(unchecked, tiny_model, calibration, tmp_path, scheme):
    model, output = tiny_model("qwen3_moe", **MOE), tmp_path / "out"
    unchecked.convert(model, output, *calibration(), "--method", "qqq", "--scheme", scheme)
    assert_weights_decode_as_ours(model, output, tmp_path)


def test_eval_counts_the_rounding_of_inputs(quench, tiny_model, tmp_path):
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--scheme", "FP8_DYNAMIC")
    text = tokens.options(tmp_path / "held-out.jsonl", HELD_OUT, "--text")
    whole, weights_alone = (
        quench.json("eval", each, "--reference", model, *text)["kl_mean"]
        for each in (output, peer.write_unpacked(output, tmp_path / "unpacked"))
    )
    theirs = peer.score(peer.load(output), peer.load(model), HELD_OUT)["kl_mean"]
    assert whole == pytest.approx(theirs, rel=0.2)
    assert whole > 1.5 * weights_alone


def test_fused_modules_share_a_global_scale(quench, tiny_model, tmp_path):
    """vLLM keeps one of their global scales for them all."""
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--scheme", "NVFP4A16")
    source, written = Checkpoint(model), Checkpoint(output)
    for block, parts in (("self_attn", "q k v"), ("mlp", "gate up"), ("mlp", "down")):
        names = [f"model.layers.1.{block}.{part}_proj.weight" for part in parts.split()]
        largest = max(np.abs(source[name]).max() for name in names)
        for name in names:
            assert written[f"{name}_global_scale"][0] == pytest.approx(448 * 6 / largest, rel=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("recipe", THEIR_RECIPES)
def test_we_read_what_llm_compressor_writes(tiny_model, tmp_path, recipe):
    torch, modifiers = needs.module("torch"), needs.module("llmcompressor.modifiers.quantization")
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    settings = THEIR_RECIPES[recipe]
    targets = {"targets": "Linear"} if "scheme" in settings else {}
    samples = [{"input_ids": torch.tensor(row)} for row in tokens.random_rows(4, 48)]
    loaded = peer.load(model, "bfloat16")
    needs.module("llmcompressor").oneshot(
        model=loaded,
        recipe=modifiers.QuantizationModifier(ignore=["lm_head"], **targets, **settings),
        dataset=torch.utils.data.DataLoader(samples),
        pipeline="basic",
    )
    loaded.save_pretrained(output, save_compressed=True)
    assert_reads_as_we_do(peer.load_rounding(output), model, output)
