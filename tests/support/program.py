"""Runs quench as a user would."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import BUILD, limits, needs, tokens

TIMEOUT_SECONDS = 1800


def tool(name):
    """The built form of a program in tests/tools."""
    path = BUILD / "tests" / "tools" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is not built; ./bootstrap check builds it")
    return path


def logits(model, rows, quantized=None, env=None):
    """The engine's own logits, [all tokens, vocabulary], of a model or of its quantized form."""
    with tempfile.TemporaryDirectory() as folder:
        ids, output = tokens.write_rows(Path(folder) / "ids.jsonl", rows), Path(folder) / "logits"
        command = [tool("logits"), model, ids, output, *([quantized] if quantized else [])]
        subprocess.run(
            command, check=True, timeout=TIMEOUT_SECONDS, env={**os.environ, **(env or {})}
        )
        return np.fromfile(output, "<f4").reshape(sum(map(len, rows)), -1)


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """Standard output as one JSON value. NaN and Infinity are not JSON."""

        def refuse(word):
            raise ValueError(f"{word} in JSON output")

        return json.loads(self.stdout, parse_constant=refuse)


class Quench:
    """The program, with a run database of its own. `env` adds to the environment."""

    def __init__(self, database, program=BUILD / "quench"):
        self.database = database
        self.program = program

    def command(self, *arguments):
        return [str(word) for word in (self.program, *arguments)]

    def environment(self, env=None):
        return {**os.environ, "QUENCH_DB": str(self.database), **(env or {})}

    def __call__(self, *arguments, code=0, env=None, cwd=None, launcher=()):
        """Runs to the end and requires the exit code, unless `code` is None."""
        command = [*launcher, *self.command(*arguments)]
        done = subprocess.run(
            command,
            env=self.environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
        assert code in (None, done.returncode), (
            f"exit {done.returncode}, not {code}: {' '.join(command)}\n"
            f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def json(self, *arguments, **options):
        return self(*arguments, "--json", **options).json

    def convert(self, model, output, *arguments, **options):
        """The report of a run that copies nothing from earlier ones."""
        return self.json("run", model, "-o", output, "--no-reuse", *arguments, **options)

    def measure(self, *arguments, **options):
        """The JSON report, and the peak resident bytes that the kernel gives to wait4."""
        needs.true_memory()
        with limits.measured() as cost:
            report = self.json(*arguments, launcher=cost.launcher, **options)
        return report, cost.peak_bytes

    def watch(self, *arguments, launcher=(), env=None):
        """The JSON report, with progress on the terminal and no time limit."""
        command = [*launcher, *self.command(*arguments, "--json")]
        done = subprocess.run(command, env=self.environment(env), stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, f"exit {done.returncode}: {done.stdout}"
        return json.loads(done.stdout)

    def start(self, *arguments, env=None, **streams):
        """A running process, silent unless `streams` say otherwise. The caller must end it."""
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(
            self.command(*arguments), env=self.environment(env), **{**silent, **streams}
        )
