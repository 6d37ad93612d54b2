"""The variant `amx` in whole runs, on emulated tiles unless this CPU has real ones."""

import platform
from pathlib import Path

import pytest

from support import teams
from support.checkpoint import digests
from support.program import Quench, tool

CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
SMALL = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "num_hidden_layers": 1}

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in CPU_FLAGS, reason="AMX is emulated with AVX2"
)


@pytest.fixture
def amx(tmp_path):
    return Quench(tmp_path / "amx.db", tool("quench-amx"))


@pytest.fixture
def job(synthetic_model, calibration):
    options = ["--method", "best", "--group-size", 32, "--device", "cpu", "--no-reuse"]
    return synthetic_model("llama", **SMALL), *options, *calibration(5, 75)


def test_tiles_convert_as_vectors_do_whatever_the_threads_and_budget(quench, amx, job, tmp_path):
    model, *options = job
    machine = amx.json("doctor")
    assert (machine["kernels"], machine["kernels_problem"]) == ("amx", None)
    report = amx.convert(model, tmp_path / "loose", *options, "--threads", 1)
    portable = {"QUENCH_KERNELS": "portable"}
    teams.assert_like(report, quench.convert(model, tmp_path / "vectors", *options, env=portable))

    least = amx.json("plan", *job, "--threads", 3)["min_ram_bytes"]
    amx.convert(model, tmp_path / "tight", *options, "--threads", 3, "--max-ram", least)
    assert digests(tmp_path / "tight") == digests(tmp_path / "loose")


@pytest.mark.skipif("amx_tile" in CPU_FLAGS, reason="real tiles cannot be spoilt")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("faulty", "its 'matmul' differs from the portable"), ("withheld", "does not allow it")],
)
def test_tiles_that_cannot_be_used_are_left_with_a_word(quench, amx, job, tmp_path, fault, reason):
    model, *options = job
    env = {"EMULATED_AMX": fault}
    machine = amx.json("doctor", env=env)
    assert (
        machine["kernels"] == quench.json("doctor")["kernels"] and "amx" not in machine["supported"]
    )
    assert reason in machine["kernels_problem"]

    done = amx("run", model, "-o", tmp_path / "out", *options, env=env)
    assert reason in " ".join((done.stdout + done.stderr).split())
    quench.convert(model, tmp_path / "vectors", *options)
    assert digests(tmp_path / "out") == digests(tmp_path / "vectors")

    forced = amx("doctor", env={**env, "QUENCH_KERNELS": "amx"}, code=2)
    assert "this CPU cannot run" in " ".join(forced.stderr.split())
    assert amx.json("doctor", env={**env, "QUENCH_KERNELS": "avx2"})["kernels_problem"] is None
