"""Every real config.json of the reference data gives its parameter count, and a plan in 8 GiB."""

import json
import math

import pytest

from support import MIB, released

# As transformers counts the text decoder, plus the routers' biases and other buffers of floats.
PARAMETERS = {
    "DeepSeek-V3": 671_026_419_200,
    "DeepSeek-V4-Flash": 284_332_230_231 + 10_240,
    "DeepSeek-V4.1-Flash": 748_494_669_424,  # transformers lacks it: see below
    "GLM-4.5-Air": 106_852_251_264,
    "GLM-4.6": 352_797_829_024,
    "GLM-5.2": 743_377_000_704 + 19_200,
    "GLM-5.3-Flash": 313_326_799_870 + 12_096,
    "GLM-Z1-Rumination-32B-0414": 33_141_749_760,
    "Kimi-K2.5": 1_026_408_209_408 + 23_040,
    "Llama-2-7b-hf": 6_738_415_616,
    "Llama-3.1-8B": 8_030_261_248,
    "Mixtral-8x7B-Instruct-v0.1": 46_702_792_704,
    "Muse-Glimmer-30B": 27_854_780_928,
    "Nemotron-3-Nano-30B-A3B": 31_577_937_344 + 2_944,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen3.8-Flash-Next": 176_943_899_520,
    "SmolLM2-135M-Instruct": 134_515_008,
    "gemma-4-26B-A4B": 25_233_141_760 + 30,
    "gpt-oss-20b": 20_914_757_184,
}
KIMI_K3 = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "num_hidden_layers": 93,
    "attn_res_block_size": 12,
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "linear_attn_config": released.K3["linear_attn_config"]
    | {"full_attn_layers": [*range(4, 93, 4), 93], "num_heads": 96, "head_dim": 128},
}


def assert_best_fits(quench, model):
    budget = 8 * 1024 * MIB
    # No server loads gpt-oss's experts from compressed-tensors.
    other = ["--format", "dense"] if "gpt-oss" in model.name else ["--serve", "vllm"]
    for options in (["--format", "gguf"], other):
        plan = quench.json("plan", model, "--method", "best", "--max-ram", budget, *options)
        assert plan["method"] == "best" and plan["fits"] and plan["ram_peak_bytes"] <= budget


def test_parameter_counts(quench, shared):
    folders = [path.parent for path in (shared / "configs").glob("*/config.json")]
    found = {path.name: quench.json("inspect", path)["parameters"] for path in folders}
    assert found == PARAMETERS


def test_deepseek_v41_counts_the_tensors_that_the_converter_takes(shared):
    config = json.loads((shared / "configs" / "DeepSeek-V4.1-Flash" / "config.json").read_text())
    tensors = released.Tensors()
    released.add_deepseek(tensors, config["text_config"], (32, 32))
    count = sum(
        math.prod(shape) * (2 if dtype == "I8" else 1)
        for name, (dtype, shape) in tensors.entries.items()
        if not name.endswith((".scale", ".bias_vl"))
    )
    assert count == PARAMETERS["DeepSeek-V4.1-Flash"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.long if count > 1e11 else ())
        for name, count in PARAMETERS.items()
    ],
)
def test_best_fits_in_8_gib(quench, shared, name):
    assert_best_fits(quench, shared / "configs" / name)


@pytest.mark.long
def test_kimi_k3(quench, tmp_path):
    config = {"model_type": "kimi_k3", "dtype": "bfloat16", "text_config": released.K3 | KIMI_K3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = quench.json("inspect", tmp_path)
    assert report["type"] == "MXFP4" and report["parameters"] == pytest.approx(2.78e12, rel=0.002)
    assert_best_fits(quench, tmp_path)  # its one dense MLP has a Hessian of 4.3 GiB
