"""The serving check, judged in both directions by the loaders of vLLM, SGLang and transformers."""

import contextlib
import fnmatch
import json
import os
import random
import re
import shutil

import pytest

from support import loaders, plans, tiny
from support.loaders import models

pytestmark = pytest.mark.long

SEED = os.environ.get("QUENCH_RULE_SEED", "0")
SAMPLED_RECIPES = int(os.environ.get("QUENCH_RULE_SAMPLES", "8"))

# Refusals of outputs that a loader may take, since the fault shows only when a kernel runs.
KERNEL_RULES = {
    "Marlin's groups: MARLIN_SUPPORTED_GROUP_SIZES": r"SGLang has no kernel.*use a group size",
    "Marlin's types: query_marlin_supported_quant_types": r"SGLang.*8 bits must be symmetric",
    "Marlin's tiles: _check_marlin_supports_padded_shape": r"SGLang.*where Marlin needs a multiple",
    "Humming's groups hold at least 256 bits of inputs": r"vLLM has no kernel.*use a group size",
    "SGLang's W4A8 experts round inputs to FP8": r"SGLang has no kernel for W4A8\S* in routed",
    "block scales: validate_fp8_block_shape": r"needs whole blocks of 128",
    "Marlin orders scales by the config's group": r"transformers builds every kernel.*channel",
    "wo_a is applied group by group: deep_gemm_fp8_o_proj": r"wo_a is \S+ which vLLM misreads",
    "one kernel call computes a fused module": r"loads them as one fused module",
}

FORMATS = ["compressed-tensors", "gptq", "gptq_v2", "awq", "dense"]
PRESETS = ["balanced", "compact", "experts-only", "quick"]
GROUPINGS = ["", "-asym", "-g64", "-g32-asym", "-g16", "-channel"]
INTEGERS = [f"W{bits}A16{grouping}" for bits in (2, 3, 4, 8) for grouping in GROUPINGS]
EIGHT_BIT_INPUTS = ["W4A8", "W4A8-packed", "W4A8-channel", "W8A8", "W8A8-g64", "W8A8-packed"]
FLOATS = ["FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4", "MXFP8", "FP8"]
FEW_TOKENS = ["--samples", "2", "--seq-len", "16"]  # for static scales
FLOATING = ["llama", "qwen3_moe", "glm4_moe", "deepseek_v3", "glm4_moe_lite", *models.LARGEST]
CACHING = [
    *("llama", "mistral", "qwen2", "qwen3", "granite", "glm4", "gemma3", "phi3", "ministral3"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "glm4_moe", "muse_glimmer"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "smollm3"),
    *("gemma4_moe", "gemma4_unified", "nemotron_h", "minimax_m2", "mimo_v2_flash", "laguna"),
    *("lfm2", "lfm2_moe"),
]
HEAD, EMBEDDING = r"re:(.*lm_)?head$", r"re:(.*embed_tokens|embed|backbone\.embeddings)$"
# Modules that are kept unless a rule names them, in the sets that servers join.
SENSITIVE = [
    *(r"indexer\.wq_b", r"indexer\.(wk|weights_proj)", r"compressor\.", "wo_a", "index_qk_proj"),
    *(r"1\.self_attn\.(index_)?[qkv]_proj", "hyper_connection", r"ple\.(key|value)_proj"),
    *(r"(ngram_embedding|engram\.embed)", r"engram\.wkv", "(latent_proj|routed_expert_(up|down))"),
    *(r"0\.self_attn\.([qkvbg]|[fg]_a)_proj", "[fg]_b_proj", "kv_b_proj", r"\.g_proj"),
]
SCHEMES = {
    "compressed-tensors": [*INTEGERS, *EIGHT_BIT_INPUTS, *FLOATS],
    "gptq": INTEGERS,
    "awq": [f"W4A16{grouping}" for grouping in GROUPINGS],
}
# Most samples take from these, or few would load anywhere.
USUAL = {
    "compressed-tensors": ["W4A16", "W8A16", "W4A16-g64", "W4A16-asym", "W8A8", *FLOATS[:2]],
    "gptq": ["W4A16", "W8A16", "W4A16-g64"],
    "awq": ["W4A16", "W4A16-asym"],
}
PATTERNS = [
    *("*layers.0.*", "*layers.1.*", "*.self_attn.*", "*.0.self_attn.*", "*.o_proj", "*.k_proj"),
    *("*.q_proj", "*.mlp.*", "*.mlp.down_proj", "*.mlp.gate_up_proj", "*.mlp.up_proj", "*lm_head"),
    *("*.experts.*", "*.1.*.experts.*", "*.experts.2.*", "*.shared_expert*.*", "*.kv_b_proj"),
    *("*.attn.*", "*.wq_a", "*.ffn.*", "*.mixer.*", "*.in_proj", "*.conv.*", "*.feed_forward.*"),
    *("*.q_a_proj", "*.linear_attn.*", "*vision_tower*", "*vision_tower*.k_proj"),
]


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(name, environment=None):
            scratch = tmp_path_factory.mktemp(name)
            return stack.enter_context(loaders.running(name, scratch, environment))

        started = {name: start(name) for name in loaders.ENVIRONMENTS}
        yield {**started, "newest transformers": start("transformers", "transformers")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folders[name] = models.build(tmp_path_factory.mktemp(name) / name, name)
        return folders[name]

    return get


def load_as_told(judges, server, output, plan):
    """On an A100, unless the plan asks for more, and with the flags that it gives."""
    if server == "transformers":
        config = json.loads((output / "config.json").read_text())
        if config["model_type"] not in tiny.NEWEST:
            return judges[server](output)
        if config.get("quantization_config", {}).get("quant_method") in ("gptq", "awq"):
            return loaders.Verdict("untried", "the newest transformers has no GPTQModel beside it")
        return judges["newest transformers"](output)
    told = " ".join(plans.notes(plan, "note"))
    asked = re.findall(r"needs compute capability (\d+)\.(\d)", told)
    options = {"capability": max([(8, 0), *((int(major), int(minor)) for major, minor in asked)])}
    if server == "vllm":
        return judges[server](output, **options)
    flags = re.findall(r"--[a-z-]+", told)
    return judges["sglang"](output, **options, flags=flags, fork="own SGLang" in told)


def rests_on_a_kernel(refusal):
    return any(re.search(rule, refusal) for rule in KERNEL_RULES.values())


def disagreements(quench, unchecked, judges, model, output, recipe):
    """None if the format cannot hold the recipe at all."""
    options = [*recipe, "--method", "rtn", *FEW_TOKENS]
    if "--unverified" in quench("plan", model, *options, code=None).stdout:
        options.append("--unverified")
    if unchecked("run", model, "-o", output, "--no-reuse", *options, code=None).code:
        return None
    card, found, accepted, misloaded = (output / "QUENCH.md").read_text(), [], [], []
    has_experts = quench.json("inspect", model)["expert_count"]
    for server in ["vllm", "sglang", "transformers", *["ktransformers"] * bool(has_experts)]:
        plan = plans.make(quench, model, *options, "--serve", server, code=None)
        refusals = plans.notes(plan, "refusal")
        verdict = load_as_told(judges, server, output, plan)
        vouched = not any("not known to load" in text for text in plans.notes(plan, "warning"))
        if vouched and not refusals and verdict.outcome not in ("whole", "untried"):
            found.append(f"--serve {server} accepts it, but: {verdict}")
        if verdict.outcome == "whole" and not all(map(rests_on_a_kernel, refusals)):
            found.append(f"{server} loads it whole, but: {refusals}")
        if bool(re.search(rf"(?i)^\| {server} \| yes", card, re.M)) == bool(refusals):
            found.append(f"the card and --serve {server} disagree")
        accepted += [server] * (not refusals)
        if verdict.outcome == "wrong" and not any(map(rests_on_a_kernel, refusals)):
            if (
                load_as_told(judges, server, model, plan).outcome == "wrong"
                and "nor its source" in card
            ):
                continue
            misloaded.append(f"{server}: {verdict}")
    if not {"experts-only", "--unverified"} & set(options):
        refusal = " ".join(plans.notes(plans.make(quench, model, *options, code=None), "refusal"))
        if misloaded and not refusal:
            found.append(f"it is written without --serve, but {misloaded}")
        if refusal and set(re.findall(r"--serve (\w+)", refusal)) - {"gptqmodel"} != set(accepted):
            found.append(f"{accepted} take it, but: {refusal}")
    shutil.rmtree(output)
    return found


@pytest.fixture
def sweep(quench, unchecked, judges, built, tmp_path):
    def run(name, recipes):
        outcomes = {
            " ".join(recipe): disagreements(
                quench, unchecked, judges, built(name), tmp_path / str(i), recipe
            )
            for i, recipe in enumerate(recipes)
        }
        written = {recipe: found for recipe, found in outcomes.items() if found is not None}
        assert len(written) > len(outcomes) / 4
        faults = [f"{name} {recipe}: {each}" for recipe in written for each in written[recipe]]
        assert not faults, "\n".join(faults)

    return run


@pytest.mark.parametrize("name", models.NAMES)
def test_formats_and_presets(sweep, name):
    recipes = [["--format", each] for each in FORMATS]
    recipes += [["--format", each, "--recipe", preset] for each in SCHEMES for preset in PRESETS]
    recipes += [["--format", each, "--set", f"{HEAD}=W4A16"] for each in FORMATS[:2]]
    recipes += [["--format", each, "--set", "*vision_tower*_proj=W4A16"] for each in SCHEMES]
    sweep(name, [*recipes, ["--set", f"{EMBEDDING}=W8A16"]])


@pytest.mark.parametrize(
    "name", [name for name in models.LARGEST if name not in models.NOT_IN_VLLM]
)
def test_the_default_output_loads_in_vllm(quench, judges, built, tmp_path, name):
    quench.convert(built(name), tmp_path / "out", "--method", "rtn", "--serve", "vllm")
    assert judges["vllm"](tmp_path / "out", capability=(8, 0)) == loaders.Verdict("whole", "")


@pytest.mark.parametrize("name", models.SENSITIVE)
def test_sensitive_modules(quench, built, sweep, name):
    """The rest is in FP8, which most loaders take."""
    plan = plans.make(quench, built(name), "--method", "rtn", code=None)
    kept = [module["name"] for module in plan["modules"] if module["action"] == "keep"]
    kept = [module for module in kept if not re.search("vision|visual", module)]
    patterns = [each for each in SENSITIVE if any(re.search(each, module) for module in kept)]
    recipes = [
        ["--scheme", "FP8_DYNAMIC", "--set", f"re:(?!vision).*{pattern}={scheme}"]
        for pattern in patterns
        for scheme in ("W8A16", "FP8_DYNAMIC")
    ]
    sweep(name, recipes)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("format_name", SCHEMES)
def test_schemes(sweep, name, format_name):
    schemes = [each for each in SCHEMES[format_name] if each not in FLOATS]
    sweep(name, [["--format", format_name, "--scheme", each] for each in schemes])


@pytest.mark.parametrize("name", FLOATING)
def test_floats(sweep, name):
    recipes = [["--scheme", each] for each in FLOATS]
    recipes.append(["--recipe", "experts-only", "--scheme", "MXFP4A16"])
    sweep(name, [*recipes, ["--scheme", "FP8", "--set", "*.mlp.*=NVFP4"]])


@pytest.mark.parametrize("name", CACHING)
def test_a_cache_in_fp8(sweep, name):
    sweep(name, [["--scheme", "FP8_DYNAMIC", "--kv-cache", "fp8"]])


def sample_recipe(chance, patterns):
    format_name = chance.choice(["compressed-tensors", *SCHEMES])

    def scheme():
        return chance.choice((USUAL if chance.random() < 0.8 else SCHEMES)[format_name])

    recipe = ["--format", format_name, "--scheme", scheme()]
    for pattern in chance.sample(patterns, chance.choice((1, 1, 2, 3))):
        recipe += chance.choice([["--ignore", pattern], ["--set", f"{pattern}={scheme()}"]])
    return recipe


@pytest.mark.parametrize("name", models.NAMES)
def test_sampled_rules(quench, built, sweep, name):
    plan = plans.make(quench, built(name), "--method", "rtn", code=None)
    names = [module["name"] for module in plan["modules"]]
    patterns = [pattern for pattern in PATTERNS if fnmatch.filter(names, pattern)]
    chance = random.Random(f"{SEED} {name}")
    sweep(name, [sample_recipe(chance, patterns) for _ in range(SAMPLED_RECIPES)])
