"""What a recipe does to each module, seen through `quench plan`."""

import fnmatch
import re

import pytest

from support import plans, synthetic, tiny
from support.plans import notes, schemes

REGEXES = [
    r"",
    r"model.layers.1",
    r"model\.layers\.1\.",
    r"self_attn",
    r".*mlp.gate",
    r".*mlp\.gate$",
    r".*_proj\Z",
    r"lm_head|.*o_proj",
    r".*layers\.[0-9]\.mlp",
    r".*layers\.(?:1[01]|[2-4])\..*(up|down)",
    r".*experts\.\d{2}\.",
    r".*experts\.\d{,1}\.up",
    r".*experts\.[^1]+\.up",
    r".*layers\.(\d+)\.mlp\.experts\.\1\.",
    r".*layers\.(?P<n>\d+)\.mlp\.experts\.(?P=n)\.",
    r"(?!.*experts).*down",
    r".*(?<!shared_)experts\b",
    r"(?i).*Q_PROJ",
    r"(?x) .* k_proj  # keys",
    r".*\.\x31\.",
    r".*\.\u0032\.",
    r".*[]k]_proj",
    r".*[:q:]_proj",
    r".*q{_proj",
]
GLOBS = ["*", "*.q_proj", "model.layers.1.*", "model.layers.?.mlp.*", "*.1[!0].*", "*.[2-4].up_*"]


@pytest.fixture
def moe(tmp_path):
    return plans.config_only(tmp_path, "glm4_moe", num_hidden_layers=13, n_routed_experts=12)


@pytest.fixture
def llama(tmp_path):
    return plans.config_only(tmp_path, **plans.WIDE)


def test_patterns_match_as_in_python(quench, moe):
    expected = {f"re:{regex}": re.compile(regex) for regex in REGEXES}
    expected |= {glob: re.compile(fnmatch.translate(glob)) for glob in GLOBS}
    for pattern, regex in expected.items():
        plan = plans.make(quench, moe, "--optional-ignore", pattern, code=None)
        names = [module["name"] for module in plan["modules"]]
        matched = [module["name"] for module in plan["modules"] if module["rule"] == 0]
        assert matched == list(filter(regex.match, names)), pattern
        assert plan["rules"][0]["matches"] == len(matched)


@pytest.mark.parametrize("regex", ["(", "[a", "*.q_proj", r"\K", r"\p{L}", "(*ANY)", "a\\", "(?R)"])
def test_what_python_refuses_is_refused(quench, llama, regex):
    with pytest.raises(re.error):
        re.compile(regex)
    report = quench.json("plan", llama, "--ignore", f"re:{regex}", code=2)
    assert f"bad pattern 're:{regex}'" in report["error"]


def test_ignores_come_first_and_then_the_first_match_wins(quench, llama):
    plan = plans.make(
        quench,
        llama,
        *("--set", "model.layers.0.*=w8a16-g32-asym", "--set", "*.down_proj=W3A16"),
        *("--ignore", "*.o_proj", "--set", "model.layers.1.self_attn.o_proj=W2A16"),
    )
    chosen = schemes(plan)
    assert chosen["model.layers.0.mlp.down_proj"] == "W8A16-g32-asym"
    assert chosen["model.layers.1.mlp.down_proj"] == "W3A16-g128"
    assert chosen["model.layers.1.mlp.up_proj"] == "W4A16-g128"
    assert not [name for name in chosen if name.endswith("o_proj")]
    counts = [(rule["matches"], rule["wins"]) for rule in plan["rules"]]
    assert counts == [(2, 2), (7, 6), (2, 1), (1, 0)]
    [warning] = notes(plan, "warning")
    assert "'model.layers.1.self_attn.o_proj' has no effect" in warning
    assert "'*.o_proj'" in warning


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("model.layers.1.self_atn.q_proj", "did you mean 'model.layers.1.self_attn.q_proj'"),
        (".*self_attn.*", "'re:.*self_attn.*' matches 8"),
        ("re:self_attn", "'re:.*self_attn' matches 8"),
        ("q_proj", "'*.q_proj' matches 2"),
        ("lm_head.weight", "'lm_head' matches 1"),
        ("*.dwn_proj", "did you mean 'down_proj'"),
        ("model.layers.7.*", "2 layers"),
        ("model.norm", "norms are never quantized"),
    ],
)
def test_a_rule_that_matches_nothing_is_refused_with_a_hint(quench, llama, pattern, hint):
    error = quench.json("plan", llama, "--ignore", pattern, code=2)["error"]
    assert pattern in error
    assert hint in error
    assert not notes(quench.json("plan", llama, "--optional-ignore", pattern), "warning")


def test_routers_are_never_quantized_and_the_rest_only_by_a_rule(quench, tmp_path):
    model = plans.config_only(tmp_path, "glm4_moe", num_nextn_predict_layers=1)
    by_rule = {"lm_head", "model.layers.2.self_attn.q_proj"}
    router = "model.layers.1.mlp.gate"
    assert not {router, "model.embed_tokens", *by_rule} & set(schemes(plans.make(quench, model)))
    chosen = schemes(plans.make(quench, model, "--set", "re:(?!.*embed)=W8A16"))
    assert by_rule <= set(chosen)
    assert router not in chosen
    [warning] = notes(plans.make(quench, model, "--set", f"{router}=W8A16"), "warning")
    assert "routers are never quantized" in warning


def test_a_router_regex_that_takes_gate_proj_is_pointed_out(quench, moe):
    warnings = notes(plans.make(quench, moe, "--ignore", "re:.*mlp.gate"), "warning")
    assert "model.layers.0.mlp.gate_proj" in warnings[0]
    assert "'$'" in warnings[0]


@pytest.mark.parametrize("preset", [(), ("--recipe", "experts-only")])
def test_only_extras_can_be_dropped(quench, tmp_path, preset):
    model = plans.config_only(tmp_path, "glm4_moe", num_nextn_predict_layers=1)
    for module in plans.make(quench, model, *preset, "--set", "model.layers.2.*=drop")["modules"]:
        assert (module["action"] == "drop") == module["name"].startswith("model.layers.2.")
    report = quench.json("plan", model, *preset, "--set", "model.layers.1.*=drop", code=2)
    assert "cannot be dropped" in report["error"]


@pytest.mark.parametrize(
    ("width", "options", "scheme"),
    [
        (1024, (), "W4A16-g128"),
        (576, (), "W4A16-g64"),
        (96, (), "W4A16-g32"),
        (96, ("--ignore", "*.down_proj"), "W4A16-g128"),
        (100, ("--set", "*.down_proj=W4A16-channel"), "W4A16-g128"),
        (576, ("--bits", 3, "--asym"), "W3A16-g64-asym"),
        (576, ("--scheme", "W8A16-g64", "--group-size", 32), "W8A16-g32"),
        (100, ("--group-size", -1), "W4A16-channel"),
    ],
)
def test_the_base_scheme_and_its_group(quench, tmp_path, width, options, scheme):
    model = plans.config_only(tmp_path, intermediate_size=width)
    plan = plans.make(quench, model, *options)
    assert plan["scheme"] == schemes(plan)["model.layers.0.mlp.up_proj"] == scheme


def test_widths_that_do_not_divide_make_one_refusal(quench, tmp_path):
    model = plans.config_only(tmp_path, intermediate_size=576, num_hidden_layers=30)
    [refusal] = notes(plans.make(quench, model, "--group-size", 128, code=2), "refusal")
    for words in ("down_proj", "576", "g64", "ignore", "30 modules"):
        assert words in refusal


def test_calibration_needs_a_forward_pass(quench, tmp_path):
    model = plans.with_unknown_architecture(synthetic.write(tmp_path / "model"))
    error = quench.json("plan", model, "--method", "gptq", code=2)["error"]
    assert "novel" in error
    assert "--method rtn" in error
    plan = quench.json("plan", model)
    assert plan["method"] == "rtn"
    assert "using rtn" in notes(plan, "warning")[0]


def test_options_override_a_file(quench, llama, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "method: gptq\nscheme: W3A16-g64\nsamples: 4\nseq-len: 32\nignore: ['re:.*self_attn']\n"
        "rules:\n  - {match: 'model.layers.0.mlp.*', scheme: W8A16}\n"
    )
    plan = plans.make(quench, llama, "--recipe", recipe, "--samples", 6)
    assert plan["calibration_tokens"] == 6 * 32
    assert sorted(schemes(plan).values()) == ["W3A16-g64"] * 3 + ["W8A16-g128"] * 3
    recipe.write_text("method: gptq\nschem: W3A16\n")
    error = quench.json("plan", llama, "--recipe", recipe, code=2)["error"]
    assert f"{recipe}: line 2" in error


def assert_only_experts(plan, count):
    assert len(schemes(plan)) == count
    assert all(re.search(r"\.experts\.\d+\.", name) for name in schemes(plan))


@pytest.mark.parametrize("dense", [0, 1, 3, 12])
def test_experts_only_with_any_number_of_dense_layers(quench, tmp_path, dense):
    model = plans.config_only(
        tmp_path, "deepseek_v3", num_hidden_layers=14, first_k_dense_replace=dense
    )
    plan = plans.make(quench, model, "--recipe", "experts-only", "--scheme", "W8A16")
    assert_only_experts(plan, (14 - dense) * 8 * 3)
    assert set(schemes(plan).values()) == {"W8A16-g64"}
    assert not notes(plan, "warning")


@pytest.mark.parametrize("family", [*tiny.MOE, "qwen3_next", "gpt_oss", *tiny.DATA_FREE])
def test_experts_only_in_every_family(quench, tiny_model, family):
    refused = family == "gpt_oss"  # no server loads its quantized experts
    plan = plans.make(quench, tiny_model(family), "--recipe", "experts-only", code=2 * refused)
    # gpt_oss interleaves gate and up, which stay one module.
    counts = {"gpt_oss": 2 * 4 * 2}
    assert_only_experts(plan, counts.get(family, 24))


def test_experts_only_needs_experts(quench, llama):
    error = quench.json("plan", llama, "--recipe", "experts-only", code=2)["error"]
    assert "no experts" in error


@pytest.mark.parametrize(
    ("preset", "attention", "shared", "expert"),
    [("balanced", 8, 8, 4), ("compact", 4, 3, 3), ("quick", 8, 8, 8)],
)
def test_other_presets(quench, moe, preset, attention, shared, expert):
    plan = plans.make(quench, moe, "--recipe", preset)
    bits = {module["name"]: module["bits"] for module in plan["modules"]}
    assert bits["model.layers.12.self_attn.v_proj"] == attention
    assert bits["model.layers.12.mlp.shared_experts.up_proj"] == shared
    assert bits["model.layers.12.mlp.experts.3.up_proj"] == expert
    assert not notes(plan, "warning")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "deepseek_v4", "nemotron_h", "lfm2"])
@pytest.mark.parametrize(("preset", "widths"), [("balanced", {8, 4}), ("compact", {4, 3})])
def test_presets_find_attention_under_any_name(quench, tmp_path, family, preset, widths):
    model = plans.config_only(tmp_path, family)
    plan = plans.make(quench, model, "--recipe", preset, code=None)
    assert {each["bits"] for each in plan["modules"] if each["action"] == "quantize"} == widths
