"""transformers runs on the CPU, so it is judged by its logits."""

import tempfile
from pathlib import Path

import torch
import transformers
import worker

from support import peer
from support.checkpoint import Checkpoint

TOKENS = torch.arange(3, 35)[None]


def run(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cpu", output_loading_info=True
    )
    if report["missing_keys"]:
        return None, [f"{name} is not loaded" for name in sorted(report["missing_keys"])]
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits[0].float().numpy(), []


def load(folder):
    """The numbers of the formats that it loads through GPTQModel are left to that one's tests."""
    logits, faults = run(folder)
    groups = Checkpoint(folder).config.get("quantization_config", {}).get("config_groups")
    if faults or not groups:
        return faults
    with tempfile.TemporaryDirectory() as scratch:
        wanted, _ = run(peer.write_unpacked(folder, Path(scratch) / "decoded"))
    limit = 0.2 if any(group["input_activations"] for group in groups.values()) else 0.05
    distance = peer.typical_distance(logits, wanted)
    return [] if distance < limit else [f"the logits are off by {distance:.2f}"]


worker.serve(load)
