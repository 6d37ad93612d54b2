"""Teams of threads and of MPI ranks, against one worker. Cards are in test_workers_on_cards.py."""

import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, field

import numpy as np
import pytest

from support import MIB, faults, imatrix, needs, ranks, teams
from support.checkpoint import Checkpoint, digests

long = pytest.mark.long
ONE_THREAD = ["--threads", 1]
KILL = signal.SIGKILL


@dataclass
class Team:
    options: list
    launcher: list = field(default_factory=list)

    def __call__(self, quench, *arguments, **how):
        return quench.json(*arguments, *self.options, *ONE_THREAD, launcher=self.launcher, **how)

    def convert(self, quench, job, output, **how):
        return self(quench, "run", *job, "-o", output, "--no-reuse", **how)


def threads(count):
    return Team(["--device", ",".join(["cpu"] * count)])


def processes(count, environments=None):
    return Team(["--device", "cpu"], ranks.launcher(count, environments))


ALONE = threads(1)
both_kinds = pytest.mark.parametrize("kind", [threads, processes])


@pytest.fixture
def moe(synthetic_model, tmp_path):
    """A model and its calibration."""
    return [synthetic_model("glm4_moe", **teams.MOE), *teams.uneven_rows(tmp_path / "rows.jsonl")]


def contents(path):
    return digests(path) if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize(
    ("kind", "count", "options"),
    [
        (threads, 3, "--method gptq"),
        (threads, 2, "--method best"),
        (threads, 4, "--method imatrix --set lm_head=W8A16"),
        (threads, 20, "--method gptq"),  # more workers than samples, experts or tiles
        (processes, 2, "--method gptq"),
        (processes, 3, "--method best --emit-adapter 4 --format gptq --serve vllm"),
        (processes, 2, "--method qqq --format qqq"),
        pytest.param(threads, 3, "--method gptq --scheme FP8_BLOCK", marks=long),
        pytest.param(processes, 4, "--method gptq --format awq --serve vllm", marks=long),
        pytest.param(processes, 2, "--method gptq --format hqq", marks=long),
    ],
)
def test_a_team_matches_one_worker(quench, moe, tmp_path, kind, count, options):
    job = [*moe, *options.split()]
    alone = ALONE.convert(quench, job, tmp_path / "alone")
    teams.assert_like(kind(count).convert(quench, job, tmp_path / "team"), alone)
    ours, theirs = (teams.divergence(quench, tmp_path / name, moe[0]) for name in ("team", "alone"))
    assert ours == pytest.approx(theirs, rel=0.15)
    quench("verify", tmp_path / "team")


@both_kinds
def test_statistics_are_those_of_all_samples(quench, moe, tmp_path, kind):
    """An imatrix holds the sums themselves, and no rounding of weights blurs them."""
    for name, team in (("alone", ALONE), ("team", kind(3))):
        team(quench, "imatrix", *moe, "--process-output", "-o", tmp_path / f"{name}.dat")
    ours, theirs = (imatrix.read_legacy(tmp_path / f"{name}.dat")[0] for name in ("team", "alone"))
    assert ours.keys() == theirs.keys()
    for name, means in theirs.items():
        assert np.linalg.norm(ours[name] - means) <= 2e-3 * np.linalg.norm(means), name


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (threads, "--method rtn"),
        (threads, "--method hqq --format hqq"),
        (processes, "--method hqq --format hqq"),
        (processes, "--method rtn --format gguf --scheme Q4_0"),
        (processes, "--method rtn --format mlc"),
        (processes, "--method rtn --format dense --emit-adapter 4"),
    ],
)
def test_without_data_a_team_writes_the_same_bytes(
    quench, synthetic_model, tmp_path, kind, options
):
    job = [synthetic_model("mixtral"), *options.split()]
    reports = {}
    for name, team in (("alone", ALONE), ("team", kind(3))):
        (tmp_path / name).mkdir()
        reports[name] = team.convert(quench, job, tmp_path / name / "out")
    assert contents(tmp_path / "team" / "out") == contents(tmp_path / "alone" / "out")
    assert reports["team"]["modules"] == reports["alone"]["modules"]


def test_the_bytes_depend_on_a_teams_size_alone(quench, synthetic_model, calibration, tmp_path):
    job = [synthetic_model("glm4_moe"), *calibration(24, 256), "--method", "best"]
    least = threads(2)(quench, "plan", *job)["min_ram_bytes"]
    assert "activations on disk" in threads(2)(quench, "plan", *job, "--max-ram", least)["strategy"]
    threads(2).convert(quench, job, tmp_path / "threads")
    threads(2).convert(quench, [*job, "--max-ram", least], tmp_path / "lean")
    least = processes(2)(quench, "plan", *job)["min_ram_bytes"]
    processes(2).convert(quench, [*job, "--max-ram", least], tmp_path / "ranks")
    assert (
        digests(tmp_path / "threads") == digests(tmp_path / "lean") == digests(tmp_path / "ranks")
    )


@both_kinds
def test_the_plan_predicts_a_teams_ram(quench, synthetic_model, calibration, tmp_path, kind):
    """A run reports the peak of its largest process."""
    needs.true_memory()
    model = synthetic_model(
        "glm4_moe", hidden_size=512, num_hidden_layers=1, first_k_dense_replace=0
    )
    job, team = [model, *calibration(32, 256)], kind(3)
    plan = team(quench, "plan", *job)
    peak = team.convert(quench, job, tmp_path / "out")["ram_peak_bytes"]
    assert peak <= plan["ram_peak_bytes"] <= 1.1 * peak + 32 * MIB
    assert plan["worker_count"] == 3
    assert plan["team_ram_bytes"] == plan["ram_peak_bytes"] * (3 if kind is processes else 1)


def test_ranks_share_the_machine(quench, synthetic_model):
    job = ["plan", synthetic_model(), "--device", "cpu"]
    alone, shared = quench.json(*job), quench.json(*job, launcher=ranks.launcher(2))
    assert alone["scratch_bytes"] == 0 < shared["scratch_bytes"] < shared["output_bytes"]
    assert shared["threads"] == max(alone["threads"] // 2, 1)
    assert shared["ram_budget"] == pytest.approx(alone["ram_budget"] / 2, rel=0.25)


# ---- Stopping, and going on ----


def in_later_layer(action, *arguments):
    """Strikes a rank other than 0 in the second layer, as it writes to its scratch files."""
    return action("write */.quench-*", 45, *arguments)


def assert_interrupted(quench):
    run = quench.json("runs")[0]
    assert run["status"] == "interrupted"
    assert 0 < run["layers_done"] < teams.MOE["num_hidden_layers"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_a_run_that_resumes(quench, moe, tmp_path, victim):
    job = [*moe, "--method", "gptq"]
    unbroken = processes(2).convert(quench, job, tmp_path / "unbroken")
    fault = (
        in_later_layer(faults.signal_at, KILL)
        if victim
        else faults.signal_at("rename *state*", 4, KILL)
    )
    dying = processes(2, {0: faults.watching("none"), victim: fault})
    for name, team in (("same", processes(2)), ("other", processes(3) if victim else ALONE)):
        arguments = ["run", *job, "-o", tmp_path / name, "--no-reuse", *dying.options, *ONE_THREAD]
        assert quench(*arguments, launcher=dying.launcher, code=None).code not in (0, 4)
        assert_interrupted(quench)
        assert (tmp_path / f"{name}.partial" / "state").exists()
        teams.assert_like(team(quench, "resume"), unbroken)
    assert digests(tmp_path / "same") == digests(tmp_path / "unbroken")


@pytest.mark.parametrize(("before", "after", "snapshots"), [(1, 3, 7), (3, 2, 4), (2, 1, 3)])
def test_a_snapshot_suits_a_team_of_any_size(quench, moe, tmp_path, before, after, snapshots):
    """One worker's seventh lies between two experts."""
    job = ["run", *moe, "--method", "best", "--no-reuse", *ONE_THREAD]
    unbroken = quench.json(*job, "-o", tmp_path / "unbroken", *ALONE.options)
    fault = faults.signal_at("rename *state*", snapshots + 1, KILL)
    quench(*job, "-o", tmp_path / "out", *threads(before).options, env=fault, code=-KILL)
    log = tmp_path / "reads.log"
    report = threads(after)(quench, "resume", env=faults.logged("read */state", log))
    teams.assert_like(report, unbroken)
    assert len(log.read_text().splitlines()) > 2 + after


@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_one_rank_pauses_all(quench, moe, tmp_path, signalled):
    fault = (
        in_later_layer(faults.signal_at, signal.SIGTERM)
        if signalled
        else faults.signal_at("rename *state*", 3, signal.SIGTERM)
    )
    job = [*moe, "--method", "gptq"]
    failure = processes(2, {signalled: fault}).convert(quench, job, tmp_path / "out", code=4)
    assert "paused" in failure["error"]
    assert_interrupted(quench)
    assert ALONE(quench, "resume")["status"] == "done"


def test_a_team_is_watched_and_paused_like_any_run(quench, moe, tmp_path):
    """Rank 1 is held up, so the run cannot end before the pause is asked for."""
    fault = in_later_layer(faults.signal_at, signal.SIGSTOP)
    team = processes(2, {0: faults.watching("none"), 1: fault})
    job = ["run", *moe, "--method", "gptq", "-o", tmp_path / "out", *team.options, *ONE_THREAD]
    command = [*team.launcher, *quench.command(*job)]
    with subprocess.Popen(command, env=quench.environment(), stderr=subprocess.DEVNULL) as mpirun:
        try:
            held = teams.await_stopped_child(mpirun)
            run = quench.json("runs")[0]
            assert (run["status"], run["kernels"].endswith("2 ranks")) == ("running", True)
            quench("pause", run["id"])
            os.kill(held, signal.SIGCONT)
            assert mpirun.wait(120) == 4
        finally:
            mpirun.terminate()
    assert quench.json("runs")[0]["status"] == "interrupted"


def test_one_ranks_full_disk_stops_all(quench, moe, tmp_path):
    team = processes(3, {1: faults.full_disk_from("write */.quench-*", 45)})
    failure = team.convert(quench, [*moe, "--method", "gptq"], tmp_path / "out", code=4)
    assert failure["error"].startswith("rank 1 on ")
    assert "space" in failure["error"]
    assert processes(2)(quench, "resume")["status"] == "done"


@pytest.mark.parametrize("places", [10, pytest.param(150, marks=long)])
def test_a_failed_read_anywhere_stops_every_thread(quench, moe, tmp_path, places):
    job, team, log = [*moe, "--method", "best"], threads(3), tmp_path / "reads.log"
    reads = f"read {moe[0]}/*.safetensors"
    team.convert(quench, job, tmp_path / "first")  # only the first run reads to hash the source
    team.convert(quench, job, tmp_path / "whole", env=faults.logged(reads, log))
    count = len(log.read_text().splitlines())
    for place in range(1, places):
        fault = faults.error_at(reads, count * place // places, 5)
        failure = team.convert(quench, job, tmp_path / f"out-{place}", env=fault, code=None)
        assert "Input/output error" in failure["error"]


@both_kinds
def test_a_damaged_expert_is_named(quench, moe, tmp_path, kind):
    model, name = (
        shutil.copytree(moe[0], tmp_path / "model"),
        "model.layers.1.mlp.experts.5.up_proj",
    )
    source = Checkpoint(model)
    source[name + ".weight"] = source[name + ".weight"] * np.nan
    failure = kind(3).convert(
        quench, [model, *moe[1:], "--method", "gptq"], tmp_path / "out", code=2
    )
    assert name in failure["error"]


# ---- What each rank does, and does not ----


def test_only_rank_0_writes_and_prints(quench, moe, tmp_path):
    log = tmp_path / "calls.log"
    team = processes(2, {1: faults.logged(f"* {tmp_path}/*", log)})
    job = ["run", *moe, "--method", "gptq", "-o", tmp_path / "out", "--json", *team.options]
    result = quench(*job, launcher=team.launcher)
    assert result.json["status"] == "done"
    assert result.stderr.count("run 1:") == 1
    calls = log.read_text().splitlines()
    assert calls
    assert {call for call in calls if "/.quench-" not in call} <= {f"read {tmp_path}/rows.jsonl"}


@pytest.mark.parametrize(("option", "word"), [("--detach", "nohup"), ("--bogus", "bogus")])
def test_ranks_refuse_once(quench, moe, tmp_path, option, word):
    job = ["run", *moe, "-o", tmp_path / "out", option]
    lines = quench(*job, launcher=ranks.launcher(2), code=2).stderr.splitlines()
    assert sum(word in line for line in lines) == 1


def test_a_lone_process_loads_no_mpi(quench, synthetic_model, tmp_path):
    job = ["run", synthetic_model(), "--method", "rtn", "--device", "cpu", "--no-reuse"]
    env = {"LD_DEBUG": "files", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}  # a shell
    assert "libmpi" not in quench(*job, "-o", tmp_path / "alone", env=env).stderr
    launcher = ranks.launcher(2, {0: env})
    assert "libmpi" in quench(*job, "-o", tmp_path / "team", launcher=launcher).stderr


def test_a_launcher_that_mpi_does_not_know_is_refused(quench, synthetic_model):
    job, env = (
        ["plan", synthetic_model()],
        {"PMI_SIZE": "2", "OMPI_MCA_ess_singleton_isolated": "1"},
    )
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}
    message = quench(*job, env=env, code=2).stderr
    assert ("2 processes were started" if ranks.has_mpi() else "has no MPI") in message
    assert quench.json(*job, env={**env, "QUENCH_ALONE": "1"})["rank_count"] == 1


@pytest.mark.parametrize(
    ("devices", "word"),
    [
        ("cuda:0,cuda:0", "twice"),
        ("cuda,cuda:1", "twice"),
        ("cpu,cuda:0", "mixes"),
        ("cuda:0,", "unknown"),
        ("cuda:", "unknown"),
        ("cuda:99999999999999999999", "unknown"),
        ("cpu:1", "unknown"),
        (",".join(["cpu"] * 129), "fewer"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_lists_of_devices(quench, synthetic_model, devices, word):
    assert word in quench.json("plan", synthetic_model(), "--device", devices, code=2)["error"]
