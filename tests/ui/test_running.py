"""Runs started, stopped and compared in the workbench, checked against the command line's."""

import csv
import json
import os
import signal
from xml.etree import ElementTree

import pytest
from terminal import wait_until

from cli.test_hub import ID, hub  # noqa: F401 (a fixture)
from support import checkpoint
from support.program import Quench

SHORT = ("--samples", 8, "--seq-len", 64)
SLOW = ("--method", "gptq", "--threads", 1, "--no-reuse")
LONG = (*SLOW, "--samples", 24, "--seq-len", 256)  # a few seconds
LONGER = (*SLOW, "--samples", 48, "--seq-len", 512)  # for runs that are never finished
UNDER_WAY = r"Layers +([1-9]|1[0-2]) of 24"


@pytest.fixture(scope="module")
def deep(synthetic_model):
    return synthetic_model("llama", num_hidden_layers=24)


@pytest.fixture(scope="module")
def unbroken(deep, tmp_path_factory):
    """The digests of the long run, made on the command line."""
    folder = tmp_path_factory.mktemp("unbroken")
    Quench(folder / "runs.db")("run", deep, "-o", folder / "out", *LONG)
    return checkpoint.digests(folder / "out")


def statuses(quench):
    return [run["status"] for run in reversed(quench.json("runs"))]


def expect_statuses(quench, *wanted):
    wait_until(lambda: statuses(quench) == list(wanted), lambda: statuses(quench))


def start_long_run(terminal, deep, options=LONG, keys="r"):
    terminal.start(deep, *options, "-o", "out")
    terminal.type(keys)
    terminal.expect(UNDER_WAY, "RAM +peak .* predicted", "left")


def test_edit_run_compare(terminal, quench, moe, tmp_path):
    terminal.start(moe, *SHORT, "-o", "out")
    terminal.type("r")
    terminal.expect("Run 1 is done", "3 of 3", "Mean output error by layer")
    terminal.enter("mplain")
    terminal.type("1")
    terminal.expect(r"q_proj .*\de-0\d ■")
    terminal.type("Gk--r1")
    terminal.expect("Run 2 is done.* 2 of 3 layers reused")
    quench.convert(
        moe, tmp_path / "same", *SHORT, "--set", "model.layers.2.*=W2A16-g128", "--serve", "vllm"
    )
    assert checkpoint.digests(tmp_path / "out-2") == checkpoint.digests(tmp_path / "same")

    terminal.enter(":set eval-samples 2\r:set eval-seq-len 64")
    terminal.type("6j  ce")
    screen = terminal.expect(r"KL mean +✓ [\d.]+ ±\S+ +[\d.]+ ±", r"1 plain +▲ 2 out-2")
    assert "model.layers.2.*" in screen and "different" not in screen
    scores = quench.json(
        "eval", tmp_path / "out", "--reference", moe, "--samples", 2, "--seq-len", 64
    )
    assert f"{scores['perplexity']:.3f}" in screen
    for page in (
        ["Mean output error by layer", "┤.*▲"],
        [r"Run 2 *\n.*layers\.2\..*\d× worse"],
        ["Tokens per expert in run 1", "layer 2 +[✗░▒▓█]{24} "],
        ["Pareto front", "plain ✓ ●", "▲ out-2 ✓"],
    ):
        terminal.press("Right")
        terminal.expect(*page)
    for kind in ("csv", "json", "svg"):
        terminal.enter(f"xcomparison.{kind}")
        terminal.expect(f"Wrote comparison.{kind}")
    assert json.loads((tmp_path / "comparison.json").read_text()) == quench.json("compare", 1, 2)
    assert ElementTree.parse(tmp_path / "comparison.svg").getroot().tag.endswith("svg")
    assert len(list(csv.reader((tmp_path / "comparison.csv").read_text().splitlines()))) > 2

    terminal.enter(":set eval-samples 3")
    terminal.type("6Ge")
    terminal.expect("2 outputs are evaluated")
    terminal.type("cll")
    terminal.expect("On the bundled text, 2 x 64", "On the bundled text, 3 x 64")
    terminal.type("6tkeep this\rf")
    terminal.expect("Forked run 1", "layer 2 .*W4A16")
    terminal.type("6gdy")
    terminal.expect(r"\$ quench delete 3")
    runs = quench.json("runs")
    assert [(run["id"], run["name"], run["note"]) for run in runs][1:] == [
        (1, "plain", "keep this")
    ]


def test_kill_reopen_resume(terminal, quench, deep, unbroken, tmp_path):
    start_long_run(terminal, deep)
    os.kill(terminal.pid, signal.SIGKILL)
    terminal.expect("status=137")
    assert statuses(quench) == ["interrupted"]
    terminal.type("\nstty sane\n")
    terminal.start(until=r"Resume run 1 \(out\)")
    terminal.type("y")
    terminal.expect("Run 1 is done")
    assert checkpoint.digests(tmp_path / "out") == unbroken


def test_closing_the_terminal_leaves_the_run_and_its_queue_going(
    terminal, quench, deep, unbroken, tmp_path
):
    start_long_run(terminal, deep, keys="r:set method rtn\rr")
    terminal.expect("Queue +run 2", "^ running")
    terminal.close()
    expect_statuses(quench, "done", "done")
    assert checkpoint.digests(tmp_path / "out") == unbroken
    assert quench.json("show", 2)["method"] == "rtn"


def test_a_run_left_going_is_paused_resumed_and_cancelled_later(terminal, quench, deep, tmp_path):
    start_long_run(terminal, deep, LONGER)
    terminal.type("q")
    terminal.expect("Run 1 is still going")
    terminal.type("l")
    terminal.expect("Run 1 goes on", "status=0")
    terminal.start(until="in another process")
    terminal.type("p")
    terminal.expect("^ paused")
    terminal.type("R")
    terminal.expect("^ running", absent=["another process"])
    terminal.type("p")
    terminal.expect("Run 1 is paused")
    assert statuses(quench) == ["interrupted"] and list(tmp_path.glob("out*"))
    terminal.type("RXy")
    terminal.expect("Run 1 is cancelled")
    assert statuses(quench) == ["cancelled"] and not list(tmp_path.glob("out*"))


def test_ctrl_c_pauses_the_run(terminal, quench, deep):
    start_long_run(terminal, deep, LONGER)
    terminal.press("C-c")
    terminal.expect("quench resume 1", "status=4")
    assert statuses(quench) == ["interrupted"]


def test_a_model_without_weights_is_planned_but_not_run(terminal, quench, dense, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_text((dense / "config.json").read_text())
    terminal.start("./bare", until="✓ fits")
    terminal.type("r")
    terminal.expect("writing to: bare-W4A16")
    terminal.press("Enter")
    terminal.expect("✗", r"has\s+no\s+weights")
    assert statuses(quench) == []


def test_a_hub_model_is_planned_at_once_and_fetched_for_the_run(terminal, hub):  # noqa: F811
    hub.cut_after, hub.stall = 100_000, True
    terminal.start(ID, "--method", "rtn", "-o", "out", env=hub.env, until="✓ fits")
    assert not list(hub.snapshot.glob("*.safetensors"))
    terminal.type("r")
    terminal.expect(r"■.* of .*iB · downloading owner/model · Esc stops")
    terminal.type("+")
    terminal.expect("layer 0 → W8A16")
    terminal.press("Escape")
    terminal.expect("Stopped fetching")
    hub.cut_after = None
    terminal.type("r")
    terminal.expect("Run 1 is done")


def test_layers_sort_by_their_similarity(terminal, quench, moe, tmp_path):
    report = quench.json("imatrix", moe, "-o", tmp_path / "imatrix.gguf", *SHORT)
    layers = report["layer_similarity"]
    terminal.start(moe)
    terminal.type("<<")
    terminal.expect("Cosine↓", rf"attention .*{layers[0]['attention']:.4f}")
    terminal.enter(":reverse")
    falling = sorted(layers, key=lambda layer: -layer["whole"])
    rows = [rf"layer {layer['layer']} .*{layer['whole']:.4f}" for layer in falling]
    terminal.expect("Cosine↑", r"[\s\S]*".join(rows))
