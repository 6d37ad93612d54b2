"""One random linear-attention layer of Qwen3.5-27B's shape: its forward pass beside transformers'.

Both run on one thread and are timed by its CPU time; quench's includes reading the weights.
The exit code is 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import BUILD, needs, tokens

MOST_SHARE, LEAST_SPEEDUP = 0.15, 1.5
SHAPE = {
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "vocab_size": 256,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def transformers_seconds(model, rows):
    torch = needs.module("torch")
    with torch.no_grad():
        model(torch.tensor(rows)[:1, :64], use_cache=False)  # warms up
        start = time.process_time()
        for row in rows:
            model(torch.tensor([row]), use_cache=False)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4, help="of 2048 tokens")
    rows = tokens.random_rows(parser.parse_args().samples, 2048)
    torch, transformers = needs.module("torch"), needs.module("transformers")
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        model.save_pretrained(name)
        ids = tokens.write_rows(Path(name) / "ids.jsonl", rows)
        printed = subprocess.check_output([BUILD / "tests/bench/forward", name, ids], text=True)
    ours, in_delta_rule = map(float, printed.split())
    dtype = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
    theirs = transformers_seconds(model.model.to(getattr(torch, dtype)), rows)
    share, speedup = in_delta_rule / ours, theirs / ours
    print(f"quench: {ours:.2f} s, {share:.1%} in the delta rule (target {MOST_SHARE:.0%})")
    print(f"transformers {transformers.__version__} in {dtype}: {theirs:.2f} s")
    print(f"{speedup:.2f} times as fast (target {LEAST_SPEEDUP})")
    return share > MOST_SHARE or speedup < LEAST_SPEEDUP


if __name__ == "__main__":
    sys.exit(main())
