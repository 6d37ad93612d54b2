"""The gptq, awq and qqq formats as GPTQModel's torch backends read and write them."""

import pytest

from support import gptq_peer, needs, peer, tokens
from support.checkpoint import Checkpoint

pytestmark = pytest.mark.long

HELD_OUT = tokens.random_rows(3, 48, seed=1)
WIDE = {"hidden_size": 256, "intermediate_size": 384}
IGNORES = ["--ignore", "model.layers.0.self_attn.*", "--ignore", "model.layers.1.mlp.down_proj"]
MIXED = [
    *("--set", "model.layers.0.mlp.*=W8A16-g32"),
    *("--set", "model.layers.1.self_attn.*=W3A16-channel"),
    *IGNORES,
]
RECIPES = {
    **{f"gptq-{bits}": ["gptq", "--bits", bits] for bits in (2, 3, 4, 8)},
    **{f"gptq-{bits}-asym": ["gptq", "--bits", bits, "--asym"] for bits in (2, 3, 4, 8)},
    "gptq-channel": ["gptq", "--scheme", "W4A16-channel"],
    "gptq-best": ["gptq", "--method", "best"],
    "gptq-mixed": ["gptq", *MIXED],
    "gptq-partly-asym": ["gptq", "--set", "*.1.mlp.*=W2A16-g16-asym"],
    "gptq-head": ["gptq", "--set", "lm_head=W8A16"],
    "gptq_v2": ["gptq_v2"],
    "awq": ["awq"],
    "awq-symmetric": ["awq", "--scheme", "W4A16-g32"],
    "awq-channel": ["awq", "--group-size", -1],
    "awq-ignores": ["awq", *IGNORES],
    "qqq": ["qqq", "--method", "qqq"],
    "qqq-channel": ["qqq", "--method", "qqq", "--scheme", "W4A8-channel"],
    "qqq-best": ["qqq", "--method", "best"],
    "qqq-ignores": ["qqq", "--method", "rtn", *IGNORES],
}
SERVE = ["--serve", "gptqmodel"]
FAMILIES = {
    "llama": {**WIDE, "tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": {"hidden_size": 256, "moe_intermediate_size": 128},
    "glm4_moe": {**WIDE, "moe_intermediate_size": 128},
}
# It writes qqq only on a GPU.
THEIR_RECIPES = {
    "gptq": {"bits": 4, "group_size": 128},
    "gptq-reordered": {"bits": 4, "group_size": 32, "desc_act": True, "act_group_aware": False},
    "gptq-2-asym": {"bits": 2, "group_size": 16, "sym": False},
    "gptq-3-asym": {"bits": 3, "group_size": 64, "sym": False},
    "gptq_v2": {"bits": 8, "group_size": 32, "sym": False, "format": "gptq_v2"},
    "awq": {"bits": 4, "group_size": 64, "sym": False, "method": "awq", "format": "gemm"},
}


@pytest.fixture(scope="module")
def gptqmodel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptqmodel")
    with gptq_peer.running(needs.python_for("gptqmodel"), folder) as running:
        yield running


def assert_reads_as_we_do(gptqmodel, model, output):
    theirs, quantized = gptqmodel.logits(output, HELD_OUT)
    assert quantized == sum(name.endswith((".qweight", ".B")) for name in Checkpoint(output))
    rounded_inputs = Checkpoint(output).config["quantization_config"]["quant_method"] == "qqq"
    peer.assert_same_logits(theirs, model, output, HELD_OUT, 0.05 if rounded_inputs else 0.02)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_loads(quench, tiny_model, calibration, gptqmodel, tmp_path, recipe):
    model, output = tiny_model("llama", **WIDE), tmp_path / "out"
    quench.convert(model, output, *calibration(), *SERVE, "--format", *RECIPES[recipe])
    assert_reads_as_we_do(gptqmodel, model, output)


@pytest.mark.parametrize("container", ["gptq", "awq", "qqq"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_loads(quench, tiny_model, calibration, gptqmodel, tmp_path, family, container):
    model, output = tiny_model(family, **FAMILIES[family]), tmp_path / "out"
    method = "qqq" if container == "qqq" else "gptq"
    quench.convert(model, output, *calibration(), *SERVE, "--format", container, "--method", method)
    assert_reads_as_we_do(gptqmodel, model, output)


@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_the_serving_check_knows_what_fails(quench, tiny_model, gptqmodel, tmp_path, family):
    model, output = tiny_model(family, **WIDE), tmp_path / "out"
    options = ["--method", "rtn", "--format", "gptq"]
    assert (
        family in quench("plan", model, *options, "--serve", "gptqmodel", "--json", code=2).stdout
    )
    quench.convert(model, output, *options, "--serve", "vllm")
    with pytest.raises(AssertionError, match="Missing required quantized weights"):
        gptqmodel.logits(output, HELD_OUT)


def test_experts_of_mixed_widths_load(quench, tiny_model, gptqmodel, tmp_path):
    model, output = tiny_model("qwen3_moe", **FAMILIES["qwen3_moe"]), tmp_path / "out"
    rules = ["--set", "*.1.mlp.experts.*=W8A16-g64", "--ignore", "*.self_attn.*"]
    quench.convert(model, output, "--method", "rtn", "--format", "gptq", *SERVE, *rules)
    assert_reads_as_we_do(gptqmodel, model, output)


@pytest.mark.parametrize("recipe", THEIR_RECIPES)
def test_we_read_what_it_writes(tiny_model, gptqmodel, tmp_path, recipe):
    model, rows = tiny_model("llama", **WIDE), tokens.random_rows(8, 64)
    output = gptqmodel.quantize(model, tmp_path / "out", rows, **THEIR_RECIPES[recipe])
    assert_reads_as_we_do(gptqmodel, model, output)
