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
    config = transformers.AutoConfig.from_pretrained(folder)
    quantization = getattr(config, "quantization_config", {})
    if quantization.get("quant_method") == "gptq":
        quantization["backend"] = "gptq_torch"  # its own choice on a CPU takes fewer schemes
    kind = getattr(transformers, config.architectures[0], transformers.AutoModelForImageTextToText)
    model, report = kind.from_pretrained(
        folder, config=config, dtype=torch.bfloat16, device_map="cpu", output_loading_info=True
    )
    if report["missing_keys"]:
        return None, [f"{name} is not loaded" for name in sorted(report["missing_keys"])]
    for each in model.modules():
        each.quantization_enabled = False  # of inputs and caches, which would hide small faults
    with torch.no_grad():
        logits = model(TOKENS, use_cache=False).logits[0].float().numpy()
    packed = {name: each for name, each in model.named_modules() if hasattr(each, "g_idx")}
    return logits, [
        f"{name} is read at the wrong width"
        for name, each in packed.items()
        if 32 * len(each.qweight) != each.bits * each.in_features
    ]


def load(folder):
    """The numbers of the formats that it loads through GPTQModel are left to that one's tests."""
    logits, faults = run(folder)
    groups = Checkpoint(folder).config.get("quantization_config", {}).get("config_groups")
    if faults or not groups:
        return faults
    with tempfile.TemporaryDirectory() as scratch:
        wanted, _ = run(peer.write_unpacked(folder, Path(scratch) / "decoded"))
    distance = peer.typical_distance(logits, wanted)
    return [] if distance < 0.05 else [f"the logits are off by {distance:.2f}"]


worker.serve(load)
