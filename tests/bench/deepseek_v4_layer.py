"""`best` to IQ2_XS on one full-width layer of DeepSeek V4, inside a real memory limit.

The weights are random, in the released FP4 and FP8. The run is frozen among the experts, and its
files are set aside: they are what a kill at that moment leaves. Once it has finished, they are put
back and resumed. The exit code is 1 if either broke its budget, or their outputs differ.
"""

import hashlib
import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from support import BUILD, MIB, faults, limits, released, tokens
from support.program import Quench

# DeepSeek-V4-Flash's sizes, in a layer that has entries, an indexer and a learned router.
LAYER = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 1,
    "num_hash_layers": 0,
    "compress_ratios": [4],
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "moe_intermediate_size": 2048,
    "hc_mult": 4,
    "vocab_size": released.VOCABULARY,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
SNAPSHOTS = "rename *state*"  # the first is behind attention, and the next ones behind an expert


def convert(quench, budget, *arguments, env=None):
    """The output's digest, and the cost of making it."""
    with limits.memory_limit(budget) as confined, limits.measured() as cost:
        report = quench.watch(*arguments, launcher=[*confined, *cost.launcher], env=env)
    with open(report["output"], "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), cost


def await_frozen(work, running):
    """The id of the stopped process that writes in that folder."""
    while not running.done():
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # it has ended
                state = (process / "stat").read_text().rpartition(")")[2].split()[0]
                if state == "T" and bytes(work) in (process / "cmdline").read_bytes():
                    return int(process.name)
        time.sleep(1)
    running.result()
    raise AssertionError("the run ended before its third snapshot")


def copy(source, target):
    """A snapshot is large, and never changes."""
    return (os.link if Path(source).name.startswith("state") else shutil.copy2)(source, target)


def run_and_resume(quench, job, work, budget):
    freeze = faults.signal_at(SNAPSHOTS, 3, signal.SIGSTOP)
    arguments = ["run", *job, "-o", work / "out.gguf", "--no-reuse"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(convert, quench, budget, *arguments, env=freeze)
        process = await_frozen(work, running)
        try:
            aside = shutil.copytree(work, work.with_name("aside"), copy_function=copy)
        finally:
            os.kill(process, signal.SIGCONT)
        unbroken = running.result()
    shutil.rmtree(work)
    aside.rename(work)
    return unbroken, convert(quench, budget, "resume")


def main():
    parser = limits.budget_parser(__doc__)
    parser.add_argument("--experts", type=int, default=2, help="at least 2; the release has 256")
    arguments, extra_options = parser.parse_known_args()
    budget = arguments.max_ram_mib * MIB
    experts = {"n_routed_experts": arguments.experts}
    experts["num_experts_per_tok"] = min(6, arguments.experts // 2)
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        folder, work = Path(name), Path(name) / "work"
        work.mkdir()
        quench = Quench(work / "runs.db")
        rows = tokens.random_rows(arguments.samples, arguments.seq_len)
        job = [released.write(folder / "model", "deepseek_v4", **LAYER, **experts)]
        job += ["--format", "gguf", "--scheme", "IQ2_XS", "--method", "best", "--device", "cpu"]
        job += [*tokens.options(folder / "rows.jsonl", rows), "--max-ram", budget, *extra_options]
        plan = quench.json("plan", *job)
        print(
            f"predicted  {plan['ram_peak_bytes'] // MIB} MiB, {plan['seconds']:.0f} s", flush=True
        )
        results = run_and_resume(quench, job, work, budget)
    for name, (digest, cost) in zip(("unbroken", "resumed"), results, strict=True):
        print(f"{name:10} {cost.peak_bytes // MIB} MiB, {cost.cpu_seconds:.0f} s of CPU, {digest}")
    fitted = all(cost.peak_bytes <= budget for _, cost in results)
    return 0 if fitted and results[0][0] == results[1][0] else 1


if __name__ == "__main__":
    sys.exit(main())
