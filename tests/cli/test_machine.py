"""The memory and the command to serve an output, fits to a machine, and ranges in patterns."""

import re
import shlex
import subprocess

import pytest
from test_fit import Probed

from support import MIB, llama_cpp, plans

GIB = 1024 * MIB
KINDS = ["linear_attention", "full_attention"]


@pytest.fixture(scope="module")
def moe(synthetic_model, tmp_path_factory):
    shape = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 3}
    return Probed(synthetic_model("glm4_moe", **shape), tmp_path_factory.mktemp("moe"))


def weights_of(plan, pattern):
    return sum(module["bytes"] for module in plan["modules"] if re.search(pattern, module["name"]))


def machine(plan, card_share, ram_share):
    """Options for a machine that holds those shares of each side of the plan."""
    serve = plan["serve"]
    card = (card_share * serve["card_weight_bytes"] + serve["card_cache_bytes"] + GIB) / 0.9
    return int(card), int(ram_share * serve["ram_bytes"] / 0.9)


@pytest.mark.parametrize(
    "options",
    [
        ("--format", "gguf"),
        pytest.param(("--serve", "vllm", "--tensor-parallel", 2), marks=pytest.mark.long),
    ],
)
def test_a_fit_meets_the_card_and_the_ram(moe, options):
    options = (*options, "--context", 256)
    base = moe.plan(*options, "--cpu-moe", *["--group-size", 64] * ("vllm" in options))
    sides = []
    for shares in ((1, 1.5), (1.5, 1)):
        card, ram = machine(base, *shares)
        report, plan = moe.fit("--card", card, "--ram", ram, *options)
        serve = plan["serve"]
        in_ram = r"\.experts\.|embed_tokens" if "gguf" in options else r"\.experts\."
        assert serve["ram_bytes"] == weights_of(plan, in_ram) <= 0.9 * ram
        assert serve["card_weight_bytes"] + serve["card_cache_bytes"] + GIB <= 0.9 * card
        assert (
            serve["cards"] * serve["card_weight_bytes"] + serve["ram_bytes"] >= plan["output_bytes"]
        )
        assert report["serve"] == serve and re.search("--cpu-moe|-params experts", serve["command"])
        sides.append((serve["card_weight_bytes"], serve["ram_bytes"]))
    assert sides[1][0] > 1.3 * sides[0][0] and sides[0][1] > 1.3 * sides[1][1]


def test_the_side_that_is_too_small_is_named(moe, synthetic_model):
    options = ("--format", "gguf", "--context", 256)
    for target, cause in (
        (("--card", "24G", "--ram", "64K"), "routed experts need at least"),
        (("--card", "1G", "--ram", "1G"), "all but the routed experts"),
        (("--ram", "1G"), "KV cache"),
    ):
        assert cause in moe.fit(*target, *options, code=3)[0]["error"]
    dense = synthetic_model("llama")
    refusal = moe.quench("fit", dense, "--card", "24G", "--ram", "8G", code=2).stderr
    assert "no routed experts" in refusal
    assert "no routed experts" in moe.quench("plan", dense, "--cpu-moe", code=2).stderr
    unable = ("--cpu-moe", "--serve", "transformers")
    assert "keep experts in RAM" in moe.quench("plan", moe.model, *unable, code=2).stderr


@pytest.mark.long
def test_llama_cpp_takes_the_printed_options(quench, moe, tmp_path):
    path = tmp_path / "it's.gguf"
    options = ("--format", "gguf", "--method", "rtn", "--cpu-moe", "--context", 128, "-o", path)
    program, *words = shlex.split(quench.json("plan", moe.model, *options)["serve"]["command"])
    assert (program, words[1]) == ("llama-server", str(path))
    # It reads all options before it acts on the last.
    subprocess.run([llama_cpp.program(program), *words, "--version"], check=True)


def test_cards_divide_heads_but_not_a_latent(quench, shared):
    def serve(model, cards):
        options = ("--method", "rtn", "--context", 32768, "--tensor-parallel", cards)
        return quench.json("plan", shared / "configs" / model, *options, code=None)["serve"]

    keys_and_values = 32768 * 32 * 2 * 128 * 2
    for cards, heads in ((1, 8), (4, 2), (16, 1)):
        assert serve("Llama-3.1-8B", cards)["card_cache_bytes"] == heads * keys_and_values
    one, eight = serve("DeepSeek-V3", 1), serve("DeepSeek-V3", 8)
    assert one["card_cache_bytes"] == eight["card_cache_bytes"] == 32768 * 61 * 576 * 2
    assert 200 * MIB < eight["card_weight_bytes"] - one["card_weight_bytes"] / 8 < 2 * GIB


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("Qwen3.5-35B-A3B", 10 * 2 * 2 * 256 * 8192),
        ("Nemotron-3-Nano-30B-A3B", 6 * 2 * 2 * 128 * 8192),
        ("gemma-4-26B-A4B", 25 * 2 * 8 * 256 * 1024 + 5 * 2 * 2 * 512 * 8192),
        ("GLM-5.2", (78 * 576 + 21 * 128) * 8192),
        ("DeepSeek-V4-Flash", 512 * (43 * 128 + 21 * 2048 + 20 * 64) + 21 * 128 * 2048),
    ],
)
def test_only_layers_with_keys_have_a_cache(quench, shared, model, values):
    plan = quench.json("plan", shared / "configs" / model, "--method", "rtn", code=None)
    assert plan["serve_cache_bytes"] == 2 * values


def test_braces_hold_ranges_and_choices(quench, tmp_path):
    model = plans.config_only(tmp_path, num_hidden_layers=130)

    def layers(pattern):
        plan = plans.make(quench, model, "--method", "rtn", "--set", f"{pattern}=W8A16")
        names = [name for name, scheme in plans.schemes(plan).items() if scheme.startswith("W8")]
        return sorted({int(name.split(".")[2]) for name in names}), len(names)

    wanted = [0, 1, *range(9, 122), 125]
    assert layers("model.layers.{0-1,9-121,125}.mlp.{gate,up}_proj") == (wanted, 2 * len(wanted))
    assert layers("*{1}.mlp.down_proj") == ([1], 1)
    assert "runs backwards" in quench("plan", model, "--ignore", "*.{9-3}.*", code=2).stderr


@pytest.mark.long
def test_fitted_rules_name_ranges_and_each_kind_of_attention(tiny_model, tmp_path):
    probed = Probed(tiny_model("qwen3_5", num_hidden_layers=8, layer_types=KINDS * 4), tmp_path)
    report, plan = probed.fit("--bpw", 6.5, "--serve", "transformers")
    assert report["lands"] and all(rule["wins"] for rule in plan["rules"])
    assert "re:" not in report["yaml"] and re.search(r"layers\.\{\d-\d", report["yaml"])
    assert "linear_attn" in report["yaml"] and "self_attn" in report["yaml"]
