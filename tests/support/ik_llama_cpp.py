"""A build of ik_llama.cpp, which judges its own types. QUENCH_IK_LLAMA_CPP names its folder."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import llama_cpp

# Bits a weight without the row's scale, and the bytes of that.
TYPES = {
    "IQ2_KS": (2.1875, 2),
    "IQ2_K": (2.375, 0),
    "IQ2_KL": (2.6875, 2),
    "IQ3_KS": (3.1875, 2),
    "IQ3_K": (3.4375, 0),
    "IQ4_KSS": (4, 4),
    "IQ4_KS": (4.25, 4),
    "IQ4_K": (4.5, 0),
    "IQ5_KS": (5.25, 4),
    "IQ5_K": (5.5, 0),
    "Q6_0": (6.5, 0),
    "IQ6_K": (6.625, 0),
}
INPUT_BLOCK = [("d", "<f4"), ("sum", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]


def built(name):
    """No package holds the fork, so its absence is no failure, even in CI."""
    folder = os.environ.get("QUENCH_IK_LLAMA_CPP")
    if not folder:
        pytest.skip("QUENCH_IK_LLAMA_CPP names no build of ik_llama.cpp")
    found = sorted(path for path in Path(folder).rglob(name) if path.is_file())
    assert found, f"{folder} holds no {name}"
    return found[0]


def call(name, *arguments):
    command = [str(word) for word in (built(name), *arguments)]
    done = subprocess.run(
        command, capture_output=True, errors="replace", timeout=llama_cpp.TIMEOUT_SECONDS
    )
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout[-1500:]}{done.stderr[-1500:]}"
    return done.stdout + done.stderr


def quantize(source, output, mix, *options):
    return call("llama-quantize", *options, source, output, mix, 1)


def score(model, text_file, dump, samples, length):
    """Its perplexity on the second half of each row, and the rows."""
    sizes = ["-c", length, "-b", length, "--chunks", samples, "-t", 1, "-fa", 0, "--no-warmup"]
    printed = call(
        "llama-perplexity", "-m", model, "-f", text_file, *sizes, "--kl-divergence-base", dump
    )
    rows = np.fromfile(dump, "<i4", samples * length, offset=20).reshape(samples, length)
    if (start := File(model).start_token) is not None:  # in place of each first token
        rows[:, 0] = start
    return float(re.search(r"Final estimate: PPL.* = (\S+)", printed)[1]), rows.tolist()


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_size_t), ("second", ctypes.c_void_p))


class Start(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("empty", ctypes.c_bool))


@functools.cache
def ggml():
    library = ctypes.CDLL(str(built("libggml.so")))
    library.ggml_init(Start(1 << 16))  # fills its table of f16 values
    library.gguf_init_from_file.restype = ctypes.c_void_p
    library.ggml_type_name.restype = library.gguf_get_tensor_name.restype = ctypes.c_char_p
    return library


class File:
    """One GGUF file as the fork reads it. The `gguf` package does not know its types."""

    def __init__(self, path):
        self.path, self.types, self.places = path, {}, {}
        file = ctypes.c_void_p(ggml().gguf_init_from_file(bytes(path), Pair(1)))
        for index in range(ggml().gguf_get_n_tensors(file)):
            name = ggml().gguf_get_tensor_name(file, index).decode()
            number = ggml().gguf_get_tensor_type(file, index)
            offset = ggml().gguf_get_data_offset(file) + ggml().gguf_get_tensor_offset(file, index)
            self.types[name] = ggml().ggml_type_name(number).decode().upper()
            self.places[name] = number, offset
        adds, start = (
            ggml().gguf_find_key(file, b"tokenizer.ggml." + key)
            for key in (b"add_bos_token", b"bos_token_id")
        )
        adds = adds >= 0 and ggml().gguf_get_val_bool(file, adds) & 1
        self.start_token = ggml().gguf_get_val_u32(file, start) if adds else None
        ggml().gguf_free(file)

    def values(self, name, shape):
        """Of a quantized matrix, as the fork multiplies by it."""
        (number, offset), (rows, columns) = self.places[name], shape
        size = ggml().ggml_row_size(number, ctypes.c_int64(columns))
        data = np.fromfile(self.path, np.uint8, rows * size, offset=offset).reshape(rows, size)
        if self.types[name] == "IQ6_K":  # whose decoder only approximates the levels, by a cubic
            return multiply_by_identity(number, data, columns)
        values = np.empty(shape, np.float32)
        decode = ggml()[f"dequantize_row_{self.types[name].lower()}"]
        for row, out in zip(data, values, strict=True):
            decode(row.ctypes, out.ctypes, ctypes.c_int64(columns))
        return values


def multiply_by_identity(number, data, columns):
    q8_k, word = 15, ctypes.c_long
    values = np.empty((columns, len(data)), np.float32)
    for column, out in enumerate(values):
        inputs = np.zeros(columns // 256, INPUT_BLOCK)
        block, within = inputs[column // 256], column % 256
        block["d"] = block["sum"] = block["codes"][within] = block["sums"][within // 16] = 1
        assert ggml().iqk_mul_mat(
            word(len(data)), word(1), word(columns), number, data.ctypes, word(data.shape[1]),
            q8_k, inputs.ctypes, word(inputs.nbytes), out.ctypes, word(len(data)), 0, 1,
        ) & 1  # fmt: skip
    return values.T
