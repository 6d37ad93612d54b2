"""What a release leaves behind, kept in tests/releases/VERSION for later ones to open.

At each release, from tests/: python -m support.releases
"""

import json
import os
import shutil
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from support import ROOT, faults, synthetic, tokens
from support.program import Quench

KEPT = ROOT / "tests" / "releases"
PLACE = "@PLACE@"
INTERRUPTED_RUN = 3
RECIPE = ["--method", "gptq", "--damp", 0.05, "--calib", "ids.jsonl", "--samples", 4]
RECIPE += ["--seq-len", 32, "--threads", 1]


def set_dates(model):
    """0.1.0's fingerprint of a source covers them, and git does not keep them."""
    for path in model.iterdir():
        os.utime(path, (10**9, 10**9))


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        marks = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        return "\n".join([*marks, *database.iterdump(), ""])


def make_history(quench, place):
    """A run that is done and evaluated, one cancelled, and one killed in its second layer."""
    set_dates(synthetic.write(place / "model", **synthetic.SMALLEST))
    tokens.write_rows(place / "ids.jsonl", tokens.random_rows(4, 32))
    run = ["run", "model", *RECIPE, "--no-reuse", "-o"]
    quench(*run, "done", "--bits", 8, "--name", "naïve", "--note", "it's done", cwd=place)
    text = ["--text", "ids.jsonl", "--samples", 4, "--seq-len", 32]
    quench("eval", "done", "--reference", "model", *text, cwd=place)
    quench(*run, "cancelled", "--queue", cwd=place)
    quench("cancel", 2)
    kill = faults.signal_at("rename */state.new", 3, signal.SIGKILL)
    quench(*run, "out", cwd=place, env=kill, code=-signal.SIGKILL)
    (place / "out.partial/state.new").unlink()


def keep():
    with tempfile.TemporaryDirectory() as folder:
        place = Path(folder).resolve() / "place"
        quench = Quench(place.parent / "runs.db")
        make_history(quench, place)
        reports = [quench.json("show", run) for run in range(1, INTERRUPTED_RUN + 1)]
        texts = {"runs.sql": dump(quench.database), "reports.json": json.dumps(reports) + "\n"}
        for name, text in texts.items():
            (place / name).write_text(text.replace(str(place), PLACE))
        target = KEPT / quench("--version").stdout.split()[1]
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(place, target)


def restore(release, place, database, edit=str):
    """Returns what that release's `quench show` said of each run. `edit` may change the SQL."""
    shutil.copytree(release, place)
    set_dates(place / "model")
    sql, reports = (
        (place / name).read_text().replace(PLACE, str(place))
        for name in ("runs.sql", "reports.json")
    )
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(edit(sql))
    return json.loads(reports)


if __name__ == "__main__":
    keep()
