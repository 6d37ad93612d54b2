"""Runs the C unit tests and pytest; ends with the slowest, the time, and a count of the cases.

usage: run.py [--long] [PYTEST ARGUMENTS]     with arguments, the unit tests are left out
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from support import BUILD, ROOT

CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES + 1, 8)  # one more, since many tests wait on a terminal or a process
UNIT_TIMEOUT_SECONDS = 600
SLOWEST_SHOWN = 10


def summary(counts):
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def run_unit_program(program, times):
    start = time.monotonic()
    done = subprocess.run(
        ["timeout", str(UNIT_TIMEOUT_SECONDS), program],
        cwd=ROOT,
        env={**os.environ, "CMOCKA_MESSAGE_OUTPUT": "STDOUT"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    times[f"unit/{program.name}", None] = time.monotonic() - start
    # cmocka repeats the names of failed and skipped cases in its summary.
    cases = re.findall(r"\[ RUN +\].*?\[ +(OK|FAILED|SKIPPED|ERROR) +\]", done.stdout, re.DOTALL)
    counts = Counter({"OK": "passed", "SKIPPED": "skipped"}.get(case, "failed") for case in cases)
    if not counts["failed"] and (done.returncode != 0 or not cases):
        counts["failed"] = 1  # a crash, or a program that ran nothing
    details = done.stdout if counts["failed"] or counts["skipped"] else ""
    print(f"{details}{program.name} (exit {done.returncode}): {summary(counts)}", flush=True)
    return counts


def run_unit_tests(times):
    programs = [path for path in sorted(BUILD.glob("tests/unit/test_*")) if not path.suffix]
    if not programs:
        print(f"no unit tests are built in {BUILD}", flush=True)
        return Counter(failed=1)
    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(lambda program: run_unit_program(program, times), programs), Counter())


def case_outcome(case):
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def run_pytest(long, arguments, times):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "tests" / "pytest.ini"]
        command += [f"--junitxml={report}", f"--numprocesses={WORKERS}", "--dist=loadfile"]
        command += [] if long else ["-m", "not long"]
        # Without a path among the arguments, pytest takes those of pytest.ini only from its folder.
        names_paths = any(Path(word.split("::")[0]).exists() for word in arguments)
        code = subprocess.call([*command, *arguments], cwd=None if names_paths else ROOT / "tests")
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    counts = Counter(map(case_outcome, cases))
    for case in cases:
        file = case.get("classname").replace(".", "/") + ".py"
        times[file, case.get("name")] = float(case.get("time", 0))
    if code != 0 and not counts["failed"]:
        counts["failed"] = 1
    return counts


def print_times(times, seconds):
    """A file runs on one worker, so the slowest file limits the suite as well."""
    files, tests = Counter(), Counter()
    for (file, test), taken in times.items():
        files[file] += taken
        tests[f"{file}::{test}" if test else file] = taken
    for title, table in (("files", files), ("tests", tests)):
        print(f"slowest {title}:")
        for name, taken in table.most_common(SLOWEST_SHOWN):
            print(f"{taken:8.1f} s  {name}")
    print(f"the suite took {seconds:.0f} s on {CORES} cores")


def main(arguments):
    long = arguments[:1] == ["--long"]
    arguments = arguments[long:]
    start, times = time.monotonic(), {}  # {(file, test or None): seconds}
    counts = Counter() if arguments else run_unit_tests(times)
    counts += run_pytest(long, arguments, times)
    print_times(times, time.monotonic() - start)
    print(summary(counts))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
