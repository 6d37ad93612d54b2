"""PEFT adapters: made by PEFT itself, or by hand where no torch is needed."""

import json

import numpy as np

from support import checkpoint, needs, peer
from support.checkpoint import Checkpoint

PREFIX = "base_model.model."
WEIGHTS = "adapter_model.safetensors"


def trained(model, folder, dtype="float32", vocabulary=None, **config):
    """Saves an adapter in which everything trainable has moved, and returns PEFT's model."""
    torch, peft = needs.module("torch"), needs.module("peft")
    torch.manual_seed(1)
    settings = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear", **config}
    base = peer.load(model, dtype)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    wrapped = peft.get_peft_model(base, peft.LoraConfig(**settings))
    with torch.no_grad():
        for tensor in wrapped.parameters():
            if tensor.requires_grad:
                tensor += 0.05 * torch.randn(tensor.shape)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **config}))
    entries = {PREFIX + name: ("F32", values.shape) for name, values in tensors.items()}
    checkpoint.write_shard(
        folder / WEIGHTS, entries, lambda name: tensors[name.removeprefix(PREFIX)].astype("<f4")
    )
    return folder


def random_factors(model, rank=4, seed=0, suffix="_proj"):
    generator, tensors = np.random.default_rng(seed), {}
    for name, entry in Checkpoint(model).entries.items():
        if name.endswith(f"{suffix}.weight"):
            stem, (rows, columns) = name.removesuffix(".weight"), entry["shape"]
            tensors[f"{stem}.lora_A.weight"] = 0.1 * generator.standard_normal((rank, columns))
            tensors[f"{stem}.lora_B.weight"] = 0.1 * generator.standard_normal((rows, rank))
    return tensors


def random(model, folder, rank=4, seed=0):
    return write(folder, random_factors(model, rank, seed), r=rank, lora_alpha=2 * rank)


def products(folder):
    """{module: B A}"""
    stored, suffix = Checkpoint(folder), ".lora_A.weight"
    stems = [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]
    return {
        stem.removeprefix(PREFIX): stored[f"{stem}.lora_B.weight"] @ stored[stem + suffix]
        for stem in stems
    }
