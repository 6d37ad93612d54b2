"""Recipes that llm-compressor writes must give each module the scheme that it would give."""

import pytest

from support import needs, peer

FIRST, SECOND = "model.layers.0.", "model.layers.1."
FEW = ["--samples", 2, "--seq-len", 16]


def weights(bits, size, **more):
    return {"num_bits": bits, "strategy": "group", "group_size": size, **more}


def cases():
    plain = needs.module("llmcompressor.modifiers.quantization").QuantizationModifier
    gptq = needs.module("llmcompressor.modifiers.gptq").GPTQModifier
    transforms = needs.module("llmcompressor.modifiers.transform")
    kept = ["lm_head", r"re:.*\.1\.mlp\.down"]
    tokens = {"num_bits": 8, "strategy": "token", "dynamic": True}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    groups = {
        "last": {"targets": ["re:.*_proj$", f"{FIRST}mlp.up_proj"], "weights": weights(8, 32)},
        "first": {"targets": ["re:.*(q|k|up)_proj$"], "weights": weights(3, 64, symmetric=False)},
        "inputs": {
            "targets": [f"{SECOND}self_attn.{part}_proj" for part in "qkvo"],
            "weights": {"num_bits": 8, "strategy": "channel"},
            "input_activations": tokens,
        },
        "classes": {"targets": ["Embedding"], "weights": weights(8, 128, observer="mse")},
    }
    return {
        "preset": ([gptq(scheme="W4A16", ignore=kept, dampening_frac=0.05)], "gptq", None),
        "the head is a Linear": ([plain(scheme="W8A16")], "rtn", None),
        "presets": (
            [plain(scheme={"W4A16_ASYM": ["re:.*mlp"], "W4A8": ["re:.*o_proj"]})],
            "rtn",
            None,
        ),
        "floats": ([plain(scheme={"FP8_BLOCK": ["Linear"], "NVFP4A16": ["re:.*up"]})], "rtn", None),
        "static": (
            [plain(scheme={"FP8": ["re:.*attn"], "NVFP4": ["re:.*mlp"]}, kv_cache_scheme=cache)],
            "rtn",
            None,
        ),
        "mx": (
            [
                gptq(
                    scheme={"MXFP8": ["re:.*attn"], "MXFP4": ["re:.*down"], "MXFP4A16": ["re:.*up"]}
                )
            ],
            "gptq",
            None,
        ),
        "groups": ([gptq(config_groups=groups, ignore=kept[1:])], "gptq", "observer mse"),
        "smoothed": (
            [transforms.SmoothQuantModifier(), gptq(scheme="W8A8", ignore=kept)],
            "gptq",
            "SmoothQuantModifier",
        ),
        "awq": ([transforms.AWQModifier(), plain(scheme="W4A16_ASYM", ignore=kept)], "best", "AWQ"),
        "two modifiers": (
            [
                plain(scheme="FP8_DYNAMIC", ignore=["lm_head", "re:.*mlp"]),
                gptq(scheme="W4A16", ignore=[*kept, "re:.*[qkv]_proj"]),
            ],
            "gptq",
            "a method for each modifier",
        ),
    }


def name_of(scheme):
    grid, inputs = scheme.weights, scheme.input_activations
    if grid.type == "float":
        names = {"block": "FP8_BLOCK", "channel": "FP8_DYNAMIC", "tensor": "FP8"}
        names |= {"group": f"MXFP{grid.num_bits}", "tensor_group": "NVFP4"}
        return names[grid.strategy] + ("" if inputs else "A16")
    grouping = f"g{grid.group_size}" if grid.strategy == "group" else "channel"
    return f"W{grid.num_bits}A{8 if inputs else 16}-{grouping}{'' if grid.symmetric else '-asym'}"


def peer_schemes(folder, modifiers):
    apply = needs.module("compressed_tensors.quantization").apply_quantization_config
    model = peer.load(folder)
    for modifier in modifiers:
        if hasattr(modifier, "resolved_config"):
            apply(model, modifier.resolved_config)
    found = {
        name: getattr(part, "quantization_scheme", None) for name, part in model.named_modules()
    }
    leaves = {name for name, part in model.named_modules() if hasattr(part, "weight")}
    return {name: name_of(found[name]) for name in leaves if found[name]}


@pytest.mark.parametrize(
    "case",
    [
        "preset",
        "the head is a Linear",
        "presets",
        "floats",
        "static",
        "mx",
        "groups",
        "smoothed",
        "awq",
        "two modifiers",
    ],
)
def test_modules_get_the_same_schemes(quench, synthetic_model, tmp_path, case):
    modifiers, method, lost = cases()[case]
    recipes = needs.module("llmcompressor.recipe").Recipe
    model, path = synthetic_model(), tmp_path / "recipe.yaml"
    if case == "two modifiers":  # as two stages, which a second oneshot leaves
        recipes.create_instance(modifiers[0]).yaml(str(tmp_path / "first.yaml"))
        recipes.create_instance(modifiers[1]).yaml(str(path), str(tmp_path / "first.yaml"))
    else:
        recipes.create_instance(modifiers).yaml(str(path))
    report = quench.convert(model, tmp_path / "out", "--recipe", path, "--method", "rtn", *FEW)
    schemes = {module["name"]: module["scheme"] for module in report["modules"]}
    assert schemes == peer_schemes(model, modifiers)
    yaml = quench("recipe", "--recipe", path).stdout
    assert quench.json("plan", model, "--recipe", path)["method"] == method
    assert ("damp: 0.05" in yaml) == (case == "preset")
    assert ("kv-cache: fp8" in yaml) == (case == "static")
    losses = [line for line in yaml.splitlines() if "Not carried over" in line]
    assert [lost in line for line in losses] == ([True] if lost else [])
