"""How fast the workbench answers on the largest models, from their config.json alone.

It runs on a 200x60 pseudo-terminal. A time runs from the start of the process, or from writing a
key, until the bytes of the new prediction are read. The exit code is 1 if a target is missed.
"""

import argparse
import fcntl
import os
import select
import statistics
import struct
import sys
import tempfile
import termios
import time
from pathlib import Path

from support import SHARED, synthetic
from support.program import Quench

FIRST_SCREEN_MS, KEY_MS, IDLE_SECONDS, STARTS = 300, 30, 3, 5
MORE, LESS = b"output +", b"output -"  # they differ in colour, so each is sent whole

# Keys that prepare, then two keys that undo each other, with what each must bring.
EDITS = {
    "bits of one layer": (":search layers.40.mlp.experts\r:back\rh", [("+", MORE), ("-", LESS)]),
    "bits of a role in all layers": ("v", [("+", MORE), ("-", LESS)]),
    "bits of a rectangle in the map": (":view map\r:select 10-59\rG", [("+", MORE), ("-", LESS)]),
    "moving in the map": (":back\rg", [("G", b"embedding"), ("g", b"layer")]),
    "undo and redo": ("1+u", [("U", MORE), ("u", LESS)]),
    "typing a rule": ("a" + r"re:.*experts\.\d+\.=W8A1", [("6", MORE), ("\x7f", LESS)]),
}


class Workbench:
    def __init__(self, quench, *arguments):
        self.terminal, other_end = os.openpty()
        fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
        self.began = time.perf_counter()
        self.process = quench.start(
            *arguments,
            env={"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "NO_COLOR": ""},
            **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
        )
        os.close(other_end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.terminal)

    def milliseconds_until(self, wanted):
        seen = b""
        while wanted not in seen:
            assert select.select([self.terminal], [], [], 60)[0], f"no {wanted} in {seen[-2000:]}"
            seen += os.read(self.terminal, 1 << 16)
        return 1000 * (time.perf_counter() - self.began)

    def send(self, keys):
        self.began = time.perf_counter()
        os.write(self.terminal, keys.encode())

    def settle(self, seconds):
        """Reads what comes for so long, and then until the screen's thread sleeps."""
        deadline = time.perf_counter() + seconds
        status = Path(f"/proc/{self.process.pid}/status")
        while time.perf_counter() < deadline or "(sleeping)" not in status.read_text():
            assert self.process.poll() is None, "the workbench has ended"
            if select.select([self.terminal], [], [], 0.01)[0]:
                os.read(self.terminal, 1 << 16)

    def cpu_milliseconds(self, thread="*"):
        files = Path(f"/proc/{self.process.pid}/task").glob(f"{thread}/schedstat")
        return sum(int(file.read_text().split()[0]) for file in files) / 1e6


def time_keys(bench, preparation, strokes, repeats):
    """Wall times, and the mean CPU time of the screen's thread."""
    bench.send(preparation)
    bench.settle(1)
    before, times = bench.cpu_milliseconds(bench.process.pid), []
    for key, wanted in strokes * repeats:
        bench.send(key)
        times.append(bench.milliseconds_until(wanted))
        bench.settle(0.05)
    return times, (bench.cpu_milliseconds(bench.process.pid) - before) / len(times)


def report(model, what, times, cpu, target):
    median = statistics.median(times)
    print(f"| {model.name} | {what} | {median:.1f} | {max(times):.1f} | {cpu:.1f} | {target} |")
    return median <= target


def first_screen(quench, model, options):
    times, cpu = [], []
    for _ in range(STARTS):
        with Workbench(quench, model, *options) as bench:
            times.append(bench.milliseconds_until(b" bits"))
            cpu.append(bench.cpu_milliseconds(bench.process.pid))
    return report(model, "first screen", times, statistics.mean(cpu), FIRST_SCREEN_MS)


def edits(bench, model, suffix, repeats):
    met = True
    for what, (preparation, strokes) in EDITS.items():
        met &= report(
            model, what + suffix, *time_keys(bench, preparation, strokes, repeats), KEY_MS
        )
    return met


def idle(bench, model):
    bench.settle(1)
    before = bench.cpu_milliseconds()
    bench.settle(IDLE_SECONDS)
    used = bench.cpu_milliseconds() - before
    print(f"| {model.name} | {IDLE_SECONDS} s idle | | | {used:.1f} | 0 |")
    return used == 0


def measure(model, folder, converted, repeats):
    options = ["--recipe", "experts-only"]
    quench = Quench(folder / "idle.db")
    met = first_screen(quench, model, options)
    with Workbench(quench, model, *options) as bench:
        bench.milliseconds_until(b" bits")
        met &= edits(bench, model, "", repeats) & idle(bench, model)

    # The run is of a model that has weights, on every core of the workbench's own process.
    quench = Quench(folder / "busy.db")
    quench("run", converted, "-o", folder / "out", "--samples", 64, "--seq-len", 2048, "--queue")
    with Workbench(quench, model, *options) as bench:
        bench.milliseconds_until(b" bits")
        bench.send(":resume 1\r1")
        met &= edits(bench, model, ", during a run", repeats)
        assert quench.json("show", 1)["status"] == "running", "the run ended too soon"
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    configs = [SHARED / "configs" / name for name in ("DeepSeek-V3", "GLM-4.6")]
    parser.add_argument("models", nargs="*", type=Path, default=configs, help="MoE model folders")
    parser.add_argument("--repeats", type=int, default=15, help="of each pair of keys")
    arguments = parser.parse_args()
    for model in arguments.models:
        if not (model / "config.json").exists():
            parser.error(f"{model} has no config.json; name folders that do")
    print("| Model | What | Median, ms | Worst, ms | CPU, ms | Target, ms |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        widths = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
        converted = synthetic.write(Path(scratch) / "model", **widths)
        met = [
            measure(model, Path(tempfile.mkdtemp(dir=scratch)), converted, arguments.repeats)
            for model in arguments.models
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
