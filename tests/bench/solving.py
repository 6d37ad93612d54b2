"""The time that `gptq` spends solving in jobs E and F, beside release 0.1.0, which --release names.

The exit code is 1 if the target is missed. Other options go to `quench run`.
"""

import argparse
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import checkpoint_job
from jobs import JOBS

import support
from support import tokens
from support.program import Quench

TARGET = 1.5


def solving_seconds(program, model, *options):
    output = model.with_name("out")
    report = program.watch("run", model, "-o", output, "--no-reuse", "--device", "cpu", *options)
    shutil.rmtree(output)
    return report["timings"]["solving"]


def compare(name, arguments, extra_options, folder):
    job = replace(JOBS[name], shape=JOBS[name].shape | {"num_hidden_layers": 1})
    model = checkpoint_job.write_synthetic(job, folder / "model")
    rows = tokens.random_rows(
        arguments.samples, checkpoint_job.WINDOW, vocabulary=job.shape["vocab_size"]
    )
    options = ["--method", "gptq", "--scheme", f"W4A16-g{job.group_size}", *extra_options]
    options += tokens.options(folder / "rows.jsonl", rows)
    programs = Quench(folder / "release.db", arguments.release.resolve()), Quench(folder / "now.db")
    release, now = (solving_seconds(program, model, *options) for program in programs)
    met = release / now >= TARGET
    print(
        f"Job {name}: {release:.1f} s in 0.1.0, {now:.1f} s now: {release / now:.2f} times as fast;"
        f" the target of {TARGET} is {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--release", type=Path, required=True, metavar="PROGRAM")
    parser.add_argument("--samples", type=int, default=8, help="calibration windows")
    arguments, extra_options = parser.parse_known_args()
    met = True
    for name in "EF":
        with tempfile.TemporaryDirectory(dir=support.BUILD) as folder:
            met &= compare(name, arguments, extra_options, Path(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
