"""GPTQ on one full-size MoE layer of GLM-4.6, with random weights, inside a real memory limit.

The checkpoint and the output take 11 GB of disk. The exit code is 1 if the run broke its budget.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from support import BUILD, MIB, limits, synthetic, tokens
from support.program import Quench

GLM_4_6_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "hidden_size": 5120,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "num_experts_per_tok": 8,
    "vocab_size": 16384,  # a ninth of the real one: enough for varied routing
}


def convert(model, folder, arguments, extra_options):
    """The plan, the run's report and its cost."""
    quench, budget = Quench(folder / "runs.db"), arguments.max_ram_mib * MIB
    rows = tokens.random_rows(
        arguments.samples, arguments.seq_len, vocabulary=GLM_4_6_LAYER["vocab_size"]
    )
    job = [model, "--recipe", "experts-only", "--scheme", "W4A16", "--method", "gptq"]
    job += [*tokens.options(folder / "rows.jsonl", rows), "--max-ram", budget, "--device", "cpu"]
    job += extra_options
    plan = quench.json("plan", *job)
    with limits.memory_limit(budget) as confined, limits.measured() as cost:
        launcher = [*confined, *cost.launcher]
        report = quench.watch("run", *job, "-o", folder / "out", "--no-reuse", launcher=launcher)
    return plan, report, cost


def print_results(plan, report, cost):
    experts = [module for module in report["modules"] if module["name"].endswith("down_proj")]
    counts = [expert["tokens"] for expert in experts]
    error = statistics.mean(module["error"] for module in report["modules"])
    print(f"{len(experts)} experts, {min(counts)} to {max(counts)} tokens each")
    print(f"mean error    {error:.4f}")
    print(f"seconds       {cost.seconds:.0f} (predicted {plan['seconds']:.0f})")
    print(f"peak RAM      {cost.peak_bytes // MIB} MiB (predicted {plan['ram_peak_bytes'] // MIB})")
    print(f"Hessians      {plan['hessian_peak_bytes'] // MIB} MiB")


def main():
    parser = limits.budget_parser(__doc__)
    parser.add_argument(
        "--shrink", type=int, choices=(1, 2, 4), default=1, help="divide widths and experts"
    )
    parser.add_argument("--keep-model", type=Path, metavar="DIR", help="keep or reuse it here")
    arguments, extra_options = parser.parse_known_args()

    shape = dict(GLM_4_6_LAYER)
    for key in ("hidden_size", "num_attention_heads", "moe_intermediate_size", "n_routed_experts"):
        shape[key] //= arguments.shrink
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        model = (arguments.keep_model or Path(folder)) / f"glm-4.6-layer-{arguments.shrink}"
        if not model.exists():
            print(f"writing {model}", file=sys.stderr)
            synthetic.write(model, "glm4_moe", shards=4, **shape)
        plan, report, cost = convert(model, Path(folder), arguments, extra_options)
    print_results(plan, report, cost)
    return 0 if cost.peak_bytes <= arguments.max_ram_mib * MIB else 1


if __name__ == "__main__":
    sys.exit(main())
