"""Checkpoints as trainers leave them: wrappers in the tensors' names, and further weight files."""

import re

import pytest

from support import synthetic
from support.checkpoint import edit_config, renamed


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


def test_without_an_index_other_weight_files_are_not_taken_for_shards(quench, tmp_path):
    model = synthetic.write(tmp_path / "model", shards=2)
    (model / "model.safetensors.index.json").unlink()
    count = quench.json("inspect", model)["tensor_count"]
    other = renamed(model, tmp_path / "other", lambda name: "state." + name, shards=1)
    (other / "model.safetensors").rename(model / "optimizer.safetensors")
    assert quench.json("inspect", model)["tensor_count"] == count
    (model / "optimizer.safetensors").rename(model / "consolidated.safetensors")
    assert "consolidated.safetensors" in quench("inspect", model, code=2).stderr


def test_a_config_that_names_its_own_weights_is_refused(quench, tmp_path):
    model = synthetic.write(tmp_path / "model")
    edit_config(model, transformers_weights="tuned.safetensors")
    assert "tuned.safetensors" in quench("inspect", model, code=2).stderr
