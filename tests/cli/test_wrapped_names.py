"""Checkpoints saved from inside torch.compile, DDP, FSDP or PEFT have the wrapper in their names."""

import re
import shutil

import pytest

from support import checkpoint, synthetic
from support.checkpoint import Checkpoint


def in_layers(word):
    return lambda name: re.sub(r"(layers\.\d+\.)", rf"\1{word}", name)


def peft_wrapped(name):
    return "base_model.model." + name.replace("q_proj.", "q_proj.base_layer.")


WRAPPERS = {
    "compiled": lambda name: "_orig_mod." + name,
    "compiled layers": in_layers("_orig_mod."),
    "ddp": lambda name: "module." + name,
    "ddp and compiled": lambda name: "module._orig_mod.module." + name,
    "fsdp": lambda name: (
        "_fsdp_wrapped_module."
        + in_layers("_fsdp_wrapped_module._checkpoint_wrapped_module.")(name)
    ),
    "peft": peft_wrapped,
}


def renamed(source, folder, rename):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = Checkpoint(source)
    names = {rename(name): name for name in tensors}
    entries = {
        new: (tensors.entries[old]["dtype"], tensors.entries[old]["shape"])
        for new, old in names.items()
    }
    checkpoint.write(folder, entries, lambda new: tensors.stored(names[new]), shards=2)
    return folder


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_output_is_that_of_the_plain_model(quench, synthetic_model, tmp_path, wrapper):
    plain = synthetic_model("qwen3_moe")
    wrapped = renamed(plain, tmp_path / "wrapped", WRAPPERS[wrapper])
    for model, output in ((plain, "a"), (wrapped, "b")):
        quench.convert(model, tmp_path / output, "--method", "rtn")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()
    quench("verify", tmp_path / "b", "--reference", wrapped)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("model.layers.1.self_attn.q_proj.lora_A.default.weight", "lora_A.* merge_and_unload"),
        ("model.layers.0.self_attn.q_proj.a_scale", "a_scale.* merge_and_unload"),
        ("_orig_mod.lm_head.weight", "lm_head.weight is stored twice"),
    ],
)
def test_what_unwrapping_would_lose_is_refused(quench, tmp_path, extra, words):
    source = synthetic.write(tmp_path / "source", extra={extra: (8, 128)})
    model = renamed(
        source, tmp_path / "model", lambda name: name.replace("q_proj.w", "q_proj.base_layer.w")
    )
    assert re.search(words, quench("run", model, "-o", tmp_path / "out", code=2).stderr)
    assert not (tmp_path / "out").exists()
