"""Probing and fitting in the workbench."""

import math
import re
import shlex

import pytest

from support import plans

SHORT = ("--samples", 10, "--seq-len", 64, "--threads", 1)


def shown_kl(screen):
    return float(re.search(r"· KL (\S+)", screen)[1])


def test_predicted_kl_follows_each_edit(terminal, quench, dense):
    terminal.resize(120, 40)
    assert "Sensitivity" not in terminal.start(dense, *SHORT)
    terminal.type("P")
    before = shown_kl(terminal.expect("✓ Probed", "Sensitivity", "· KL "))
    assert abs(before / quench.json("plan", dense)["predicted_kl"] - 1) < 0.01
    terminal.type("j+")
    assert shown_kl(terminal.expect(r"KL -\d")) < before
    terminal.type("u")
    assert shown_kl(terminal.expect("undid")) == before

    sums = {}
    for module in quench.json("probe", dense, *SHORT)["modules"]:
        if layer := re.search(r"layers\.(\d)", module["name"]):
            sums[layer[1]] = sums.get(layer[1], 0) + module["sensitivity"]
    terminal.type("z")
    terminal.click("Sensitivity")
    terminal.enter(":reverse")
    rising = [rf"layer {layer} .*×" for layer in sorted(sums, key=sums.get)]
    terminal.expect("Sensitivity↑", r"[\s\S]*".join(rising))
    terminal.enter(":set calib start.sh")
    terminal.expect("calib → start.sh", absent=["· KL "])


def test_a_fit_probes_first_and_can_be_undone(terminal, quench, dense, tmp_path):
    terminal.resize(200, 30)
    terminal.start(dense, *SHORT, "--ignore", "*.0.mlp.down_proj")
    terminal.enter(":fit 1")
    terminal.expect("least possible size")
    terminal.type("F")
    terminal.enter("7.5")
    terminal.expect("fitted to 7.5", r" 7\.(4[3-9]|50) bits")
    terminal.enter(":fit 6 bpw")
    screen = terminal.expect("fitted to 6 bpw", r" (5\.9[4-9]|6\.00) bits", r"\$ quench fit")
    terminal.enter(":save shown.yaml")
    terminal.expect("Saved")
    quench(*shlex.split(re.search(r"\$ quench (fit .*)", screen)[1]), cwd=tmp_path)
    shown, typed = (
        plans.schemes(plans.make(quench, dense, "--recipe", tmp_path / name))
        for name in ("shown.yaml", "recipe.yaml")
    )
    assert shown == typed and "model.layers.0.mlp.down_proj" not in shown
    terminal.type("u")
    terminal.expect("undid fitted to 6", r" 7\.(4[3-9]|50) bits")


def test_a_probe_shows_progress_and_stops(terminal, synthetic_model):
    terminal.start(synthetic_model("llama", num_hidden_layers=24), "--threads", 1)
    terminal.enter(":fit 5")
    terminal.expect("P stops the probe · layer", r"probe \d+%")
    terminal.type("q")
    terminal.expect("would have to start over")
    terminal.type("nP")
    terminal.expect("the probe was stopped", absent=["fitted to", "· KL "])


@pytest.mark.long
def test_another_model_drops_the_fitted_rules(terminal, dense, moe):
    terminal.start(dense, *SHORT, "--ignore", "*.0.mlp.down_proj")
    terminal.enter(":fit 6")
    terminal.expect("fitted to 6")
    terminal.enter(f":open {moe}")
    terminal.expect("Dropped the rules", "glm4_moe")
    terminal.type("2")
    terminal.expect(r"1  \*\.0\.mlp\.down_proj", "✓ fits", absent=[r"^ +2 "])


@pytest.mark.long
def test_kl_against_size_has_a_logarithmic_axis_and_names(terminal, quench, dense, tmp_path):
    for scheme in ("Q4_0", "Q5_0", "Q8_0"):
        path = tmp_path / f"{dense.name}-{scheme}.gguf"
        quench("run", dense, "-o", path, "--format", "gguf", "--scheme", scheme, "--method", "rtn")
        quench("eval", path, "--reference", dense, *SHORT)
    terminal.start(dense)
    terminal.type("6   7hh")
    screen = terminal.expect("● Q4_0 ✓", "▲ Q5_0 ✓", "Q8_0 ✓ ■|■ Q8_0 ✓", r"(┬.*){3}", r"\d00 KiB")
    ticks = [
        (row, math.log10(float(found[1])))
        for row, line in enumerate(screen.splitlines())
        if (found := re.match(r" *(\S+) ┤", line))
    ]
    (top, high), *middle, (bottom, low) = ticks
    assert middle and high - low > 1
    for row, value in middle:
        assert abs(top + (high - value) / (high - low) * (bottom - top) - row) <= 1


@pytest.mark.long
def test_a_fit_to_a_card_and_ram(terminal, quench, synthetic_model):
    model = synthetic_model("glm4_moe", hidden_size=256, moe_intermediate_size=256)
    terminal.resize(100, 24)
    terminal.start(model, *SHORT, "--format", "gguf", "--context", 256)
    terminal.enter("Fcard 24G ram 1M")
    terminal.expect(r"on the card and \S+ KiB in RAM", "fitted to card 24G ram 1M")
    terminal.type("4")
    terminal.expect(
        "^ in RAM .* routed experts", r"llama-server -m \S+-\d+\.\d\dbpw\.gguf .*--cpu-moe"
    )
    terminal.type("L")
    terminal.expect(r"--card\s+24G\s+--ram\s+1M")


def test_a_step_goes_only_where_the_server_follows(terminal, dense):
    terminal.start(dense, "--serve", "sglang", "--method", "rtn")
    terminal.type("-")
    terminal.expect("SGLang", "✓ fits", "Edit +none yet")
    terminal.type("+")
    terminal.expect("layer 0 → W8A16")
