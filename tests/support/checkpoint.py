"""Safetensors folders in numpy, which has no bf16: such tensors are held as uint16."""

import hashlib
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

STORAGE = {
    "BF16": "<u2",
    "F16": "<f2",
    "F32": "<f4",
    "F8_E4M3": "u1",
    "F8_E5M2": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I32": "<i4",
    "U32": "<u4",
    "I64": "<i8",
}


def encode(values, dtype):
    if dtype != "BF16":
        return np.asarray(values, STORAGE[dtype])
    bits = np.asarray(values, "<f4").view("<u4")
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")


def decode(stored, dtype):
    return (stored.astype("<u4") << 16).view("<f4") if dtype == "BF16" else np.array(stored)


def write_shard(path, entries, produce):
    """Streams `entries`, {name: (dtype, shape)}; produce(name) gives one tensor as stored.

    Without `produce` they are zeros, and take no room on the disk.
    """
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in entries.items():
        end = offset + math.prod(shape) * np.dtype(STORAGE[dtype]).itemsize
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if not produce:
            file.truncate(file.tell() + offset)
            return
        for name in entries:
            file.write(np.ascontiguousarray(produce(name)).data)


def write(folder, entries, produce, shards=1):
    """The weights of a checkpoint, in one file or in several with an index."""
    if shards == 1:
        write_shard(folder / "model.safetensors", entries, produce)
        return
    names, places = list(entries), {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        part = names[len(names) * shard // shards : len(names) * (shard + 1) // shards]
        write_shard(folder / file, {name: entries[name] for name in part}, produce)
        places.update(dict.fromkeys(part, file))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


class Checkpoint:
    """checkpoint[name] reads a tensor, with bf16 widened to fp32."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.entries = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            with open(path, "rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                assert name not in self.entries, f"{name} is stored twice"
                self.entries[name] = {**entry, "path": path, "base": 8 + length}
        assert self.entries, f"no tensors in {folder}"

    def __iter__(self):
        return iter(self.entries)

    def __contains__(self, name):
        return name in self.entries

    def __getitem__(self, name):
        return decode(self.stored(name), self.entries[name]["dtype"])

    def stored(self, name, mode="r"):
        entry = self.entries[name]
        offset = entry["base"] + entry["data_offsets"][0]
        shape = tuple(entry["shape"])
        return np.memmap(entry["path"], STORAGE[entry["dtype"]], mode, offset, shape)

    def __setitem__(self, name, values):
        """Overwrites a tensor in its file."""
        stored = self.stored(name, "r+")
        stored[...] = encode(values, self.entries[name]["dtype"])
        stored.flush()

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    @property
    def data_bytes(self):
        return sum(end - start for start, end in (e["data_offsets"] for e in self.entries.values()))

    @property
    def quantized(self):
        """The names of the modules that compressed-tensors stores as codes."""
        suffix = ".weight_scale"
        return {name.removesuffix(suffix) for name in self if name.endswith(suffix)}


def renamed(source, folder, rename, shards=2):
    """A copy of a model, in which each tensor is called rename(name)."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = Checkpoint(source)
    names = {rename(name): name for name in tensors}
    kinds = {name: (entry["dtype"], entry["shape"]) for name, entry in tensors.entries.items()}
    entries = {new: kinds[old] for new, old in names.items()}
    write(folder, entries, lambda new: tensors.stored(names[new]), shards)
    return folder


def file_digests(folder):
    """{file name: SHA-256}, for comparing outputs byte for byte."""
    result = {}
    for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
        with open(path, "rb") as file:
            result[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return result


def digests(folder):
    """The same, of a folder that must hold weights."""
    result = file_digests(folder)
    assert any(name.endswith((".safetensors", ".bin")) for name in result), (
        f"no weights in {folder}"
    )
    return result


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}, indent=2))
