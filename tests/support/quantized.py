"""Checkpoints of random codes, laid out as their publishers' quantized releases are."""

import shutil
import zlib

import numpy as np

from support import checkpoint
from support.checkpoint import Checkpoint, encode


class Pieces:
    """Random tensors for a matrix [rows, columns], each as (dtype, stored values)."""

    def __init__(self, name, shape):
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        *self.stack, self.rows, self.columns = shape

    def bytes(self, dtype, *shape, low=0, high=256):
        return dtype, self.random.integers(low, high, (*self.stack, *shape), "u1")

    def words(self, *shape):
        return "I32", self.random.integers(-(2**31), 2**31, shape, "<i4")

    def fp8(self):
        """No code is NaN."""
        sizes, signs = (self.bytes("", self.rows, self.columns, high=n)[1] for n in (112, 2))
        return "F8_E4M3", sizes | signs << 7

    def scales(self, dtype, size, *shape):
        """For weights of about 1 / sqrt(columns), from codes of about that size."""
        values = self.random.uniform(0.5, 1.5, shape) / size / self.columns**0.5
        return dtype, encode(values, dtype)

    def exponents(self, dtype, size, *shape):
        middle = 127 - round(np.log2(size * self.columns**0.5))
        return self.bytes(dtype, *shape, low=middle - 1, high=middle + 2)

    def nibbles(self, dtype="U8"):
        return dtype, self.bytes("", self.rows, self.columns // 2)[1]

    def nvfp4_scales(self):
        return self.bytes("F8_E4M3", self.rows, self.columns // 16, low=112, high=127)


def compressed(form, inputs=None, **weights):
    group = {"targets": ["Linear"], "format": form, "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }


def int4(m, asymmetric=False):
    groups = m.columns // 32
    zeros = {".weight_zero_point": m.words(m.rows // 8, groups)} if asymmetric else {}
    return zeros | {
        ".weight_packed": m.words(m.rows, m.columns // 8),
        ".weight_scale": m.scales("BF16", 5, m.rows, groups),
        ".weight_shape": ("I32", np.array([m.rows, m.columns], "<i4")),
    }


def gptq(m, shuffled=False, symmetric=True):
    groups = m.columns // 64
    order = np.arange(m.columns, dtype="<i4") // 64
    zeros = np.full((groups, m.rows // 8), 0x77777777, "<i4")
    if not symmetric:  # none is 15, which would carry
        zeros = m.words(groups, m.rows // 8)[1] & 0x77777777 | 0x44444444
    return {
        ".qweight": m.words(m.columns // 8, m.rows),
        ".qzeros": ("I32", zeros),
        ".scales": m.scales("F16", 5, groups, m.rows),
        ".g_idx": ("I32", m.random.permutation(order) if shuffled else order),
        ".bias": ("F16", np.zeros(m.rows, "<f2")),  # as AutoGPTQ left them
    }


def awq(m):
    return {
        ".qweight": m.words(m.columns, m.rows // 8),
        ".qzeros": m.words(m.columns // 64, m.rows // 8),
        ".scales": m.scales("F16", 7, m.columns // 64, m.rows),
    }


def deepseek_v4(m):
    """Wide matrices stand for its experts."""
    if m.rows > m.columns:
        scales = m.exponents("F8_E8M0", 3, m.rows, m.columns // 32)
        return {".weight": m.nibbles("I8"), ".scale": scales}
    return {".weight": m.fp8(), ".scale": m.exponents("F8_E8M0", 30, m.rows // 32, m.columns // 32)}


def gpt_oss(m):
    rows, groups = m.columns, m.rows // 32
    return {
        "_blocks": m.bytes("U8", rows, groups, 16),
        "_scales": m.exponents("U8", 3, rows, groups),
    }


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP4 = {"num_bits": 4, "type": "float"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
# The name of its scheme, its quantization_config, and the tensors of a matrix.
KINDS = {
    "int4": ("INT4-g32", compressed("pack-quantized", **INT4), int4),
    "int4-asym": (
        "INT4-g32-asym",
        compressed("pack-quantized", **INT4, symmetric=False),
        lambda m: int4(m, asymmetric=True),
    ),
    "int8": (
        "INT8-channel",
        compressed("int-quantized", num_bits=8, type="int", strategy="channel"),
        lambda m: {
            ".weight": m.bytes("I8", m.rows, m.columns),
            ".weight_scale": m.scales("BF16", 70, m.rows, 1),
        },
    ),
    "fp8-channel": (
        "FP8-channel",
        compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        lambda m: {".weight": m.fp8(), ".weight_scale": m.scales("BF16", 30, m.rows, 1)},
    ),
    "nvfp4": (
        "NVFP4",
        compressed("nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16),
        lambda m: {
            ".weight_packed": m.nibbles(),
            ".weight_scale": m.nvfp4_scales(),
            ".weight_global_scale": ("F32", np.array([777 * m.columns**0.5], "<f4")),
        },
    ),
    "mxfp4": (
        "MXFP4",
        compressed(
            "mxfp4-pack-quantized",
            **FP4,
            strategy="group",
            group_size=32,
            scale_dtype="torch.uint8",
        ),
        lambda m: {
            ".weight_packed": m.nibbles(),
            ".weight_scale": m.exponents("U8", 3, m.rows, m.columns // 32),
        },
    ),
    "fp8-block": (
        "FP8-128x128",
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda m: {
            ".weight": m.fp8(),
            ".weight_scale_inv": m.scales("F32", 30, -(-m.rows // 128), -(-m.columns // 128)),
        },
    ),
    "fp8-tensor": (
        "FP8-tensor",
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda m: {
            ".weight": m.fp8(),
            ".weight_scale_inv": m.scales("BF16", 30),
            ".activation_scale": m.scales("BF16", 1),
        },
    ),
    "deepseek-v4": (
        "FP8-32x32",
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
        deepseek_v4,
    ),
    "modelopt": (
        "NVFP4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        lambda m: {
            ".weight": m.nibbles(),
            ".weight_scale": m.nvfp4_scales(),
            ".weight_scale_2": ("F32", np.array(1 / (777 * m.columns**0.5), "<f4")),
            ".input_scale": m.scales("F32", 1),
        },
    ),
    "gptq": ("INT4-g64", GPTQ, gptq),
    "gptq-asym": (
        "INT4-g64-asym",
        GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:2.0.0"]}},
        lambda m: gptq(m, symmetric=False),
    ),
    "gptq-v2": (
        "INT4-g64-asym",
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        lambda m: gptq(m, symmetric=False),
    ),
    "gptq-actorder": (
        "INT4-g64-actorder",
        GPTQ | {"desc_act": True},
        lambda m: gptq(m, shuffled=True),
    ),
    "awq": (
        "INT4-g64-asym",
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        awq,
    ),
    "gpt-oss": ("MXFP4", {"quant_method": "mxfp4"}, gpt_oss),
}


def replace(model, folder, change, config, shards=2):
    """A copy of the model, with the tensors change(name, shape) for each that has such."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*"))
    plain, tensors = Checkpoint(model), {}
    for name, entry in plain.entries.items():
        changed = change(name, entry["shape"])
        tensors |= {name: (entry["dtype"], plain.stored(name))} if changed is None else changed
    entries = {name: (dtype, np.shape(values)) for name, (dtype, values) in tensors.items()}
    checkpoint.write(folder, entries, lambda name: tensors[name][1], shards)
    checkpoint.edit_config(folder, quantization_config=config)
    return folder


def write(model, folder, kind, only="", shards=2):
    """The model with the linears of its layers, or those with `only` in their names, so stored."""
    _, config, make = KINDS[kind]

    def change(name, shape):
        stem = name.removesuffix(".weight")
        if stem.endswith("_proj") and only in name and (kind == "gpt-oss") == (len(shape) == 3):
            return {stem + suffix: piece for suffix, piece in make(Pieces(name, shape)).items()}
        return None

    return replace(model, folder, change, config, shards)


def write_floats(model, folder, weights):
    """The plain model with those {name: values} in F32."""

    def change(name, shape):
        return {name: ("F32", np.asarray(weights[name], "<f4"))} if name in weights else None

    return replace(model, folder, change, None)


def assert_same_weights(quench, ours, theirs, limit=0):
    """`limit` is of a tensor's squared error, relative to its own."""
    report = quench.json("diff", theirs, ours, "--all", code=None)
    assert len(report["tensors"]) > 10, report
    wrong = [each for each in report["tensors"] if each["error"] is None or each["error"] > limit]
    assert not wrong, wrong[:3]
