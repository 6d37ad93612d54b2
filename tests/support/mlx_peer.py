"""mlx-lm, which judges the mlx format. It has an environment of its own, and one process."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support import ROOT, checkpoint, needs


@functools.cache
def judge():
    command = [needs.python_for("mlx"), ROOT / "tests" / "tools" / "mlx_judge.py"]
    return subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def ask(*request):
    print(json.dumps(request, default=str), file=judge().stdin, flush=True)
    fault = json.loads(judge().stdout.readline())
    assert fault is None, fault[-3000:]


def logits(folder, rows):
    """[2, all tokens, vocabulary]: in the model's own type, and in fp32."""
    with tempfile.TemporaryDirectory() as scratch:
        ask("logits", folder, rows, Path(scratch) / "logits.npy")
        return np.load(Path(scratch) / "logits.npy")


def convert(model, output, bits=4, group_size=64):
    ask("convert", model, output, bits, group_size)
    return output


def write_decoded(output, folder):
    """A plain fp32 checkpoint of MLX's values, for a family whose names differ only in experts."""
    shutil.copytree(output, folder, ignore=shutil.ignore_patterns("model*", "quench*"))
    ask("decode", output, folder / "values.npz")
    tensors = {}
    for name, values in np.load(folder / "values.npz").items():
        if ".switch_mlp." in name:
            tensors |= {name.replace("switch_mlp", f"experts.{i}"): v for i, v in enumerate(values)}
        else:
            tensors[name] = values
    (folder / "values.npz").unlink()
    checkpoint.write(folder, {name: ("F32", v.shape) for name, v in tensors.items()}, tensors.get)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
