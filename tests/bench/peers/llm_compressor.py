"""GPTQ by llm-compressor, symmetric, as its users run it.

usage: llm_compressor.py MODEL ROWS.jsonl OUTPUT BITS GROUP_SIZE [PRESET]

A preset, such as NVFP4, takes the place of those integers.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM


def main(model_folder, rows_path, output, bits, group_size, preset=None):
    rows = [json.loads(line)["input_ids"] for line in Path(rows_path).read_text().splitlines()]
    # Without bf16 instructions, PyTorch is much faster in fp32.
    has_bf16 = torch.cuda.is_available() or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    weights = {
        "num_bits": int(bits),
        "symmetric": True,
        "strategy": "group",
        "group_size": int(group_size),
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype),
        recipe=GPTQModifier(
            **({"scheme": preset, "targets": "Linear"} if preset else {"config_groups": groups}),
            ignore=["lm_head", r"re:.*\.router(\.layer)?$", r"re:.*\.mlp\.gate$"],
        ),
        dataset=Dataset.from_dict(
            {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        ),
        num_calibration_samples=len(rows),
        max_seq_length=len(rows[0]),
        shuffle_calibration_samples=False,
        batch_size=4,
        output_dir=output,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
