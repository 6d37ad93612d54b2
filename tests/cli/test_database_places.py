"""The run database on file systems that machines share, and under another process's lock."""

import os
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from support import faults, synthetic

KINDS = {"Weka": 0x18031977, "PanFS": 0xAAD7AAEA, "GFS2": 0x01161970, "OCFS2": 0x7461636F}


@pytest.mark.parametrize(
    ("kind", "logs_ahead"), [*((n, False) for n in KINDS.values()), (0xEF53, True)]
)
def test_a_shared_file_system_gets_a_rollback_journal(quench, kind, logs_ahead):
    quench("runs", env={**faults.watching(""), "FAULT_FILE_SYSTEM": str(kind)})
    with closing(sqlite3.connect(quench.database)) as database:
        assert (database.execute("PRAGMA journal_mode").fetchone() == ("wal",)) == logs_ahead


def test_a_file_system_without_locks(quench):
    done = quench("runs", env={**faults.watching(""), "FAULT_NO_LOCKS": "1"}, code=2)
    assert "cannot lock the run database" in done.stderr and "--db" in done.stderr


def test_a_heartbeat_that_fails_does_not_end_the_run(
    quench, synthetic_model, calibration, tmp_path
):
    """The run is stopped at the first weights that it reads, until a heartbeat is due."""
    model, log = synthetic_model("llama", **synthetic.SMALLEST), tmp_path / "calls.log"
    job = ["run", model, *calibration(2, 16), "--group-size", 32, "--no-reuse", "--quiet", "-o"]
    calls = "@(read *.safetensors|write */data/*.safetensors)"
    quench(*job, tmp_path / "first", env=faults.logged(calls, log))
    kinds = [line.split()[0] for line in log.read_text().splitlines()]
    env = faults.signal_at(calls, kinds.index("read", kinds.index("write")) + 1, signal.SIGSTOP)
    with quench.start(*job, tmp_path / "out", env=env, stderr=subprocess.PIPE) as process:
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            with closing(sqlite3.connect(quench.database, isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                time.sleep(3)
                process.send_signal(signal.SIGCONT)
                said = process.stderr.readline().decode()
            assert "the run goes on" in said and "locked" in said
            assert process.wait() == 0
        finally:
            process.kill()
