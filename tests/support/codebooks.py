"""Derives kernels/codebook_entries.h from ggml's decoders: `python -m support.codebooks`."""

import ctypes

import numpy as np

from support import ROOT, llama_cpp

PATH = ROOT / "kernels" / "codebook_entries.h"
# Entries, their length, and the byte of a block that holds the first index's high bits.
BOOKS = {
    "IQ1_S": (2048, 8, 34),
    "IQ2_XXS": (256, 8, 3),
    "IQ2_XS": (512, 8, 3),
    "IQ2_S": (1024, 8, 66),
    "IQ3_XXS": (256, 4, 3),
    "IQ3_S": (512, 4, 66),
}
HEAD = """\
/*
 * The codebooks of GGUF's IQ types, in the format's order; codebook.h says what an entry means.
 * They are constants of the format, published with ggml (MIT licence, copyright the ggml authors).
 * tests/support/codebooks.py writes this file from what ggml's decoders make of each index.
 */
#ifndef QUENCH_KERNELS_CODEBOOK_ENTRIES_H
#define QUENCH_KERNELS_CODEBOOK_ENTRIES_H

#include <stdint.h>
"""


def entries(name):
    count, length, high_byte = BOOKS[name]
    blocks, values = np.zeros((count, 128), np.uint8), np.empty((count, 256), np.float32)
    blocks[:, 1] = 0x3C  # d = 1
    blocks[:, high_byte], blocks[:, 2] = divmod(np.arange(count), 256)
    decode = ctypes.CDLL(str(llama_cpp.library("ggml-base")))[f"dequantize_row_{name.lower()}"]
    for block, out in zip(blocks, values, strict=True):
        decode(block.ctypes, out.ctypes, ctypes.c_int64(256))
    vectors = values[:, :length]
    digits = np.searchsorted(np.unique(vectors), vectors)
    return (digits << np.arange(0, 16, 16 // length)).sum(axis=1)


def header():
    text = HEAD
    for name in BOOKS:
        words = [f"0x{entry:04x}," for entry in entries(name)]
        lines = "".join(
            f"\n        {' '.join(words[i : i + 11])}" for i in range(0, len(words), 11)
        )
        text += f"\nstatic inline const uint16_t *{name.lower()}_entries(void)\n{{\n"
        text += (
            f"    static const uint16_t entries[] = {{{lines}\n    }};\n    return entries;\n}}\n"
        )
    return text + "\n#endif\n"


if __name__ == "__main__":
    PATH.write_text(header())
