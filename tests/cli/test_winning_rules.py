"""A rule that a plan shows as winning a module is obeyed there, or the plan is refused."""

import itertools

import pytest

from support import plans

SCHEMES = {
    "compressed-tensors": "W8A16-g32",
    "gptq": "W8A16-g32",
    "dense": "W8A16-g32",
    "gguf": "Q6_K",
    "mlc": "q4f16_1",
    "mlx": "W6A16-g32",
}
PATTERNS = ["*", "lm_head", "*.layers.1.*", "*.layers.2.*", "*.mlp.gate", "*.down_proj"]
MODELS = {
    "tied": {"tie_word_embeddings": True, "hidden_size": 128},
    "experts and MTP": {"family": "glm4_moe", "num_nextn_predict_layers": 1, "hidden_size": 256},
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("format", SCHEMES)
def test_every_win_is_obeyed(quench, synthetic_model, format, kind):
    model, wins = synthetic_model(**MODELS[kind]), 0
    others = [[], ["--token-embedding-type", "q8_0"]] if format == "gguf" else [[]]
    others += [["--serve", "vllm"]] * (format == "gptq")  # transformers misloads its experts
    for pattern, asked, other in itertools.product(
        PATTERNS, (SCHEMES[format], "keep", "drop"), others
    ):
        rule = ["--ignore", pattern] if asked == "keep" else ["--set", f"{pattern}={asked}"]
        options = ["--method", "rtn", "--format", format, *rule, *other]
        plan = plans.make(quench, model, *options, code=None)
        if plans.notes(plan, "refusal"):
            continue
        stored = {m["name"]: m["scheme"] or m["action"] for m in plan["modules"]}
        if kind == "tied" and format in ("gguf", "mlc", "mlx"):
            stored["lm_head"] = stored["model.embed_tokens"]
        won = [module["name"] for module in plan["modules"] if module["rule"] == 0]
        assert {stored[name] for name in won} <= {asked}, options
        assert plan["rules"][0]["wins"] == len(won)
        assert won or plans.notes(plan, "warning"), options
        wins += len(won)
    assert wins or (format, kind) == ("mlc", "experts and MTP")


def test_a_rule_that_gguf_cannot_obey_is_refused(quench, synthetic_model):
    rules = ["--set", "lm_head=Q8_0", "--set", "model.embed_tokens=Q4_0"]
    plan = plans.make(quench, synthetic_model(**MODELS["tied"]), "--format", "gguf", *rules, code=2)
    assert "tied" in plans.notes(plan, "refusal")[0]
