"""What the Python tests and benchmarks share. Only `tiny` and `peer` need torch, when called."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("QUENCH_BUILD", ROOT / "build")).resolve()
SHARED = Path(os.environ.get("QUENCH_SHARED", ROOT.parent / "shared"))

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

MIB = 1 << 20


def download(model_id):
    """The model's folder in the standard hub cache, with whatever was missing fetched."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return Path(snapshot_download(model_id, allow_patterns=wanted, ignore_patterns=["*/*"]))


def model_folder(source):
    """`source` is a folder or a hub id."""
    return Path(source) if Path(source).is_dir() else download(source)
