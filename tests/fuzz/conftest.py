"""The `fuzz` fixture. Its tests are `long`, since the fuzzer is a build of its own."""

import fcntl
import os
import re
import subprocess
from pathlib import Path

import pytest

from support import BUILD, needs

LONGER = int(os.environ.get("QUENCH_FUZZ_LONGER", 12))


@pytest.fixture(scope="session")
def fuzzer():
    needs.command("clang")
    rules = Path(__file__).with_name("fuzz.mk")
    jobs = os.environ.get("QUENCH_FUZZ_JOBS", len(os.sched_getaffinity(0)))
    command = ["make", "-s", f"-j{jobs}", "-f", "Makefile", "-f", rules, "fuzz/fuzzer"]
    with open(BUILD / "fuzz.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = subprocess.run(command, cwd=BUILD, capture_output=True, text=True)
    if "libclang_rt" in done.stderr:
        needs.unavailable("clang lacks libFuzzer: install libclang-rt-dev")
    assert done.returncode == 0, done.stderr
    return BUILD / "fuzz" / "fuzzer"


@pytest.fixture(params=[pytest.param("long", marks=pytest.mark.long)])
def fuzz(fuzzer, tmp_path):
    """fuzz(target, seeds, runs, ...) tries `runs` mutants of the seeds, which are text or bytes.

    With `file`, each input is written there, as the part that `frame` names (see driver.c), and the
    target opens `path`, by default that file. `words` are tokens for the fuzzer to insert.
    """

    def run(target, seeds, runs, *, file=None, frame="whole", path=None, model=None, words=()):
        corpus, dictionary = tmp_path / "corpus", tmp_path / "words"
        corpus.mkdir()
        seeds = [seed.encode() if isinstance(seed, str) else seed for seed in seeds]
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in (*words, "0"))
        dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
        settings = {
            "FUZZ_TARGET": target,
            "FUZZ_FILE": file,
            "FUZZ_FRAME": frame,
            "FUZZ_PATH": path or file,
            "FUZZ_MODEL": model,
            "OPENBLAS_NUM_THREADS": 1,
            "UBSAN_OPTIONS": "print_stacktrace=1",
            "ASAN_OPTIONS": "quarantine_size_mb=16:malloc_context_size=8",
        }
        settings = {key: str(value) for key, value in settings.items() if value}
        command = [
            # It forks. A program that pytest executes itself inherits pytest's peak of memory.
            *("timeout", "1h"),
            fuzzer,
            f"-runs={len(seeds) + runs * LONGER}",
            f"-seed={os.environ.get('QUENCH_FUZZ_SEED', 2)}",
            f"-max_len={max(map(len, seeds)) + 512}",
            f"-dict={dictionary}",
            f"-artifact_prefix={tmp_path}/",
            *("-timeout=120", "-malloc_limit_mb=1024", "-verbosity=0", "-reload=0"),
            "-print_funcs=0",
            corpus,
        ]
        done = subprocess.run(
            command, env={**os.environ, **settings}, capture_output=True, errors="replace"
        )
        again = " ".join(f"{key}={value}" for key, value in settings.items())
        assert done.returncode == 0, f"{done.stderr[-6000:]}\nagain: {again} {fuzzer} INPUT"
        counts = re.search(r"accepted (\d+), refused (\d+)", done.stderr)
        accepted, refused = map(int, counts.groups())
        assert accepted > len(seeds) and refused, "the mutants must reach both verdicts"

    return run
