"""Plans of models that are only a config.json, for tests of recipes."""

import json
import shutil
import tempfile
from pathlib import Path

from support import tiny

# Wide enough for any group and for a server's kernels.
WIDE = {"hidden_size": 512, "intermediate_size": 1024}


def config_only(parent, family="llama", **changes):
    folder = Path(tempfile.mkdtemp(dir=parent))
    model_type = tiny.model_type(family)
    config = {"model_type": model_type, **tiny.COMMON, **tiny.FAMILIES[family], **changes}
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16", **config}))
    return folder


def too_large_for_the_disk(parent):
    """At 4 bits, each layer takes 12 GiB."""
    layers = 1 + shutil.disk_usage(parent).free // (8 << 30)
    shape = {"hidden_size": 1 << 15, "intermediate_size": 1 << 18, "num_hidden_layers": layers}
    return config_only(parent, **shape)


def with_unknown_architecture(folder, **changes):
    """Rewrites a checkpoint's config so that quench has no forward pass for it."""
    path = folder / "config.json"
    config = {**json.loads(path.read_text()), "model_type": "novel", **changes}
    del config["architectures"]
    path.write_text(json.dumps(config))
    return folder


def make(quench, model, *options, **keywords):
    return quench.json("plan", model, "--modules", *options, **keywords)


def notes(plan, severity):
    return [note["text"] for note in plan["notes"] if note["severity"] == severity]


def schemes(plan):
    """The quantized modules, as {name: scheme}."""
    return {m["name"]: m["scheme"] for m in plan["modules"] if m["action"] == "quantize"}
