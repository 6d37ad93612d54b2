"""Tiny models and their logits from the newest transformers, in its own environment."""

import json
import os
import subprocess
import sys

import numpy as np

from support import ROOT, needs, peer, tiny

PRECISIONS = ("float32", "bfloat16")


def call(*arguments):
    command = [needs.python_for("transformers"), "-m", "support.newest", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def build(folder, family, **changes):
    call("build", folder, json.dumps({"family": family, **changes}))
    return folder


def logits(model, rows):
    """In each of PRECISIONS. They are left beside the model."""
    call("logits", model, json.dumps(rows))
    return list(np.load(f"{model}.npy"))


def main(action, model, argument):
    if action == "build":
        tiny.build(model, **json.loads(argument))
    else:
        rows = json.loads(argument)
        np.save(f"{model}.npy", [peer.logits(peer.load(model, each), rows) for each in PRECISIONS])


if __name__ == "__main__":
    main(*sys.argv[1:])
