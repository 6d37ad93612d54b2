"""Runs the C unit tests and pytest, and ends with one line that counts their cases.

usage: run.py [--long] [PYTEST ARGUMENTS]     with arguments, the unit tests are left out
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from support import BUILD, ROOT

CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES + 1, 8)  # one more, since many tests wait on a terminal or a process
UNIT_TIMEOUT_SECONDS = 600


def summary(counts):
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def run_unit_program(program):
    done = subprocess.run(
        ["timeout", str(UNIT_TIMEOUT_SECONDS), program],
        cwd=ROOT,
        env={**os.environ, "CMOCKA_MESSAGE_OUTPUT": "STDOUT"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    # cmocka repeats the names of failed and skipped cases in its summary.
    cases = re.findall(r"\[ RUN +\].*?\[ +(OK|FAILED|SKIPPED|ERROR) +\]", done.stdout, re.DOTALL)
    counts = Counter({"OK": "passed", "SKIPPED": "skipped"}.get(case, "failed") for case in cases)
    if not counts["failed"] and (done.returncode != 0 or not cases):
        counts["failed"] = 1  # a crash, or a program that ran nothing
    details = done.stdout if counts["failed"] or counts["skipped"] else ""
    print(f"{details}{program.name} (exit {done.returncode}): {summary(counts)}", flush=True)
    return counts


def run_unit_tests():
    programs = [path for path in sorted(BUILD.glob("tests/unit/test_*")) if not path.suffix]
    if not programs:
        print(f"no unit tests are built in {BUILD}", flush=True)
        return Counter(failed=1)
    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(run_unit_program, programs), Counter())


def case_outcome(case):
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def run_pytest(long, arguments):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "tests" / "pytest.ini"]
        command += [f"--junitxml={report}", f"--numprocesses={WORKERS}", "--dist=loadfile"]
        command += [] if long else ["-m", "not long"]
        # Without a path among the arguments, pytest takes those of pytest.ini only from its folder.
        names_paths = any(Path(word.split("::")[0]).exists() for word in arguments)
        code = subprocess.call([*command, *arguments], cwd=None if names_paths else ROOT / "tests")
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        counts = Counter(map(case_outcome, cases))
    if code != 0 and not counts["failed"]:
        counts["failed"] = 1
    return counts


def main(arguments):
    long = arguments[:1] == ["--long"]
    arguments = arguments[long:]
    counts = Counter() if arguments else run_unit_tests()
    counts += run_pytest(long, arguments)
    print(summary(counts))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
