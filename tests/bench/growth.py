"""Time at ten times the samples, the layers and the experts, on random MoE models.

The exit code is 1 if time grows faster than size, or if a large run's forecast is off.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from support import BUILD, synthetic, tokens
from support.program import Quench

FACTOR, WINDOW = 10, 512
NOISE, FORECAST_ERROR = 0.15, 0.25
SHAPE = {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "head_dim": 128,
    "moe_intermediate_size": 512,
    "num_experts_per_tok": 4,
    "vocab_size": 4096,
}
USUAL = {"samples": 32, "layers": 1, "experts": 16}


def convert(size, options):
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        folder = Path(scratch)
        model = synthetic.write(
            folder / "model",
            "qwen3_moe",
            num_hidden_layers=size["layers"],
            num_experts=size["experts"],
            **SHAPE,
        )
        os.sync()  # or the run's first commit would wait for the model to reach the disk
        rows = tokens.random_rows(size["samples"], WINDOW, vocabulary=SHAPE["vocab_size"])
        calibration = tokens.options(folder / "rows.jsonl", rows)
        return Quench(folder / "runs.db").convert(model, folder / "out", *calibration, *options)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench run`.", allow_abbrev=False
    )
    parser.add_argument("--method", default="gptq")
    arguments, extra_options = parser.parse_known_args()
    options = ["--method", arguments.method, "--device", "cpu", *extra_options]
    usual, met = convert(USUAL, options)["seconds"], True
    print(f"{USUAL}: {usual:.1f} s")
    print("| Ten times the | Seconds | Over the usual | Over the forecast |\n|---|--:|--:|--:|")
    for what, count in USUAL.items():
        report = convert(USUAL | {what: FACTOR * count}, options)
        seconds = report["seconds"]
        growth, forecast = seconds / usual, seconds / report["predicted_seconds"]
        print(f"| {what} | {seconds:.1f} | {growth:.1f} | {forecast:.2f} |")
        met &= growth <= FACTOR * (1 + NOISE) and abs(1 / forecast - 1) <= FORECAST_ERROR
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
