"""The jobs of jobs.py that write checkpoint folders, beside the Python quantizers."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import floors
import numpy as np
from figures import Outcome, judge, once, print_table

import support
from support import SHARED, limits, needs, peer, synthetic, tokens
from support.program import Quench

WINDOW = 512
SCRIPTS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Peer:
    """Its script takes MODEL ROWS OUTPUT BITS GROUP_SIZE, and then `arguments`."""

    script: str
    decode: Callable  # (output, destination), to a plain checkpoint
    arguments: tuple = ()
    environment: str | None = None  # one of its own, as in make-environment.sh


@dataclass(frozen=True)
class Job:
    model: str  # a hub id; with `shape`, the name of a config in the reference data
    samples: int
    group_size: int
    methods: tuple
    peers: tuple
    targets: tuple = ()
    options: tuple = ()
    decode: Callable = peer.write_unpacked
    preset: str | None = None  # of compressed-tensors, in place of integers; scored as it is served
    shape: dict = field(default_factory=dict)  # changes to the config of a model of random weights
    floor_factor: float | None = None  # the most that a `gptq` run may take of its floors' sum


def write_synthetic(job, folder):
    config = json.loads((SHARED / "configs" / job.model / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= {"bos_token_id": 0, "eos_token_id": 1, **job.shape}
    synthetic.write(folder, config.pop("model_type"), **config)
    os.sync()  # or the run's first commit would wait for the model to reach the disk
    return folder


class Bench:
    """What the peers make goes to `kept`, and is reused if it is found there."""

    def __init__(self, job, bits, domains, folder, kept):
        self.job, self.bits, self.folder, self.kept = job, bits, folder, kept
        if job.shape:
            self.model, self.domains = write_synthetic(job, folder / "model"), {}
            self.rows = tokens.random_rows(job.samples, WINDOW, vocabulary=job.shape["vocab_size"])
            return
        self.model = support.model_folder(job.model)
        valid = (SHARED / "data" / "wiki.valid.raw").read_text()
        self.rows = tokens.text_rows(self.model, valid, job.samples, WINDOW)
        self.domains = {
            key: tokens.text_rows(self.model, text, windows, WINDOW)
            for key, (text, windows) in domains.items()
            if windows
        }

    def reference_logits(self, key, rows):
        path = self.kept / f"{key}-{len(rows)}.npy"
        if not path.exists():
            np.save(self.folder / "logits.npy", peer.logits(peer.load(self.model), rows))
            shutil.move(self.folder / "logits.npy", path)
        return np.load(path, mmap_mode="r").reshape(len(rows), WINDOW, -1)

    def score(self, output, decode, outcome):
        if not self.domains:
            return outcome
        print(f"scoring {output.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=self.folder) as decoded:
            if self.job.preset:
                model = peer.load_rounding(output)
            else:
                model = peer.load(decode(output, Path(decoded) / "model"))
            scores = {
                key: peer.divergence(model, self.reference_logits(key, rows), rows)
                for key, rows in self.domains.items()
            }
        return replace(outcome, **scores)

    def run_quench(self, method, extra_options):
        """The outcome, and the run's report."""
        output = self.folder / f"quench-{method}"
        scheme = self.job.preset or f"W{self.bits}A16-g{self.job.group_size}"
        options = ["--method", method, "--scheme", scheme]
        options += [*self.job.options, *tokens.options(self.folder / "rows.jsonl", self.rows)]
        options += ["--no-reuse", "--device", "cpu", *extra_options]
        with limits.measured() as cost:
            report = Quench(self.folder / "runs.db").watch(
                "run", self.model, "-o", output, *options, launcher=cost.launcher
            )
        return self.score(output, self.job.decode, Outcome.of(cost)), report

    def run_peer(self, name, tool):
        folder = self.kept / f"{name}-{self.bits}-bits"

        def convert():
            python = needs.python_for(tool.environment) if tool.environment else sys.executable
            shutil.rmtree(folder / "output", ignore_errors=True)
            command = [python, "-P", SCRIPTS / f"{tool.script}.py", self.model]
            command += [tokens.write_rows(folder / "rows.jsonl", self.rows), folder / "output"]
            command += [str(self.bits), str(self.job.group_size), *tool.arguments]
            command += [self.job.preset] if self.job.preset else []
            with limits.measured() as cost:
                subprocess.run(
                    [*cost.launcher, *command], stdout=sys.stderr, cwd=folder, check=True
                )
            return Outcome.of(cost)

        folder.mkdir(exist_ok=True)
        cost = once(folder / "cost.json", convert)
        scored = "-".join(["scored", *(str(len(rows)) for rows in self.domains.values())])
        return once(
            folder / f"{scored}.json", lambda: self.score(folder / "output", tool.decode, cost)
        )


def run_job(name, job, peers, arguments, extra_options, domains, folder):
    """`domains` is {figure: (text, windows)}. Whether no target was missed."""
    job = replace(job, model=arguments.model or job.model, samples=arguments.samples or job.samples)
    kept = (arguments.keep_peer or folder).resolve()
    kept /= f"{name}-{Path(job.model).name}-{job.samples}"
    kept.mkdir(parents=True, exist_ok=True)
    bench = Bench(job, arguments.bits, domains, folder, kept)
    outcomes, reports = {}, {}
    for method in job.methods if arguments.methods is None else arguments.methods:
        outcomes[f"quench {method}"], reports[method] = bench.run_quench(method, extra_options)
    for tool in job.peers if arguments.peers is None else arguments.peers:
        outcomes[tool] = bench.run_peer(tool, peers[tool])

    print(
        f"\nJob {name}: {job.model}, {job.preset or f'{arguments.bits} bits'} in groups of"
        f" {job.group_size},"
        f" {job.samples} x {WINDOW} tokens, {len(os.sched_getaffinity(0))} cores"
    )
    print_table(outcomes)
    met = judge(outcomes, job.targets if arguments.bits == 4 else ())
    for method, report in reports.items():
        print(
            f"{method} took {report['seconds'] / report['predicted_seconds']:.2f} of its forecast"
        )
    if "gptq" in reports:
        ratio = floors.print_phases(bench.model, job.samples, WINDOW, reports["gptq"])
        if job.floor_factor:
            met &= ratio <= job.floor_factor
            verdict = "met" if ratio <= job.floor_factor else "MISSED"
            print(f"the target of {job.floor_factor} times the floors is {verdict}")
    return met
