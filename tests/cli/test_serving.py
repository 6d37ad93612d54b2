"""The serving check and the memory to serve, seen through `quench plan`."""

import re

import pytest

from support import faults, plans, published, synthetic, tiny
from support.checkpoint import Checkpoint
from support.plans import notes

UNFUSING = "--disable-shared-experts-fusion"


@pytest.fixture
def moe(tmp_path):
    sizes = {**plans.WIDE, "head_dim": 128, "moe_intermediate_size": 384}
    return plans.config_only(tmp_path, "glm4_moe", num_hidden_layers=3, **sizes)


def refusals(quench, model, *options):
    return " ".join(notes(quench.json("plan", model, *options, code=2), "refusal"))


def assert_served(quench, model, *options):
    assert not notes(quench.json("plan", model, *options), "warning")


def offered(refusal):
    return set(re.findall(r"--serve ([\w.]+)", refusal))


def loaders(output):
    """The card's table, as {loader: (verdict, remarks)}."""
    table = (output / "QUENCH.md").read_text().split("## What loads it")[1].split("\n\n")[1]
    rows = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    return {name.strip(): (verdict.strip(), remarks.strip()) for name, verdict, remarks in rows}


@pytest.mark.parametrize("family", [*tiny.DENSE, *tiny.MOE])
def test_every_family_has_been_tried(quench, tmp_path, family):
    """A new family needs a row in served_families.c, which interop/test_servers.py then judges."""
    assert_served(quench, plans.config_only(tmp_path, family), "--serve", "vllm")


@pytest.mark.parametrize("server", ["vllm", "transformers"])
@pytest.mark.parametrize("preset", ["experts-only", "balanced", "compact", "quick"])
def test_presets_suit_the_servers(quench, moe, server, preset):
    assert_served(quench, moe, "--serve", server, "--recipe", preset)


@pytest.mark.parametrize(
    ("rule", "odd_one", "silent"),
    [
        (("--set", "*.k_proj=W8A16"), "k_proj is W8A16", False),
        (("--ignore", "*.v_proj"), "v_proj is not quantized", False),
        (("--set", "*.0.mlp.up_proj=W4A16-g64"), "up_proj is W4A16-g64", False),
        (("--set", "*.q_proj=W4A16-asym"), "q_proj is W4A16-g128-asym", True),
        (("--set", "*.shared_experts.gate_proj=W8A16"), "shared_experts.gate_proj is W8A16", False),
        (("--ignore", "*.2.mlp.experts.5.*"), "experts.5.gate_proj is not quantized", True),
        (("--set", "*.experts.*.down_proj=W8A16"), "experts.0.down_proj is W8A16", True),
    ],
)
def test_fused_modules_need_one_scheme(quench, moe, rule, odd_one, silent):
    for server in ("vllm", "sglang"):
        refusal = refusals(quench, moe, *rule, "--serve", server)
        assert odd_one in refusal
        assert "one scheme" in refusal
    assert quench("plan", moe, *rule, code=None).code == 2 * silent
    assert_served(quench, moe, *rule, "--serve", "vllm", "--format", "dense")


def test_transformers_fuses_no_linears(quench, moe):
    assert_served(quench, moe, "--set", "*.k_proj=W8A16", "--serve", "transformers")


@pytest.mark.parametrize(
    ("scheme", "fix"),
    [("W3A16", "4 or 8 bits"), ("W8A16-asym", "symmetric"), ("W4A16-g16", "32, 64 or 128")],
)
def test_only_vllm_has_more_kernels_than_marlin(quench, tmp_path, scheme, fix):
    job = [plans.config_only(tmp_path, **plans.WIDE), "--scheme", scheme]
    refusal = refusals(quench, *job, "--serve", "sglang")
    assert fix in refusal
    assert offered(refusal) == {"vllm", "transformers"}
    assert "no kernel" in refusals(quench, *job, "--serve", "vllm", "--format", "gptq")
    assert_served(quench, *job)


def test_widths_without_a_kernel(quench, tmp_path):
    """512 by 576 fits Marlin's second tile, 576 by 576 neither, and vLLM pads."""
    second = plans.config_only(tmp_path, hidden_size=512, intermediate_size=576)
    neither = plans.config_only(tmp_path, hidden_size=576, intermediate_size=576)
    assert_served(quench, second, "--serve", "sglang")
    assert "576 columns" in refusals(quench, second, "--serve", "sglang", "--format", "gptq")
    assert "576 columns" in refusals(quench, neither, "--serve", "sglang")
    for server in ("vllm", "transformers"):
        assert_served(quench, neither, "--serve", server)


@pytest.mark.parametrize("name", ["GLM-4.5-Air", "SmolLM2-135M-Instruct"])
def test_vllm_takes_real_widths(quench, shared, name):
    assert not notes(quench.json("plan", shared / "configs" / name, "--serve", "vllm"), "refusal")


def test_groups_must_split_over_the_cards(quench, moe):
    options = ("--serve", "vllm", "--recipe", "experts-only", "--tensor-parallel", 2)
    refusal = refusals(quench, moe, *options)
    assert "384 columns, 192 on each of 2 cards" in refusal
    assert "--group-size 64" in refusal
    assert_served(quench, moe, *options, "--group-size", 64)


def test_heads_must_split_over_the_cards(quench, tmp_path):
    model = plans.config_only(tmp_path, **plans.WIDE)
    assert "4 attention heads" in refusals(quench, model, "--serve", "vllm", "--tensor-parallel", 3)
    assert_served(quench, model, "--serve", "vllm", "--tensor-parallel", 4)


def test_llama_cpp_needs_gguf(quench, moe):
    assert "gguf" in refusals(quench, moe, "--serve", "llama.cpp")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (("--set", "*.2.mlp.experts.*=W8A16"), "decodes every routed expert by one scheme"),
        (("--ignore", "*.2.mlp.experts.*"), "random numbers"),
    ],
)
def test_experts_that_transformers_misreads(quench, moe, rule, cause):
    assert cause in refusals(quench, moe, *rule, "--serve", "transformers")
    refusal = refusals(quench, moe, *rule)
    assert cause in refusal
    assert "vllm" in offered(refusal)
    assert_served(quench, moe, *rule, "--serve", "vllm")


def test_transformers_refuses_asymmetric_experts(quench, moe):
    assert "asymmetric experts" in refusals(quench, moe, "--asym", "--serve", "transformers")
    assert_served(quench, moe, "--asym")


def test_transformers_refuses_a_quantized_embedding(quench, moe):
    rule = ("--set", "model.embed_tokens=W8A16")
    assert "ignore model.embed_tokens" in refusals(quench, moe, *rule, "--serve", "transformers")


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_experts_that_transformers_loads_only_whole(quench, tiny_model, family):
    model = tiny_model(family)
    options = ("--serve", "transformers", "--method", "rtn")
    assert family in refusals(quench, model, *options)
    assert_served(quench, model, *options, "--ignore", "*.experts.*")
    assert_served(quench, model, *options, "--format", "dense")


@pytest.mark.parametrize(
    ("family", "options", "servers"),
    [
        ("granitemoe", [], "vllm sglang ktransformers"),
        ("qwen3_moe", ["--format", "gptq"], "vllm sglang gptqmodel ktransformers"),
        ("qwen3_moe", ["--scheme", "NVFP4A16"], "vllm sglang ktransformers"),
        ("glm4_moe", ["--ignore", "*.shared_experts.*"], "vllm transformers ktransformers"),
        ("qwen2", ["--set", "model.embed_tokens=W8A16"], "vllm"),
        ("llama", ["--format", "gptq", "--set", "lm_head=W4A16"], "vllm sglang gptqmodel"),
        ("phi3", ["--format", "awq"], "vllm sglang transformers"),
    ],
    ids=str,
)
def test_what_is_misloaded_needs_a_server(quench, tmp_path, family, options, servers):
    model = plans.config_only(tmp_path, family, **plans.WIDE)
    assert offered(refusals(quench, model, *options)) == set(servers.split())
    for server in servers.split():
        quench("plan", model, *options, "--serve", server)


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-27B", "Qwen3.5-35B-A3B", "Muse-Glimmer-30B", "gemma-4-26B-A4B", "GLM-5.2"),
        *("GLM-5.3-Flash", "DeepSeek-V4-Flash", "DeepSeek-V4.1-Flash", "Qwen3.8-Flash-Next"),
        "Nemotron-3-Nano-30B-A3B",
    ],
)
def test_published_configs_are_known_to_vllm(quench, shared, name):
    plan = plans.make(quench, shared / "configs" / name, "--serve", "vllm", "--method", "rtn")
    assert not [text for text in plans.notes(plan, "warning") if re.search("tried|known", text)]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("deepseek_v4", ["--serve", "sglang"], "wq_a is W4A16-g64, which SGLang misreads"),
        ("deepseek_v4", ["--serve", "vllm", "--set", "*.wo_a=W8A16"], "ignore '*.wo_a'"),
        ("deepseek_v4", ["--serve", "vllm", "--ignore", "*.attn.wkv"], "one fused module"),
        ("glm5_next", ["--serve", "vllm", "--set", "*.b_proj=W8A16"], "one fused module"),
        ("deepseek_v3", ["--serve", "sglang", "--scheme", "FP8"], "q_a_proj is FP8, which SGLang"),
        ("laguna", ["--serve", "vllm"], "the bias of Laguna's routers"),
        ("mimo_v2_flash", ["--serve", "sglang"], "ignore '*.o_proj'"),
    ],
)
def test_limits_of_one_family(quench, tmp_path, family, options, cause):
    assert cause in refusals(quench, plans.config_only(tmp_path, family), *options)


def test_a_gptq_head_cannot_be_padded(quench, tmp_path):
    options = ["--serve", "vllm", "--format", "gptq", "--set", "lm_head=W4A16"]
    assert "pads a head" in refusals(quench, plans.config_only(tmp_path, vocab_size=288), *options)
    assert_served(quench, plans.config_only(tmp_path, vocab_size=320), *options)


def test_what_is_joined_with_a_kept_module_is_kept(quench, tmp_path):
    plan = plans.make(quench, plans.config_only(tmp_path, "minimax_m3_vl"), "--serve", "vllm")
    queries = [name for name in plans.schemes(plan) if name.endswith(".q_proj")]
    assert len(queries) == 1 and ".layers.0." in queries[0]  # which has no indexer


def test_gemma_4s_experts_need_a_server(quench, tiny_model, tmp_path):
    model, output = tiny_model("gemma4_moe"), tmp_path / "out"
    assert "vllm" in offered(refusals(quench, model))
    quench.convert(model, output, "--method", "rtn", "--format", "gptq", "--serve", "vllm")
    listed = Checkpoint(output).config["quantization_config"]["modules_in_block_to_quantize"]
    assert "layers.1.self_attn.v_proj" in listed[0]  # which the layer lacks, and vLLM looks up


def test_a_format_that_only_the_servers_tried_names_them(quench, tiny_model, tmp_path):
    job = [tiny_model("gemma4"), "-o", tmp_path / "out", "--method", "rtn", "--format", "awq"]
    assert "only in vLLM and SGLang" in quench("run", *job, code=2).stderr
    quench("run", *job, "--serve", "vllm")


def test_unused_keys_are_neither_written_nor_listed(quench, tmp_path):
    """SGLang fuses them with the queries, and stops if the two are stored or listed apart."""
    model, output = published.build(tmp_path / "model", "gemma4"), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--set", "*language_model*.self_attn.*=W8A16")
    written, keys = Checkpoint(output), "model.language_model.layers.3.self_attn.k_proj"
    assert f"{keys}.weight" in Checkpoint(model)
    assert not any(name.startswith(keys) for name in written)
    assert quench.json("verify", output, "--reference", model)["ok"]
    ignore = written.config["quantization_config"]["ignore"]
    assert not any(re.match(each.removeprefix("re:"), keys) for each in ignore)


def test_a_kept_prediction_layer_is_not_taken_for_the_first(quench, tmp_path):
    """The servers look for each of AWQ's names anywhere in a module's own."""
    model, output = published.build(tmp_path / "model", "qwen3_5"), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--format", "awq", "--serve", "vllm")
    written = Checkpoint(output)
    kept = written.config["quantization_config"]["modules_to_not_convert"]
    assert "mtp.layers.0.mlp.up_proj" in kept
    assert not [name for name in written for each in kept if f"{each}.qweight" in name]


def test_a_refused_run_writes_nothing(quench, synthetic_model, tmp_path):
    options = ["--method", "rtn", "--ignore", "*.shared_experts.*", "-o", tmp_path / "out"]
    assert UNFUSING in quench("run", synthetic_model("glm4_moe"), *options, code=2).stderr
    assert not list(tmp_path.glob("out*"))


def test_ktransformers_is_implied_and_gives_its_flag(quench, synthetic_model, tmp_path):
    model, output = synthetic_model("glm4_moe"), tmp_path / "out"
    for job in (["--model_id", model], [model, "--recipe", "experts-only"]):
        assert UNFUSING in " ".join(notes(quench.json("plan", *job), "note"))
        assert "ktransformers" in offered(refusals(quench, *job, "--serve", "sglang"))
        quench("plan", *job, "--format", "gguf", "--scheme", "Q8_0")
    assert "--format" in refusals(quench, model, "--serve", "ktransformers", "--format", "gguf")

    quench("run", "--model_id", model, "--output_dir", output, "--quant_method", "rtn")
    assert loaders(output)["ktransformers"] == ("yes", f"start SGLang with {UNFUSING}")
    assert "wrong weights" in loaders(output)["SGLang"][0]


def test_ktransformers_own_limits_are_noted(quench, moe, tmp_path):
    assert "own SGLang" in quench("plan", moe, "--serve", "ktransformers").stdout
    assert "RAWINT4" not in quench("plan", moe, "--recipe", "experts-only").stdout
    mixtral = plans.config_only(tmp_path, "mixtral")
    assert "RAWINT4" in quench("plan", mixtral, "--recipe", "experts-only").stdout


@pytest.mark.parametrize(
    ("options", "verdicts"),
    [
        ([], {"vLLM": "yes", "SGLang": "yes", "transformers": "yes"}),
        (["--set", "*.k_proj=W8A16"], {"vLLM": "no", "SGLang": "no", "transformers": "yes"}),
        (["--format", "qqq"], {"GPTQModel": "yes", "transformers": "no: **wrong weights**"}),
        (["--format", "mlc"], {"MLC LLM": "yes"}),
    ],
    ids=str,
)
def test_the_card_says_what_loads_it(quench, synthetic_model, tmp_path, options, verdicts):
    quench.convert(synthetic_model(), tmp_path / "out", "--method", "rtn", *options)
    rows = loaders(tmp_path / "out")
    assert {name: verdict for name, (verdict, _) in rows.items()} == verdicts
    assert all(remarks for verdict, remarks in rows.values() if verdict != "yes")


def test_a_run_from_before_a_rule_completes(quench, unchecked, synthetic_model, tmp_path):
    options = ["--method", "rtn", "--ignore", "*.shared_experts.*", "-o", tmp_path / "out"]
    full = faults.full_disk_from(faults.WEIGHT_WRITES, 3)
    assert unchecked("run", synthetic_model("glm4_moe"), *options, env=full, code=None).code
    quench("resume", 1)
    assert "wrong weights" in loaders(tmp_path / "out")["SGLang"][0]


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", 2 * 200 * (2 * 2 * 32)),  # layers, tokens, keys and values of 2 heads
        ("mistral", 2 * 24 * (2 * 2 * 32)),
        ("gemma3", (24 + 200) * (2 * 2 * 64)),
        ("deepseek_v3", 2 * 200 * (64 + 16)),  # the latent and the rotated key
    ],
)
def test_the_cache_at_a_context(quench, tmp_path, family, values):
    plan = quench.json("plan", plans.config_only(tmp_path, family), "--context", 200)
    assert (plan["serve_context"], plan["serve_cache_bytes"]) == (200, 2 * values)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({}, 2 * 200 * 128),
        ({"layer_types": ["linear_attention", "full_attention"]}, 200 * 128),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}, 208 * 128),
        ({"sliding_window": 8, "use_sliding_window": False}, 2 * 200 * 128),
        ({"kv_lora_rank": 40, "qk_rope_head_dim": 8}, 2 * 200 * 48),
    ],
)
def test_the_cache_of_an_unknown_architecture(quench, tmp_path, changes, values):
    model = plans.with_unknown_architecture(synthetic.write(tmp_path / "model"), **changes)
    assert quench.json("plan", model, "--context", 200)["serve_cache_bytes"] == 2 * values


def test_the_default_context_stays_within_the_model(quench, tmp_path):
    assert quench.json("plan", plans.config_only(tmp_path))["serve_context"] == 256
