"""Five GGUF files evaluated together, against five evaluations of one file each.

The exit code is 1 unless together they take at most 70% of the processor time.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import support
from support.program import Quench

TARGET = 0.7
SCHEMES = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")


def cost(quench, *arguments):
    """Elapsed and processor seconds."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    quench.watch("eval", *arguments, "--quiet")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench eval`.", allow_abbrev=False
    )
    parser.add_argument("--model", default=support.SMOLLM)
    parser.add_argument("--samples", default="8", help="of 512 tokens")
    arguments, options = parser.parse_known_args()
    options += ["--samples", arguments.samples]

    with tempfile.TemporaryDirectory(dir=support.BUILD) as name:
        quench = Quench(Path(name) / "runs.db")
        model = support.model_folder(arguments.model)
        rungs = ("--scheme", *SCHEMES, "--method", "rtn", "--no-eval", "--quiet")
        runs = [each["run"] for each in quench.watch("ladder", model, "-o", name, *rungs)["rungs"]]
        together = cost(quench, *runs, *options)
        apart = [
            sum(each) for each in zip(*(cost(quench, run, *options) for run in runs), strict=True)
        ]
    for label, (elapsed, busy) in (("one by one", apart), ("together", together)):
        print(f"{label:12}{elapsed:.1f} s, {busy:.1f} s of processor time")
    print(f"share       {together[0] / apart[0]:.1%}, {together[1] / apart[1]:.1%}")
    return 0 if together[1] / apart[1] <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
