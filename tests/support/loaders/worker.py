"""What the three loader processes share: stand-ins for absent packages, and the verdict."""

import contextlib
import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MARKER, RUN = 0x5B, 16  # no tensor of a checkpoint has RUN such bytes in a row

REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # the servers log to standard output


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="99.0")

    def exec_module(self, module):
        pass


def stand_in_for(packages):
    """Makes the packages importable, as mocks. PyTorch and transformers still find them absent."""
    import torch._dynamo
    import torch._inductor.runtime.triton_compat  # noqa: F401
    from transformers import AutoProcessor, PreTrainedModel  # noqa: F401
    from transformers.utils import import_utils

    for name, probe in list(vars(import_utils).items()):
        if re.fullmatch(r"is_\w+_available", name) and hasattr(probe, "cache_info"):
            with contextlib.suppress(TypeError):  # it needs an argument
                probe()
    sys.meta_path.insert(0, StandIns(packages.split()))


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Provenance(TorchDispatchMode):
    """Follows each tensor of a checkpoint through PyTorch's operations to where it ends."""

    def __init__(self, tensors):
        super().__init__()
        self.sources = {address(tensor): {name} for name, tensor in tensors.items()}
        self.alive = []  # so that no address is used twice
        self.recast = set()  # codes copied into floats, or floats into codes
        self.read = set()  # as a Python number

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        inputs = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if operation is torch.ops.aten.copy_.default:
            target, *inputs = inputs
            if holds_floats(target) != holds_floats(inputs[0]):
                self.recast |= self.sources.get(address(inputs[0]), set())
        names = set().union(*(self.sources.get(address(each), ()) for each in inputs))
        if (
            operation is torch.ops.aten._local_scalar_dense.default
            and inputs[0].is_floating_point()
        ):
            self.read |= names
        for output in tree_leaves(result):
            if names and isinstance(output, torch.Tensor):
                self.sources.setdefault(address(output), set()).update(names)
                self.alive.append(output)
        return result


def holds_floats(tensor):
    return tensor.is_floating_point() and tensor.element_size() > 1


def raw(parameter):
    return torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage())


def is_marked(parameter):
    marked = raw(parameter) == MARKER
    return len(marked) > 0 and bool(marked.unfold(0, min(RUN, len(marked)), 1).all(1).any())


def lacks_its_tower(folder):
    """Such a model is served for text alone."""
    config = json.loads((Path(folder) / "config.json").read_text())
    return "text_config" in config and "vision_config" not in config


def read_checkpoint(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    tensors = {name: each for file in files for name, each in load_file(file).items()}
    if lacks_its_tower(folder):
        for name in [name for name in tensors if re.search("^aligner|^mm_projector|bias_vl", name)]:
            del tensors[name]
    return {name: each.clone() for name, each in tensors.items()}


def run_at_once(_pool, function, *arguments, **keywords):
    """In place of ThreadPoolExecutor.submit: a dispatch mode sees only its own thread."""
    future = Future()
    future.set_result(function(*arguments, **keywords))
    return future


def is_needed(name, tensors, config):
    """No server needs GPTQ's g_idx, nor its zero points if they are all one. A prediction
    layer is for a draft model, and Gemma 4's last layers use an earlier one's keys and values.
    LLaVA takes its tower's output before the last norm."""
    layer = re.search(r"^model\.(?:language_model\.)?layers\.(\d+)\.", name)
    shared = getattr(config, "num_kv_shared_layers", 0) * bool(re.search(r"attn\.[kv]_", name))
    in_decoder = int(layer[1]) < config.num_hidden_layers - shared if layer else name[:4] != "mtp."
    stem, _, part = name.rpartition(".")
    constant = part == "qzeros" and f"{stem}.g_idx" in tensors and len(tensors[name].unique()) == 1
    return (
        in_decoder
        and not stem.endswith("vision_model.post_layernorm")
        and part != "g_idx"
        and not constant
    )


def load_and_inspect(model, folder, config, unread):
    """What is amiss after model.load_weights. No part of a parameter may be left as it was, so no
    expert and no shard of a fused module, unless its name matches `unread`. And every tensor must
    arrive in a parameter of its own kind."""
    tensors = read_checkpoint(folder)
    # A tower that is not served has no memory.
    parameters = {name: each for name, each in model.named_parameters() if not each.is_meta}
    for name, parameter in parameters.items():
        if not re.search(r"\.w\d+_input_scale$", name):  # its loader tells a first value by the 1
            raw(parameter).fill_(MARKER)
    with Provenance(tensors) as flow, patch.object(ThreadPoolExecutor, "submit", run_at_once):
        model.load_weights(iter(tensors.items()))
    held = [*model.parameters(), *model.buffers()]
    used = flow.read.union(*(flow.sources.get(address(each), ()) for each in held))
    unloaded = [name for name, parameter in parameters.items() if is_marked(parameter)]
    # SGLang keeps room for keys and values in the layers that use an earlier one's.
    layers = range(config.num_hidden_layers)
    for layer in layers[len(layers) - getattr(config, "num_kv_shared_layers", 0) :]:
        unread += rf"|language_model\.layers\.{layer}\.self_attn\.qkv_proj"
    needed = [name for name in tensors if is_needed(name, tensors, config)]
    return [
        *(f"{name} is not loaded" for name in unloaded if not re.search(unread, name)),
        *(f"{name} is not used" for name in needed if name not in used),
        *(
            f"{name} changes type"
            for name in needed
            if name in flow.recast and "_shape" not in name
        ),
    ]


def serve(load):
    """Answers each line of JSON, the keywords of `load`, which returns a list of faults."""
    for line in sys.stdin:
        try:
            faults = load(**json.loads(line))
            reply = {"outcome": "wrong" if faults else "whole", "detail": "; ".join(faults[:4])}
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            detail = f"{Path(place.filename).name}:{place.lineno}: {error!r:.300}"
            reply = {"outcome": "stops", "detail": detail}
        print(json.dumps(reply), file=REPLIES, flush=True)
