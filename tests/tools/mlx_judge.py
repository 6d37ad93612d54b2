"""Runs in the environment of mlx-lm, and answers the requests of support/mlx_peer.py."""

import json
import sys
import traceback

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

sys.modules["torch"] = None  # its users have none, and the two want different C++ libraries

import mlx_lm  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from mlx_lm.utils import dequantize_model  # noqa: E402


def load(folder):
    """As a user would, with the tokenizer. A missing or unexpected tensor is an error."""
    return mlx_lm.load(folder)[0]


def widened(model):
    model.set_dtype(mx.float32)
    return model


def run(model, row):
    """As generation does it: the last token meets the cache that the others leave."""
    cache, ids = make_prompt_cache(model), mx.array([row])
    parts = [model(ids[:, :-1], cache=cache), model(ids[:, -1:], cache=cache)]
    return np.array(mx.concatenate(parts, axis=1)[0].astype(mx.float32))


def logits(folder, rows, output):
    """In the model's own type, and in fp32."""
    model = load(folder)
    own = np.concatenate([run(model, row) for row in rows])
    np.save(output, [own, np.concatenate([run(widened(model), row) for row in rows])])


def decode(folder, output):
    """Every parameter in fp32, under mlx-lm's names."""
    model = widened(dequantize_model(widened(load(folder))))  # MXFP4 decodes to bf16
    np.savez(output, **{name: np.array(value) for name, value in tree_flatten(model.parameters())})


def convert(model, output, bits, group_size):
    mlx_lm.convert(model, output, quantize=True, q_bits=bits, q_group_size=group_size)


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    mx.disable_compile()  # on Linux that runs a C++ compiler for each fused function
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            fault = {"logits": logits, "decode": decode, "convert": convert}[name](*arguments)
        except Exception:  # the test reports it
            fault = traceback.format_exc()
        print(json.dumps(fault), file=answers, flush=True)


if __name__ == "__main__":
    main()
