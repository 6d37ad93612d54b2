"""Launchers, which go in front of a command to measure it or to confine it."""

import argparse
import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


@dataclass
class Cost:
    launcher: list
    seconds: float = 0
    peak_bytes: int = 0
    cpu_seconds: float = 0


@contextmanager
def measured():
    """The cost of the whole process that `launcher` starts, filled in when the block ends."""
    # A child's ru_maxrss starts from its parent's size, so the parent must be a small one.
    with tempfile.NamedTemporaryFile("r") as figures:
        cost = Cost(["time", "--format=%U %S %e %M", f"--output={figures.name}"])
        yield cost
        user, system, seconds, kibibytes = figures.read().split()[-4:]
        cost.cpu_seconds = float(user) + float(system)
        cost.seconds, cost.peak_bytes = float(seconds), int(kibibytes) * 1024


def budget_parser(description):
    """For a benchmark that converts inside a memory limit. What it does not know goes to `run`."""
    parser = argparse.ArgumentParser(
        description=description, epilog="Other options go to `quench run`.", allow_abbrev=False
    )
    parser.add_argument("--max-ram-mib", type=int, default=2048, help="the budget and the limit")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=1024)
    return parser


def capped(memory, cpu_seconds):
    """A launcher under which allocations fail past `memory` bytes, and a long run is killed."""
    if os.environ.get("QUENCH_SANITIZED"):  # shadow memory takes terabytes of addresses
        return []
    return ["prlimit", f"--data={memory}", f"--cpu={cpu_seconds}"]


def own_memory_cgroup_v1():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            # A container may see its own cgroup as the root.
            nested = CGROUPS / "memory" / path.lstrip("/")
            return nested if nested.is_dir() else CGROUPS / "memory"
    return None


def scope_launcher(limit):
    """In cgroup v2 a group with processes cannot limit its children, so systemd makes one."""
    user = ["--user"] if os.geteuid() else []
    properties = [f"--property=MemoryMax={limit}", "--property=MemorySwapMax=0"]
    # systemd carries on without the limit where the memory controller is not delegated.
    own_limit = f"{CGROUPS}$(sed -n s/^0:://p /proc/self/cgroup)/memory.max"
    checked = f'grep -q "^[0-9]" "{own_limit}" && exec "$@"; echo no memory limit holds >&2; exit 1'
    return ["systemd-run", *user, "--scope", "--quiet", *properties, "sh", "-c", checked, "sh"]


@contextmanager
def memory_limit(limit):
    """A launcher for a new cgroup of `limit` bytes, page cache included, that does not swap."""
    parent = own_memory_cgroup_v1()
    if parent is None:
        yield scope_launcher(limit)
        return
    group = parent / f"quench-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()
