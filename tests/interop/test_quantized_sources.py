"""A quantized source holds the weights that its format's own library decodes from it."""

import json
import subprocess

import numpy as np
import pytest

from support import gptq_peer, llama_cpp, needs, peer, program, published, quantized, tokens
from support.checkpoint import Checkpoint

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
ROWS = tokens.random_rows(2, 24)


def load(folder):
    load_file = needs.module("safetensors.torch").load_file
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def by_compressed_tensors(source):
    return {k: v for k, v in peer.unpack(source).items() if k.endswith("_proj.weight")}


def by_transformers_fp8(source):
    decoder = needs.module("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    tensors, weights = load(source), {}
    for name, scales in tensors.items():
        if name.endswith((".scale", ".weight_scale_inv")):
            weight = name.rsplit(".", 1)[0] + ".weight"
            kind = needs.module("torch").float32
            weights[weight] = decoder._dequantize_one(tensors[weight], scales, kind)
    return weights


def by_transformers_mxfp4(source):
    convert = needs.module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    tensors = load(source)
    stems = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
    return {s: convert(tensors[s + "_blocks"], tensors[s + "_scales"]).float() for s in stems}


MODELOPT = """
import pathlib, sys, torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
tensors = {}
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    tensors.update(load_file(path))
weights = {}
for name in (name for name in tensors if name + "_scale_2" in tensors):
    rows, half = tensors[name].shape
    packed = NVFP4QTensor(torch.Size([rows, 2 * half]), torch.float32, tensors[name])
    scale, double_scale = tensors[name + "_scale"], tensors[name + "_scale_2"]
    weights[name] = packed.dequantize(scale=scale, double_scale=double_scale, block_sizes={-1: 16})
save_file(weights, sys.argv[2] + "/model.safetensors")
"""


def by_modelopt(source):
    (folder := source.with_name("decoded")).mkdir()
    subprocess.run([needs.python_for("publishers"), "-c", MODELOPT, source, folder], check=True)
    return load(folder)


def by_gptqmodel(source):
    return load(gptq_peer.write_decoded(source, source.with_name("decoded")))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kind", "decode", "limit"),
    [
        *((k, by_compressed_tensors, 0) for k in ("int4", "int4-asym", "int8", "fp8-channel")),
        ("nvfp4", by_compressed_tensors, 2**-16),  # it works in bf16
        ("mxfp4", by_compressed_tensors, 0),
        *((k, by_transformers_fp8, 0) for k in ("fp8-block", "fp8-tensor", "deepseek-v4")),
        long("modelopt", by_modelopt, 0),
        *(long(k, by_gptqmodel, 2**-22) for k in ("gptq-asym", "gptq-v2", "gptq-actorder")),  # f16
    ],
)
def test_decoding(quench, synthetic_model, tmp_path, kind, decode, limit):
    model = synthetic_model(**WIDE)
    source = quantized.write(model, tmp_path / "source", kind)
    weights = {k: v for k, v in decode(source).items() if k.endswith("_proj.weight")}
    assert len(weights) == 14
    twin = quantized.write_floats(model, tmp_path / "twin", weights)
    output = tmp_path / "out"
    options = ["--method", "rtn", "--format", "gguf", "--scheme", "F32"]
    quench.convert(source, output, *options)
    quantized.assert_same_weights(quench, output, twin, limit)


def test_gpt_oss(quench, tiny_model, tmp_path):
    """Kept experts come out in bf16, transposed, as transformers reads them without MXFP4."""
    model = tiny_model("gpt_oss")
    source = quantized.write(model, tmp_path / "source", "gpt-oss")
    weights = by_transformers_mxfp4(source)
    options = ["--format", "dense", "--ignore", "*.experts.*", "--method", "rtn", "--bits", 8]
    quench.convert(source, tmp_path / "out", *options)
    ours = Checkpoint(tmp_path / "out")
    assert set(ours) == set(Checkpoint(model)) and "quantization_config" not in ours.config
    assert weights and all(np.array_equal(ours[name], weights[name]) for name in weights)
    theirs = peer.logits(peer.load(ours.folder), ROWS)
    assert peer.typical_distance(program.logits(source, ROWS, ours.folder), theirs) < 0.02


@pytest.mark.long
def test_mistral_small_4(quench, tmp_path):
    """Its stacked experts have one scale each. llama.cpp's converter decodes them to bf16."""

    def change(name, shape):
        if ".experts." not in name:
            return None
        pieces = quantized.Pieces(name, shape)
        return {
            name: pieces.fp8(),
            f"{name}_scale_inv": pieces.scales("BF16", 30, shape[0], 1, 1),
            f"{name}_activation_scale": pieces.scales("BF16", 1, shape[0]),
        }

    model, config = (
        published.build(tmp_path / "model", "mistral4"),
        quantized.KINDS["fp8-tensor"][1],
    )
    source = quantized.replace(model, tmp_path / "source", change, config)
    theirs = llama_cpp.File(llama_cpp.convert(source, tmp_path / "theirs.gguf"))
    quench.convert(source, tmp_path / "ours.gguf", "--format", "gguf", "--scheme", "BF16")
    ours = llama_cpp.File(tmp_path / "ours.gguf")
    names = [name for name in ours.tensors if "_exps." in name]
    assert names and all(np.array_equal(ours.values(n), theirs.values(n)) for n in names)


@pytest.mark.parametrize("kind", ["modelopt", long("fp8-tensor"), long("gptq-actorder")])
def test_outputs_load(quench, synthetic_model, tmp_path, kind):
    """Nothing is left of the source's scales, zero biases or config; kept modules are floats."""
    source = quantized.write(synthetic_model(**WIDE), tmp_path / "source", kind)
    if kind == "modelopt":  # as it used to say so
        config = Checkpoint(source).config
        old = {"quantization": {"quant_algo": config.pop("quantization_config")["quant_algo"]}}
        (source / "hf_quant_config.json").write_text(json.dumps(old))
        (source / "config.json").write_text(json.dumps(config))
    output = tmp_path / "out"
    quench.convert(source, output, "--method", "rtn", "--bits", 3, "--ignore", "*.o_proj")
    assert not list(output.glob("*quant*config.json"))
    peer.assert_same_logits(peer.logits(peer.load(output), ROWS), source, output, ROWS)
