"""Jobs E and F of jobs.py on a card, with the default 128 x 2048 tokens: time and memory.

Each run is made twice. The exit code is 1 if the two differ, or if memory exceeds the plan's.
"""

import argparse
import filecmp
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from checkpoint_job import write_synthetic
from jobs import JOBS, names

from support import BUILD, MIB, limits, tokens
from support.program import Quench


@contextmanager
def card_memory(card):
    """A list that gets the most bytes taken on the card, as nvidia-smi saw them."""
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=memory.used", "--format=csv,noheader"]
    before, peak = int(subprocess.check_output(query).split()[0]), []
    with tempfile.TemporaryFile() as log:
        watcher = subprocess.Popen([*query, "--loop-ms=100"], stdout=log)
        try:
            yield peak
        finally:
            watcher.terminate()
            watcher.wait()
        log.seek(0)
        peak.append((max(map(int, log.read().split()[::2]), default=before) - before) * MIB)


def measure(model, options, card, folder):
    """Prints a run's figures. Whether it repeats its bytes and keeps to its plan."""
    quench, outputs = Quench(folder / "runs.db"), [folder / "first", folder / "second"]
    options = [model, *options, "--device", f"cuda:{card}"]
    plan = quench.json("plan", *options)
    with card_memory(card) as taken:  # this run also checks the card and fills the page cache
        quench.convert(*options[:1], outputs[0], *options[1:])
    with limits.measured() as cost:
        report = quench.convert(*options[:1], outputs[1], *options[1:], launcher=cost.launcher)
    same = all(
        filecmp.cmp(shard, outputs[1] / shard.name, shallow=False)
        for shard in outputs[0].glob("*.safetensors")
    )
    phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in report["timings"].items())
    print(f"  seconds    {cost.seconds:.1f} (predicted {plan['seconds']:.1f}): {phases}")
    print(f"  RAM, MiB   {cost.peak_bytes // MIB} (predicted {plan['ram_peak_bytes'] // MIB})")
    print(f"  VRAM, MiB  {taken[0] // MIB} (predicted {plan['vram_peak_bytes'] // MIB})")
    print(f"  two runs   {'have the same bytes' if same else 'DIFFER'}", flush=True)
    within = cost.peak_bytes <= plan["ram_peak_bytes"] and taken[0] <= plan["vram_peak_bytes"]
    return same and within


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench run`.", allow_abbrev=False
    )
    parser.add_argument("jobs", nargs="+", choices=("E", "F"))
    parser.add_argument("--methods", type=names, default=["gptq", "best"])
    parser.add_argument("--card", type=int, default=0)
    parser.add_argument("--layers", type=int, help="in place of the job's")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--keep-model", type=Path, metavar="DIR", help="keep or reuse them here")
    arguments, extra_options = parser.parse_known_args()
    passed = True
    for job in (JOBS[name] for name in arguments.jobs):
        layers = arguments.layers or job.shape["num_hidden_layers"]
        rows = tokens.random_rows(
            arguments.samples, arguments.seq_len, vocabulary=job.shape["vocab_size"]
        )
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            model = (arguments.keep_model or Path(scratch)) / f"{job.model}-{layers}"
            if not model.exists():
                write_synthetic(
                    replace(job, shape=job.shape | {"num_hidden_layers": layers}), model
                )
            options = [*tokens.options(Path(scratch) / "rows.jsonl", rows), *extra_options]
            for method in arguments.methods:
                print(f"{job.model}, {layers} layers, {method}")
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    passed &= measure(
                        model, ["--method", method, *options], arguments.card, Path(folder)
                    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
