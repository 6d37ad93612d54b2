"""Opening models: every family, config.json alone, and sources that are damaged or refused."""

import json
import math
import os
import shutil
import struct

import numpy as np
import pytest

from support import checkpoint, needs, synthetic, tiny
from support.checkpoint import Checkpoint

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tmp_path):
    return synthetic.write(tmp_path / "model", shards=2)


def shapes(report):
    return {tensor["name"]: tensor["shape"] for tensor in report["tensors"]}


def stored_shapes(folder):
    return {name: entry["shape"] for name, entry in Checkpoint(folder).entries.items()}


@pytest.mark.parametrize("family", [*tiny.DENSE, *tiny.MOE, *tiny.DATA_FREE])
def test_family(quench, tiny_model, tmp_path, family):
    folder = tiny_model(family)
    stored = stored_shapes(folder)
    report = quench.json("inspect", folder, "--tensors")
    assert shapes(report) == stored
    assert report["parameters"] == sum(map(math.prod, stored.values()))
    assert report["bytes"] == Checkpoint(folder).data_bytes
    assert report["layer_count"] == 2
    assert bool(report["expert_count"]) == (family not in tiny.DENSE)
    assert (report["no_forward"] is None) == (family not in tiny.DATA_FREE)

    shutil.copy(folder / "config.json", tmp_path)
    if family in tiny.DATA_FREE:
        assert family in quench.json("inspect", tmp_path, code=2)["error"]
        return
    checkpoint.edit_config(tmp_path, num_nextn_predict_layers=0)  # transformers saves no MTP layer
    derived = quench.json("inspect", tmp_path, "--tensors")
    assert not derived["has_weights"]
    assert shapes(derived) == stored


def test_gemma3_inside_its_multimodal_wrapper(quench, tmp_path):
    transformers = needs.module("transformers")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**tiny.COMMON, **tiny.DENSE["gemma3"], "tie_word_embeddings": True},
        vision_config={**vision, "num_hidden_layers": 6, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    wrapper = transformers.Gemma3ForConditionalGeneration(config)
    for original in (True, False):
        wrapper.save_pretrained(tmp_path / str(original), save_original_format=original)
        report = quench.json("inspect", tmp_path / str(original))
        assert report["no_forward"] is None
        assert (report["layer_count"], report["parameters"]) == (2, wrapper.num_parameters())


def test_prediction_layers_are_derived_and_not_counted(quench, synthetic_model, tmp_path):
    folder = synthetic_model("glm4_moe", num_nextn_predict_layers=1)
    shutil.copy(folder / "config.json", tmp_path)
    derived = quench.json("inspect", tmp_path, "--tensors")
    assert shapes(derived) == stored_shapes(folder)
    without = quench.json("inspect", synthetic_model("glm4_moe"))
    assert derived["parameters"] == without["parameters"]


def test_a_stored_copy_of_a_tied_head_counts_once(quench, model):
    untied = quench.json("inspect", model)["parameters"]
    checkpoint.edit_config(model, tie_word_embeddings=True)
    assert quench.json("inspect", model)["parameters"] == untied - 256 * 128


def test_statistics(quench, model):
    name = "model.layers.1.mlp.up_proj"
    source = Checkpoint(model)
    weights = source[f"{name}.weight"]
    weights[3, 5] = np.nan
    source[f"{name}.weight"] = weights
    (stats,) = quench.json("inspect", model, "--stats", name)["stats"]
    finite = weights[np.isfinite(weights)].astype(np.float64)
    kurtosis = np.mean((finite - finite.mean()) ** 4) / finite.var() ** 2
    assert (stats["count"], stats["non_finite"]) == (weights.size, 1)
    assert [stats[key] for key in ("min", "max", "mean", "deviation", "kurtosis")] == pytest.approx(
        [finite.min(), finite.max(), finite.mean(), finite.std(), kurtosis], rel=1e-4
    )
    assert stats["histogram"] == pytest.approx(np.histogram(finite, 64)[0].tolist(), abs=8)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
    ],
)
def test_what_the_forward_pass_lacks_is_named(quench, model, changes, word):
    checkpoint.edit_config(model, **changes)
    report = quench.json("inspect", model)
    assert word in report["no_forward"]
    assert report["module_count"] == 16


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 512}, ["gate_proj", "256 x 128", "512 x 128"]),
        ({"num_hidden_layers": 3}, ["lacks model.layers.2."]),
        ({"attention_bias": True}, ["q_proj.bias"]),
        ({"hidden_size": "128"}, ["hidden_size"]),
        ({"hidden_size": None}, ["hidden_size"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"rms_norm_eps": -1}, ["rms_norm_eps"]),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ["low_freq_factor"]),
        ({"model_type": None}, ["model_type"]),
        ({"quantization_config": {"quant_method": "quark"}}, ["is quantized", "quark"]),
    ],
)
def test_a_bad_config_is_refused(quench, model, changes, words):
    checkpoint.edit_config(model, **changes)
    message = quench.json("inspect", model, code=2)["error"]
    assert all(word in message for word in words), message


def edit_header(model, **changes):
    """Changes the entry of the first shard's second tensor."""
    data = (model / FIRST).read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    list(header.values())[2].update(changes)
    text = json.dumps(header).encode()
    (model / FIRST).write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


def edit_index(model, name, shard):
    index = json.loads((model / INDEX).read_text())
    index["weight_map"][name] = shard
    (model / INDEX).write_text(json.dumps(index))


def remove(model, *names):
    for name in names:
        (model / name).unlink()


def leave_pickles(model):
    (model / FIRST).rename(model / "pytorch_model.bin")
    remove(model, SECOND, INDEX)


DAMAGE = {
    "cut data": (lambda m: os.truncate(m / SECOND, 9000), [SECOND, "truncated"]),
    "cut header": (lambda m: os.truncate(m / SECOND, 100), [SECOND, "truncated"]),
    "empty": (lambda m: os.truncate(m / SECOND, 0), [SECOND, "truncated"]),
    "web page": (lambda m: (m / FIRST).write_text("<!DOCTYPE html>"), ["web page"]),
    "pointer": (lambda m: (m / FIRST).write_text("version https://git-lfs.github"), ["Git LFS"]),
    "missing": (lambda m: remove(m, SECOND), [SECOND, "missing"]),
    "missing with index": (lambda m: remove(m, SECOND, INDEX), ["1 of the 2"]),
    "no config": (lambda m: remove(m, "config.json"), ["config.json"]),
    "pickles": (leave_pickles, ["pytorch_model.bin", "safetensors"]),
    "stale index": (lambda m: edit_index(m, "gone.weight", FIRST), ["gone.weight", FIRST]),
    "index leaves": (lambda m: edit_index(m, "x", f"../model/{FIRST}"), ["inside the model's"]),
    "wrong shape": (lambda m: edit_header(m, shape=[127]), ["does not match"]),
    "overflow": (lambda m: edit_header(m, shape=[128, 2**32, 2**32 + 1]), ["does not match"]),
    "negative": (lambda m: edit_header(m, data_offsets=[-256, 0]), ["data_offsets"]),
    "overlap": (lambda m: edit_header(m, data_offsets=[0, 256]), ["overlap"]),
    "strange type": (lambda m: edit_header(m, dtype="F4"), ["F4"]),
    "integers": (lambda m: edit_header(m, dtype="I16"), ["is quantized", "I16"]),
    "bare fp8": (lambda m: edit_header(m, dtype="F8_E4M3", shape=[2, 128]), ["holds F8_E4M3"]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_source_is_refused(quench, model, damage):
    spoil, words = DAMAGE[damage]
    spoil(model)
    message = quench.json("inspect", model, code=2)["error"]
    assert all(word in message for word in words), message


def test_shards_need_no_index(quench, model):
    expected = quench.json("inspect", model, "--tensors")
    remove(model, INDEX)
    assert quench.json("inspect", model, "--tensors") == expected


def test_a_path_that_is_no_model(quench, model):
    assert "not a folder" in quench.json("inspect", model / FIRST, code=2)["error"]
    assert "owner/name" in quench.json("inspect", model / "absent", code=2)["error"]


def test_transformers_loads_the_sample_model(quench, tmp_path):
    transformers, folder = needs.module("transformers"), tmp_path / "sample"
    quench("sample-model", folder)
    loaded, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(problems.values()), problems
    assert loaded.num_parameters() == quench.json("inspect", folder)["parameters"]
    text = "Größe 12 日本\n"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids.tolist() == [list(text.encode())]
    assert loaded(ids).logits.isfinite().all()
    assert "already has" in quench("sample-model", folder, code=2).stderr
