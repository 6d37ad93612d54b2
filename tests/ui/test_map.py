"""The map of the model, in the workbench and as a command."""

import re

import pytest

from support import plans

SHORT = ("--samples", 4, "--seq-len", 64, "--threads", 1)


def rows_of(quench, *arguments):
    return {row["name"]: row["values"] for row in quench.json("map", *arguments)["rows"]}


def test_a_rectangle_is_edited_where_it_is_seen(terminal, quench, dense, tmp_path):
    terminal.start(dense, "--method", "rtn", env={"NO_COLOR": "1"})
    terminal.type("8jjjjl ljj")
    terminal.expect(r"^ layers 1–2 › mlp\.gate … mlp\.down  W4A16")
    terminal.enter(":scheme W8A16")
    terminal.expect(r"^ mlp\.down +4 +8 +8 +4 ", r"^ attn\.o +4 +4 +4 +4 ", "8 W8A16")
    terminal.enter(":save edited.yaml")
    terminal.expect("Saved")
    schemes = plans.schemes(plans.make(quench, dense, "--recipe", tmp_path / "edited.yaml"))
    assert {name for name, scheme in schemes.items() if scheme.startswith("W8")} == {
        f"model.layers.{layer}.mlp.{role}_proj"
        for layer in (1, 2)
        for role in ("gate", "up", "down")
    }
    terminal.press("Escape")
    terminal.expect(r"^ layer 2 › mlp\.down")
    terminal.press("Enter")
    terminal.expect(r"down_proj .* W8A16")


@pytest.mark.long
def test_glm_shows_whole_on_a_small_screen_and_types_on_a_large_one(terminal, shared):
    terminal.start(shared / "configs/GLM-4.6", "--method", "rtn")
    terminal.type("8")
    screen = terminal.expect(
        "2 layers a column", r"^ layer +0 +10 .* 90 ", "embedding .* head .* MTP"
    )
    assert len(re.findall(r"^ \w+\.\w+ +[4·]{46} ", screen, re.MULTILINE)) == 13
    terminal.enter(":select 91-91")
    terminal.type("+")
    terminal.expect(r"layer 91 › attn\.q \+ 2 fused → W[5-8]", r"^ attn\.k +4+[5-8]$")
    terminal.resize(200, 60)
    terminal.expect(
        "Bytes by type", r"W4A16-g128 +\d+\.\d GiB", r"^ experts\.down (· ){3}(4 ){88}4"
    )
    terminal.type("1")
    terminal.expect(r"Map \(8\)", "layer 20")


@pytest.mark.long
def test_every_figure_fills_the_map(terminal, quench, moe, tmp_path):
    for bits in (3, 8):
        rule = f"model.layers.1.self_attn.*=W{bits}A16"
        quench("run", moe, "-o", tmp_path / str(bits), *SHORT, "--set", rule, "--format", "dense")
    terminal.start(moe, *SHORT, "--format", "dense")
    terminal.type("8vv")
    terminal.expect("Sensitivity  none yet")
    terminal.type("P")
    terminal.expect("✓ Probed", r"Sensitivity  \S+× ▁▂▃▄▅▆▇█", r"^ experts\.down +·[ ▁-█]+")
    terminal.type("v")
    terminal.expect("Share of KL", r"attn\.q  KL \S+%")
    terminal.type("v")
    terminal.expect("Error in run 2", r"attn\.q  error \d")
    terminal.type("v")
    terminal.expect("Error in run 2 against 1", r"^ attn\.o += +▼ ")

    change = rows_of(quench, moe, 1, 2)["attn.o"]
    errors = [rows_of(quench, moe, run, "--by", "error")["attn.o"] for run in (1, 2)]
    assert change == pytest.approx([new / old for old, new in zip(*errors, strict=True)])
    shares = quench.json("map", moe, "--by", "kl")
    assert sum(v or 0 for row in shares["rows"] for v in row["values"]) == pytest.approx(1)


def test_the_command_adds_up_to_the_plan(quench, moe):
    options = (moe, "--method", "rtn", "--format", "dense")
    cells = quench.json("map", *options, "--by", "bytes")
    modules = plans.make(quench, *options)["modules"]
    routers = sum(module["bytes"] for module in modules if module["name"].endswith("mlp.gate"))
    shown = sum(v or 0 for row in cells["rows"] for v in row["values"])
    total = sum(module["bytes"] for module in modules)
    assert shown + sum(cells["parts"].values()) + routers == total
    assert sum(cells["bytes_by_type"].values()) == total
    assert re.search(r"^experts\.down +\.44$", quench("map", moe).stdout, re.MULTILINE)
    assert "needs a probe" in quench("map", moe, "--by", "kl", code=2).stderr
    assert "two runs" in quench("map", moe, "--by", "change", code=2).stderr


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        ("Qwen3.5-35B-A3B", {"linear_attn.out": 30, "attn.o": 10, "experts.down": 40}),
        ("gemma-4-26B-A4B", {"attn.v": 25, "mlp.down": 30, "experts.down": 30}),
        ("Nemotron-3-Nano-30B-A3B", {"mixer.out": 23, "mixer.o": 6, "shared.up": 23}),
    ],
)
def test_layers_of_different_kinds_have_their_own_rows(quench, shared, model, counts):
    rows = rows_of(quench, shared / "configs" / model, "--format", "dense")
    assert {name: sum(bits is not None for bits in rows[name]) for name in counts} == counts
