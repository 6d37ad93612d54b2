"""Quantized checkpoints as the source and as the reference."""

import json

import numpy as np
import pytest

from support import checkpoint, quantized, synthetic, tokens
from support.checkpoint import Checkpoint

long = pytest.mark.long
LLAMA_KINDS = [
    pytest.param(kind, marks=() if kind in ("int4", "nvfp4", "fp8-block", "awq") else long)
    for kind in quantized.KINDS
    if kind != "gpt-oss"
]
RTN = ["--method", "rtn"]
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("kind", LLAMA_KINDS)
def test_counts_with_and_without_weights(quench, synthetic_model, tmp_path, kind):
    model = synthetic_model("qwen3_moe")
    source = quantized.write(model, tmp_path / "source", kind)
    (alone := tmp_path / "alone").mkdir()
    (alone / "config.json").write_text((source / "config.json").read_text())
    plain, real, predicted = (quench.json("inspect", each) for each in (model, source, alone))
    assert real["parameters"] == predicted["parameters"] == plain["parameters"]
    assert real["bytes"] == Checkpoint(source).data_bytes
    assert real["tensor_count"] == len(Checkpoint(source).entries)
    assert real["no_forward"] is None
    assert predicted["type"] == real["type"] != "BF16"
    assert predicted["bytes"] == pytest.approx(real["bytes"], rel=0.03)
    plans = [quench.json("plan", each, *RTN, "--modules") for each in (source, alone)]
    assert plans[0]["modules"][1]["source_scheme"] == quantized.KINDS[kind][0]
    assert plans[0]["output_bytes"] == plans[1]["output_bytes"]


@pytest.mark.parametrize(
    ("name", "parameters", "kind", "gigabytes"),
    [
        ("Kimi-K2.5", 1_026_408_232_448, "INT4-g32", 594),
        ("gpt-oss-20b", 20_914_757_184, "MXFP4", 13.8),
        ("DeepSeek-V4-Flash", 284_332_240_471, "MXFP4", 155.6),  # without its MTP layer
    ],
)
def test_published_configs(quench, shared, name, parameters, kind, gigabytes):
    report = quench.json("inspect", shared / "configs" / name)
    assert (report["parameters"], report["type"]) == (parameters, kind)
    assert report["bytes"] == pytest.approx(gigabytes * 1e9, rel=0.005)


def test_mistral_small_4_from_its_config(quench, tmp_path):
    """transformers' defaults are its sizes. Its experts are stacked, with one scale for each."""
    text = {"model_type": "mistral4", "hidden_size": 4096, "num_hidden_layers": 36}
    config = {"model_type": "mistral3", "text_config": text | {"intermediate_size": 12288}}
    config["quantization_config"] = quantized.KINDS["fp8-tensor"][1]
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = quench.json("inspect", tmp_path)
    assert report["type"] == "F8_E4M3" and report["parameters"] == pytest.approx(119e9, rel=0.01)
    assert quench.json("plan", tmp_path, "--format", "gguf", "--max-ram", "8G")["fits"]


@pytest.mark.parametrize("kind", ["int4", pytest.param("gptq-actorder", marks=long)])
def test_every_command_and_a_changed_scale(quench, synthetic_model, calibration, tmp_path, kind):
    source = quantized.write(synthetic_model(), tmp_path / "source", kind)
    output, options = tmp_path / "out", [*calibration(), "--bits", 3]
    text = tokens.options(tmp_path / "held.jsonl", tokens.random_rows(2, 16, seed=1), "--text")
    quench.convert(source, output, *options)
    assert quench.json("eval", 1, *text)["kl_mean"] > 1e-4
    assert quench.json("eval", source, "--reference", source, *text)["kl_mean"] < 1e-6
    quench("verify", output, "--reference", source)
    assert quench.json("run", source, "-o", tmp_path / "again", *options)["layers_reused"] == 2

    scales = Q + (".weight_scale" if kind == "int4" else ".scales")
    tensors = Checkpoint(source)
    tensors[scales] = 2 * tensors[scales]
    quench("verify", output, "--reference", source, code=1)
    assert quench.json("run", source, "-o", tmp_path / "other", *options)["layers_reused"] == 0


@pytest.mark.parametrize("kind", ["modelopt", "awq"])
@long
def test_memory(quench, tmp_path, kind):
    """The decoded matrices take 64 MiB each."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    model = synthetic.write(tmp_path / "model", **shape)
    source = quantized.write(model, tmp_path / "source", kind, only="up_proj")
    options = [*RTN, "--threads", 1, "--bits", 3, "--ignore", "re:.*(gate|down)_proj"]
    predicted = quench.json("plan", source, *options)["ram_peak_bytes"]
    _, peak = quench.measure("run", source, "-o", tmp_path / "out", *options)
    assert peak <= predicted < 64 << 20


def with_tensor(source, name, piece):
    config = Checkpoint(source).config["quantization_config"]
    first = next(iter(Checkpoint(source)))

    def change(own, shape):
        stored = Checkpoint(source)
        if own == name:
            return {}
        kept = {own: (stored.entries[own]["dtype"], stored.stored(own))}
        return kept | ({name: piece} if piece else {}) if own == first else None

    return quantized.replace(source, source.with_name("spoilt"), change, config)


@pytest.mark.parametrize(
    ("kind", "name", "piece", "words"),
    [
        ("modelopt", ".pre_quant_scale", ("F32", np.ones(128, "f4")), "pre_quant_scale"),
        ("modelopt", ".weight_scale_2", None, "has no weight_scale_2"),
        ("fp8-tensor", ".weight_scale_inv", None, "holds F8_E4M3"),
        ("fp8-block", ".weight_scale_inv", ("F32", np.ones((3, 3), "f4")), "weight_block_size"),
        ("int4", ".weight_scale", ("F32", np.ones((5, 4), "f4")), "weight_scale (F32)"),
        ("awq", ".qzeros", None, "has no qzeros"),
        ("gptq", ".weight", ("F16", np.ones((128, 128), "f2")), f"{Q}.weight"),
    ],
)
def test_refusals(quench, synthetic_model, tmp_path, kind, name, piece, words):
    source = quantized.write(synthetic_model(), tmp_path / "source", kind)
    assert words in quench.json("inspect", with_tensor(source, Q + name, piece), code=2)["error"]


def test_an_older_config_file(quench, synthetic_model, tmp_path):
    source = quantized.write(synthetic_model(), tmp_path / "source", "gptq")
    checkpoint.edit_config(source, quantization_config=None)
    assert "no quantization_config" in quench.json("inspect", source, code=2)["error"]
    (source / "quantize_config.json").write_text(json.dumps({"bits": 4, "sym": True}))
    assert quench.json("inspect", source)["type"] == "INT4-g64"
