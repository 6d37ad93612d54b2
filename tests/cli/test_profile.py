"""--profile: the time of each operation on each device."""

import signal

import pytest

from support import faults, synthetic, tokens
from support.checkpoint import digests


@pytest.fixture
def job(synthetic_model, calibration):
    return [
        synthetic_model("llama", **synthetic.SMALLEST | {"num_hidden_layers": 4}),
        *calibration(2, 32),
        "--group-size",
        32,
    ]


def by_name(device):
    return {row["operation"]: row for row in device["operations"]}


def test_on_the_cpu(quench, job, tmp_path):
    report = quench.convert(job[0], tmp_path / "timed", *job[1:], "--device", "cpu", "--profile")
    (cpu,) = report.pop("profile")
    rows = by_name(cpu)
    assert cpu["device"].startswith("cpu") and 0 < cpu["seconds"] <= cpu["open_seconds"]
    assert rows["quantize"]["calls"] == len(report["modules"])
    assert all(rows[name]["seconds"] > 0 for name in ("matmul", "gram", "factor", "upload"))
    seconds = [row["seconds"] for row in cpu["operations"]]
    assert seconds == sorted(seconds, reverse=True) and sum(seconds) == pytest.approx(
        cpu["seconds"]
    )

    plain = quench.convert(job[0], tmp_path / "plain", *job[1:], "--device", "cpu")
    assert plain.keys() == report.keys()
    assert digests(tmp_path / "plain") == digests(tmp_path / "timed")


def test_on_cards_the_time_is_their_own(quench, cards, job, tmp_path):
    """The stand-in's clock counts flops and threads. The calls outnumber the ring of events."""
    options = [*job[1:], "--device", "cuda:0,cuda:1", "--method", "best"]
    quench("plan", job[0], *options, env=cards("8G", "8G"))  # the self-test is not profiled
    env = cards("8G", "8G", teraflops=1)
    profile = quench.convert(job[0], tmp_path / "out", *options, "--profile", env=env)["profile"]
    assert [device["device"][:6] for device in profile] == ["cuda:0", "cuda:1"]
    for device, work in zip(profile, cards.report(), strict=True):
        rows = by_name(device)
        assert sum(row["calls"] for row in rows.values()) - rows["wait"]["calls"] > 512
        assert device["seconds"] == pytest.approx(1e-12 * (work["flops"] + work["threads"]), 1e-4)
        assert rows["norm"]["calls"] == work["calls"]["norm_kernel"]
        assert rows["wait"]["seconds"] == 0 < rows["wait"]["host_seconds"]


def test_a_stopped_run_and_its_resumption_have_one(quench, job, tmp_path):
    env = faults.signal_at("rename */state.new", 1, signal.SIGINT)
    stopped = quench.convert(job[0], tmp_path / "out", *job[1:], "--profile", env=env, code=4)
    assert stopped["profile"][0]["seconds"] > 0
    text = quench("resume", "--profile").stdout
    assert "Profile of cpu" in text and "\n  matmul " in text


def test_a_probe_has_one_unless_it_was_stored(quench, job):
    (cpu,) = quench.json("probe", *job, "--device", "cpu", "--profile")["profile"]
    assert by_name(cpu)["quantize"]["seconds"] > 0
    assert quench.json("probe", *job, "--profile")["profile"] == []


def test_an_evaluation_has_one(quench, job, tmp_path):
    out = tmp_path / "out"
    quench.convert(job[0], out, "--method", "rtn", "--group-size", 32)
    text = tokens.options(tmp_path / "text.jsonl", tokens.random_rows(2, 32), "--text")
    options = ["--reference", job[0], *text, "--device", "cpu"]
    report = quench.json("eval", out, *options, "--profile")
    assert by_name(report.pop("profile")[0])["score"]["calls"] > 0
    assert report["kl_mean"] == quench.json("eval", out, *options)["kl_mean"]
    first, second = quench.json("eval", out, job[0], *options, "--profile")
    assert first["profile"] == second["profile"] != []
    assert "\n  score " in quench("eval", out, *options, "--profile").stdout


def test_a_run_that_is_left_behind_has_nobody_to_tell(quench, job, tmp_path):
    done = quench("run", *job, "-o", tmp_path / "out", "--profile", "--detach", code=2)
    assert "--detach" in done.stderr and quench.json("runs") == []
