"""GPTQModel as the judge of the gptq, awq and qqq formats, and as another tool that writes them.

It lives in an environment of its own and is slow to import, so one process, which runs this file,
answers every request.
"""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

BACKENDS = {"gptq": "gptq_torch", "awq": "awq_torch", "qqq": "qqq_torch"}
SETTINGS = {
    "GPTQMODEL_CPU_WORKERS": "2",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "GPTQMODEL_DISABLE_PACK_EXT": "1",
}


class GPTQModel:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def ask(self, action, **arguments):
        print(json.dumps([action, arguments], default=str), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"GPTQModel ended: {(self.folder / 'log').read_text()[-2000:]}"
        reply = json.loads(line)
        assert "failure" not in reply, reply["failure"]
        return reply["result"]

    def logits(self, checkpoint, rows):
        """[all tokens, vocabulary], and the number of modules that it loaded as quantized."""
        path = self.folder / "logits.npy"
        quantized = self.ask("save_logits", checkpoint=checkpoint, rows=rows, path=path)
        return np.load(path), quantized

    def quantize(self, model, output, rows, **settings):
        self.ask("quantize", model=model, output=output, rows=rows, settings=settings)
        return output


@contextlib.contextmanager
def running(python, folder):
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            [python, "-P", __file__],
            cwd=folder,
            env={**os.environ, **SETTINGS},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        yield GPTQModel(process, folder)


def write_decoded(checkpoint, destination):
    """A plain checkpoint of the weights as GPTQModel decodes them."""
    from support import needs

    destination.mkdir()
    with running(needs.python_for("gptqmodel"), destination.parent) as gptqmodel:
        gptqmodel.ask("save_decoded", checkpoint=checkpoint, destination=destination)
    return destination


def load(checkpoint):
    import gptqmodel
    import torch

    config = json.loads((Path(checkpoint) / "config.json").read_text())
    backend = BACKENDS[config["quantization_config"]["quant_method"]]
    return gptqmodel.GPTQModel.load(checkpoint, backend=backend, device="cpu", dtype=torch.float16)


def save_decoded(checkpoint, destination):
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear
    from safetensors.torch import load_file, save_file

    tensors = {}
    for path in Path(checkpoint).glob("*.safetensors"):
        tensors.update(load_file(path))
    for name, module in load(checkpoint).model.named_modules():
        if isinstance(module, BaseQuantLinear):
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                del tensors[f"{name}.{part}"]
            tensors[f"{name}.weight"] = module.dequantize_weight().T.float().contiguous()
    save_file(tensors, f"{destination}/model.safetensors", {"format": "pt"})
    config = json.loads((Path(checkpoint) / "config.json").read_text())
    del config["quantization_config"]
    (Path(destination) / "config.json").write_text(json.dumps(config))


def save_logits(checkpoint, rows, path):
    import torch
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear

    model = load(checkpoint)
    for module in model.model.modules():
        # Its GLM block expects logits alone from a router that now returns its choices too.
        if type(module).__name__ == "Glm4MoeTopkRouter":
            module.register_forward_hook(lambda _module, _inputs, output: output[0])
    with torch.no_grad():
        outputs = [model.model(torch.tensor([row]), use_cache=False).logits[0] for row in rows]
    np.save(path, torch.cat(outputs).float().numpy())
    return sum(isinstance(module, BaseQuantLinear) for module in model.model.modules())


def quantize(model, output, rows, settings):
    import gptqmodel

    config = gptqmodel.QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    loaded = gptqmodel.GPTQModel.load(model, config)
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    loaded.quantize(samples, backend=BACKENDS[settings.get("method", "gptq")])
    loaded.save(output)


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # GPTQModel logs to standard output
    actions = {each.__name__: each for each in (save_logits, save_decoded, quantize)}
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            reply = {"result": actions[action](**arguments)}
        except Exception:
            reply = {"failure": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
