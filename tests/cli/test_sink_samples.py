"""Methods with Hessians add samples of one token, until they have become attention sinks."""

import re
import shutil
import signal

import pytest

from support import faults, teams, tokens
from support.checkpoint import Checkpoint, digests

VOCABULARY, SAMPLES, LENGTH = 4096, 8, 512
TEXT, SINK_SAMPLES = SAMPLES * LENGTH, SAMPLES * LENGTH // 16
# One expert a token has a gate of 1, and with so few tokens each says how many it saw.
STARVED = {"num_experts": 96, "num_experts_per_tok": 1, "moe_intermediate_size": 32}


def calibrated_on(rows, folder, method="best"):
    return ["--method", method, *tokens.options(folder / "rows.jsonl", rows)]


def varied_rows(vocabulary=VOCABULARY):
    return tokens.random_rows(SAMPLES, LENGTH, vocabulary=vocabulary)


def led_alike(rows):
    return [[0, *row[1:]] for row in rows]


@pytest.fixture
def with_sinks(synthetic_model, tmp_path):
    """Layer 1 adds a huge mean of the values so far, which is longest for a first token."""

    def write(family, **changes):
        source = synthetic_model(family, vocab_size=VOCABULARY, **changes)
        weights = Checkpoint(shutil.copytree(source, tmp_path / "model"))
        for projection, factor in (
            ("0.self_attn.o", 0),
            ("1.self_attn.q", 0),
            ("1.self_attn.o", 256),
        ):
            name = f"model.layers.{projection}_proj.weight"
            weights[name] = weights[name] * factor
        return weights.folder

    return write


def seen_by_experts(report, layer):
    """The tokens that they were solved on, and those that they report."""
    gates = [m for m in report["modules"] if m["layer"] == layer and "gate_proj" in m["name"]]
    solved = (re.search(r"(\d+) effective", module["fallback"]) for module in gates)
    return sum(int(found[1]) for found in solved if found), sum(m["tokens"] for m in gates)


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_first_tokens_that_the_text_lacks_come_out_better(
    quench, synthetic_model, tmp_path, method
):
    model, rows = synthetic_model(vocab_size=VOCABULARY), varied_rows(vocabulary=64)
    unseen = [[first, 0] for first in range(64, 1064)]
    text = tokens.options(tmp_path / "text.jsonl", unseen, "--text")
    found = {}
    for name, calibration in (("with", rows), ("without", led_alike(rows))):
        quench.convert(model, tmp_path / name, *calibrated_on(calibration, tmp_path, method))
        found[name] = quench.json("eval", tmp_path / name, "--reference", model, *text)["kl_mean"]
    assert found["with"] < 0.9 * found["without"]


def test_a_bad_token_that_the_text_lacks_is_named(quench, synthetic_model, tmp_path):
    weights = Checkpoint(
        shutil.copytree(synthetic_model(vocab_size=VOCABULARY), tmp_path / "model")
    )
    embedding = weights["model.embed_tokens.weight"].copy()
    embedding[64:] = float("nan")
    weights["model.embed_tokens.weight"] = embedding
    rows = varied_rows(vocabulary=64)
    job = [weights.folder, *calibrated_on(rows, tmp_path)]
    error = quench.json("run", *job, "-o", tmp_path / "out", code=2)["error"]
    assert int(re.search(r"begins with token id (\d+):.*begin all", error)[1]) >= 64
    quench.convert(weights.folder, tmp_path / "other", *calibrated_on(led_alike(rows), tmp_path))


def test_they_stay_where_no_sinks_form_and_are_not_reported(quench, synthetic_model, tmp_path):
    model = synthetic_model("qwen3_moe", vocab_size=VOCABULARY, hidden_size=512, **STARVED)
    report = quench.convert(model, tmp_path / "out", *calibrated_on(varied_rows(), tmp_path))
    assert seen_by_experts(report, 0) == seen_by_experts(report, 1) == (TEXT + SINK_SAMPLES, TEXT)
    assert report["calibration_tokens"] == TEXT
    assert {m["tokens"] for m in report["modules"] if "self_attn" in m["name"]} == {TEXT}


@pytest.mark.parametrize("method", ["gptq", "best"])
@pytest.mark.parametrize(("begin", "added"), [(list, SINK_SAMPLES), (led_alike, 0)])
def test_they_retire_as_sinks(quench, with_sinks, tmp_path, begin, added, method):
    model = with_sinks("qwen3_moe", hidden_size=1024, **STARVED)
    rows = begin(varied_rows())
    report = quench.convert(model, tmp_path / "out", *calibrated_on(rows, tmp_path, method))
    assert seen_by_experts(report, 0) == (TEXT + added, TEXT)
    assert seen_by_experts(report, 1) == (TEXT, TEXT)


@pytest.mark.parametrize("share", [0.25, 0.6, 0.85])
def test_a_resumed_run_in_the_least_memory_has_the_same_bytes(quench, with_sinks, tmp_path, share):
    job = [with_sinks("glm4_moe", **teams.MOE), *calibrated_on(varied_rows(), tmp_path)]
    log = tmp_path / "writes.log"
    whole = quench.convert(
        job[0], tmp_path / "whole", *job[1:], env=faults.logged(faults.WEIGHT_WRITES, log)
    )
    number = int(share * len(log.read_text().splitlines()))
    kill = faults.signal_at(faults.WEIGHT_WRITES, number, signal.SIGKILL)
    quench("run", *job, "-o", tmp_path / "out", "--no-reuse", env=kill, code=-signal.SIGKILL)
    least = quench.json("plan", *job)["min_ram_bytes"]
    resumed = quench.json("resume", "--max-ram", least, env=faults.watching(faults.SYNCS))
    assert digests(tmp_path / "out") == digests(tmp_path / "whole")
    assert resumed["modules"] == whole["modules"]


@pytest.mark.parametrize("workers", [3, 20])  # the last of 20 has sink samples only
def test_a_team_matches_one_worker(quench, with_sinks, tmp_path, workers):
    job = [*calibrated_on(varied_rows(), tmp_path), "--threads", 1, "--device"]
    model = with_sinks("glm4_moe", num_hidden_layers=2, n_routed_experts=8)
    alone = quench.convert(model, tmp_path / "alone", *job, "cpu")
    team = quench.convert(model, tmp_path / "team", *job, ",".join(["cpu"] * workers))
    teams.assert_like(team, alone, mean_within=0.08)  # the huge layer magnifies rounding
