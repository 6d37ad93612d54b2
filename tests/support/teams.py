"""What tests of several workers share: a small job, and what it means to match one worker."""

import statistics
import time
from pathlib import Path

import pytest

from support import tokens

MOE = {"num_hidden_layers": 3, "n_routed_experts": 8}


def uneven_rows(path, count=14, flag="--calib"):
    """Rows of many lengths, so that no two workers have equal shares."""
    rows = [tokens.random_rows(1, 30 + 53 * i % 160, seed=i)[0] for i in range(count)]
    return tokens.options(path, rows, flag)


def divergence(quench, output, model, *options, **how):
    """Most of it comes from the few tokens that change experts, so it takes many."""
    text = tokens.options(
        output.parent / "held-out.jsonl", tokens.random_rows(48, 128, 99), "--text"
    )
    return quench.json("eval", output, "--reference", model, *text, *options, **how)["kl_mean"]


def assert_like(report, alone, mean_within=0.02):
    """Rounding sends a few tokens to other experts, so later modules agree less closely."""
    ours, theirs = report["modules"], alone["modules"]
    assert [module["name"] for module in ours] == [module["name"] for module in theirs]
    for one, other in zip(ours, theirs, strict=True):
        routed = ".experts." in one["name"]
        assert one["tokens"] == pytest.approx(other["tokens"], rel=0.15 * routed, abs=8 * routed)
        assert one["error"] == pytest.approx(
            other["error"], rel=0.3 if routed or one["layer"] > 1 else 0.1
        ), one["name"]
    mean, expected = (statistics.mean(each["error"] for each in side) for side in (ours, theirs))
    assert mean == pytest.approx(expected, rel=mean_within)
    for one, other in zip(report["layer_similarity"], alone["layer_similarity"], strict=True):
        for key in ("layer", "whole", "attention", "feed_forward"):
            assert one[key] == pytest.approx(other[key], abs=0.01), key


def await_stopped_child(parent):
    """The id of the process's child that has taken SIGSTOP."""
    while parent.poll() is None:
        for path in Path("/proc").glob("[0-9]*/stat"):
            try:
                state, its_parent = path.read_text().rpartition(")")[2].split()[:2]
            except OSError:  # it has ended
                continue
            if (state, int(its_parent)) == ("T", parent.pid):
                return int(path.parent.name)
        time.sleep(0.05)
    raise AssertionError("the process ended, and no child of it had stopped")
