"""The trials of support.sweep. Run with a judge, a folder, and any classes to keep to."""

import copy
import functools
import gc
import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from support import gptq_peer, hqq_peer, miniatures, peer, tokens
from support.program import Quench, tool

IDS = torch.arange(4, 28)[None]
# Four bits move a random matrix by a tenth of its norm, and a wrong one is off by all of it.
WEIGHT_BOUND = 0.25
# Of how far the logits move when the layers' matrices are left random.
LOGIT_BOUND = 0.3
# compressed-tensors stores codes as `weight_packed`, or a byte each as `weight`. For each: a
# scheme, one of 8 bits, and one that fits any width.
STORAGES = {
    "packed": ("W4A16", "W8A16", "W8A16-channel"),
    "bytes": ("FP8_DYNAMIC", "FP8_DYNAMIC", "FP8_DYNAMIC"),
}

# Released models whose modules differ from those of their default config.
GEMMA4_EXPERTS = {"enable_moe_block": True}
VARIANTS = {
    "DeepseekV2ForCausalLM": [{"q_lora_rank": None}],
    "Gemma4ForCausalLM": [GEMMA4_EXPERTS],
    "Gemma4ForConditionalGeneration": [{"text_config": GEMMA4_EXPERTS}],
    "InternVLForConditionalGeneration": [{"text_config": {"model_type": "qwen3_moe"}}],
    "Mistral3ForConditionalGeneration": [{"text_config": {"model_type": "mistral4"}}],
}
# Embedding models, rerankers and reward models are made of these.
HEAD_STEMS = "Bert Gemma2 Gemma3 Gemma3Text Llama Mistral Phi3 Qwen2 Qwen3 Roberta XLMRoberta"
OTHER_HEADS = [
    stem + head for stem in HEAD_STEMS.split() for head in ("Model", "ForSequenceClassification")
]
# Checkpoints of these are about without the base model's prefix on their tensors.
BARE = ["Bloom", "Gemma2", "OPT", "Qwen2", "Qwen3", "XGLM"]


class MisloadError(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise MisloadError(reason)


def logits_of(model):
    torch.manual_seed(0)  # a diffusion model starts from noise
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False)[0].flatten(0, -2).float().numpy()


def load(model_class, folder):
    """The model after a forward pass, which decodes its weights, and its logits."""
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    faults = [fault for kind in peer.LOADING_FAULTS for fault in report[kind]]
    require(not faults, sorted(map(str, faults))[:3])
    logits = logits_of(model)
    require(torch.from_numpy(logits).isfinite().all(), "its logits are not finite")
    return model, logits


def require_close(name, values, wanted):
    require(values.shape == wanted.shape, f"{name} has another shape")
    error = (values.float() - wanted.float()).norm()
    require(error <= WEIGHT_BOUND * wanted.float().norm(), f"{name} is not the source's")


def stack_of(name):
    """What comes before the first number: `model.layers.`."""
    return re.match(r"(?:(?:[^.]*\.)*?(?=\d+\.))?", name)[0]


def within_layer(name):
    return re.sub(r"(?<=experts\.)\d+\.", "#.", name.removeprefix(stack_of(name)).split(".", 1)[1])


def setting(names, scheme):
    return ["--set", f"re:({'|'.join(map(re.escape, names))})$={scheme}"] if names else []


def ignoring(names):
    return ["--ignore", f"re:({'|'.join(map(re.escape, names))})$"] if names else []


class Subject:
    """A tiny model on disk, what quench makes of it, and transformers' reading of the source."""

    def __init__(self, folder):
        self.source, self.output = folder / "model", folder / f"output-{os.getpid()}"
        self.quench = Quench(folder / f"runs-{os.getpid()}.db", tool("quench-unchecked"))
        self.config = json.loads((self.source / "config.json").read_text())
        self.model_class = getattr(transformers, self.config["architectures"][0])
        self.model, self.logits = load(self.model_class, self.source)

        self.modules = modules = self.plan()
        default = [name for name in modules if modules[name]["action"] == "quantize"]
        require(default, "quench finds nothing to quantize")
        self.stack = stack_of(default[0])
        widest = self.plan("--set", f"{self.stack}*=W8A16-channel")
        others = [name for name in widest if widest[name]["action"] == "quantize"]
        head = re.compile(r"(\D*\.)?(lm_head|embed_out|head|output|output_layer)")
        self.kinds = {
            "linears": [name for name in default if "#" not in within_layer(name)],
            "experts": [name for name in default if "#" in within_layer(name)],
            "sensitive": [name for name in others if name not in default],
            "head": list(filter(head.fullmatch, modules))[:1],
        }
        routers = [name for name in others if modules[name]["rows"] == miniatures.EXPERTS]
        assert not routers, f"quench would round the routers {routers}"

    @functools.cached_property
    def misload(self):
        """How far the logits move if the layers are left random."""
        broken = copy.deepcopy(self.model)
        torch.manual_seed(1)
        layers = tuple(stack_of(name) for names in self.loaded.values() for name in names)
        miniatures.randomize(
            each for each in broken.named_parameters() if each[0].startswith(layers)
        )
        return peer.typical_distance(logits_of(broken), self.logits)

    def plan(self, *options):
        options = ["--scheme", "W8A16-channel", "--method", "rtn", "--threads", 1, *options]
        plan = self.quench.json("plan", self.source, "--modules", *options, code=None)
        require("modules" in plan, plan.get("error"))
        return {module["name"]: module for module in plan["modules"]}

    @functools.cached_property
    def loaded(self):
        """{a layer's stored matrix: the modules that transformers fills from it}, told by rows."""
        tensors = load_file(self.source / "model.safetensors")
        owners = {
            row.tobytes(): name
            for name in self.modules
            if name.startswith(self.stack) and f"{name}.weight" in tensors
            for row in tensors[f"{name}.weight"].float().numpy()
        }
        found = {}
        for name, module in self.model.named_modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, torch.Tensor) and weight.ndim == 2:
                for row in weight.detach().numpy()[[0, -1]]:
                    if row.tobytes() in owners:
                        found.setdefault(owners[row.tobytes()], set()).add(name)
        return found

    def renaming(self):
        """transformers' names, where they are not the checkpoint's."""
        loaded, modules = self.loaded, dict(self.model.named_modules())
        names = {name for names in loaded.values() for name in names}
        stack = min((stack_of(name) for name in names), default=self.stack)
        inner = {}
        for stored in loaded:
            for name in loaded[stored]:
                if stack_of(name) and within_layer(name) != within_layer(stored):
                    inner.setdefault(within_layer(stored), set()).add(within_layer(name))
        head = self.model.get_output_embeddings()
        head = next((name for name in modules if modules[name] is head), None)
        towers = set()
        for name, module in modules.items():
            known = name == head or name.startswith(stack) or name in self.modules
            if isinstance(module, torch.nn.Linear) and not known:
                words = name.split(".")
                parts = (".".join(words[: i + 1]) for i in range(len(words)))
                taken = f"\n{stack}\n{head}."
                towers.add(next(part for part in parts if f"\n{part}." not in taken))
        renaming = {
            "layers": stack if stack != self.stack else None,
            "modules": {name: sorted(inner[name]) for name in sorted(inner)},
            "head": head if [head] != self.kinds["head"] else None,
            "others": sorted(towers),
        }
        return {key: value for key, value in renaming.items() if value}

    def line(self, text_type):
        names = [*self.kinds["linears"], *self.kinds["experts"], *self.kinds["sensitive"]]
        line = {
            "type": self.config["model_type"],
            "class": self.model_class.__name__,
            "text_type": text_type,
            "layers": self.stack,
            "modules": " ".join(sorted(set(map(within_layer, names)))),
            "loaded": self.renaming(),
        }
        return {key: value for key, value in line.items() if value}

    def passes(self, judge, *options):
        """Whether the output of these options is written, and satisfies the judge."""
        shutil.rmtree(self.output, ignore_errors=True)
        fixed = ["-o", self.output, "--unverified", "--no-reuse", "--method", "rtn", "--threads", 1]
        done = self.quench("run", self.source, *fixed, "--json", *options, code=None)
        assert done.code in (0, 2), done.stderr
        try:
            require(done.code == 0, done.stderr)
            judge(self)
        except Exception as error:  # a loader may raise anything
            shown = [str(option)[:30] for option in options]
            print("FAILS", self.source.parent.name, *shown, " ".join(str(error).split())[:200])
            return False
        return True

    def require_logits(self, logits, wanted=None):
        distance = peer.typical_distance(logits, self.logits if wanted is None else wanted)
        print("DISTANCE", self.source.parent.name, f"{distance / self.misload:.3f}")
        require(distance < LOGIT_BOUND * self.misload, f"logits are off by {distance:.2f}")

    def kinds_that_pass(self, judge, options, confirm=None, further=None):
        """The default modules, else those but for experts. Then as many further kinds as pass."""
        present = [kind for kind in ("linears", "experts") if self.kinds[kind]]
        tries = [(present, options)]
        if self.kinds["experts"]:
            tries.append((["linears"], [*options, "--ignore", "*.experts.*"]))
        kinds, options = next((each for each in tries if self.passes(judge, *each[1])), ([], None))
        if not kinds or (confirm and not confirm(options)):
            return []
        wanted = [kind for kind in ("head", "sensitive") if further and self.kinds[kind]]
        for more in [wanted, *([[kind] for kind in wanted] if wanted[1:] else [])]:
            names = [name for kind in more for name in self.kinds[kind]]
            if names and self.passes(judge, *options, *setting(names, further)):
                return kinds + more
        return kinds

    def first_of_each(self):
        """One of each of the linears that a layer can have, but never all the linears."""
        firsts = {within_layer(name): name for name in reversed(self.kinds["linears"])}
        return list(firsts.values()) if len(firsts) < len(self.kinds["linears"]) else []


def loads(subject):
    model, logits = load(subject.model_class, subject.output)
    weights = model.state_dict()
    for name, wanted in subject.model.state_dict().items():
        require(name in weights, f"{name} is lost")
        require_close(name, weights[name], wanted)
    return logits


def loads_and_agrees(subject):
    subject.require_logits(loads(subject))


def takes_hqq_layers(subject):
    """Its layers are put in place by name, and the other tensors are loaded by name."""
    tensors, layers = hqq_peer.read(subject.output)
    require(tensors.keys() <= subject.model.state_dict().keys(), "tensors are renamed")
    for name, layer in layers.items():
        linear = subject.model.get_submodule(name)
        require(type(linear).forward is torch.nn.Linear.forward, f"{name} is no plain Linear")
        require_close(name, layer.dequantize(), linear.weight)


def gptqmodel_logits(subject):
    path = subject.output / "logits.npy"
    count = gptq_peer.save_logits(subject.output, IDS.tolist(), path)
    stored = load_file(subject.output / "model.safetensors")
    require(count == sum(name.endswith(".qweight") for name in stored), "modules are missed")
    return gptq_peer.np.load(path)


def judge_transformers(subject):
    verdict, confirmed = {}, {}
    for storage, (scheme, fine, further) in STORAGES.items():

        def confirm(options, fine=fine):
            """Modules are found by name, as kept ones and as those of a second scheme."""
            if not confirmed.get("names"):
                options, firsts = [*options, "--scheme", fine], subject.first_of_each()
                confirmed["names"] = subject.passes(
                    loads_and_agrees, *options, *setting(firsts, "W8A16-g16")
                ) and subject.passes(loads, *options, *ignoring(firsts))
            return confirmed.get("names")

        options = ["--serve", "transformers", "--scheme", scheme]
        verdict[storage] = subject.kinds_that_pass(loads, options, confirm, further)
    return verdict


def judge_pinned(subject):
    dense = ["--format", "dense", "--scheme", "W8A16-channel"]
    assert subject.passes(loads_and_agrees, *dense), "the dense format is taken to load always"
    options = ["--format", "hqq", "--group-size", 32]
    return {
        **judge_transformers(subject),
        "hqq": subject.kinds_that_pass(takes_hqq_layers, options),
    }


def judge_gptqmodel(subject):
    # It opens a tokenizer and any image processor, and needs neither for logits.
    tokens.write_tokenizer(subject.source)
    special = dict.fromkeys(("pad_token", "eos_token", "bos_token", "unk_token"), "!")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (subject.source / "tokenizer_config.json").write_text(json.dumps(settings))
    transformers.AutoProcessor.from_pretrained = lambda *_, **__: None

    def agrees(subject):
        subject.require_logits(gptqmodel_logits(subject))

    def agrees_with_gptq(subject):
        """awq has only four bits, which move a random model's logits too far."""
        awq = gptqmodel_logits(subject)
        twin = [*served, *four, "--format", "gptq", *ignoring(subject.kinds["experts"] * experts)]
        require(
            subject.passes(lambda _: subject.require_logits(gptqmodel_logits(_), awq), *twin), ""
        )

    served, four = ["--serve", "gptqmodel"], ["--scheme", "W4A16-g32"]
    gptq = subject.kinds_that_pass(agrees, [*served, "--format", "gptq", "--scheme", "W8A16-g32"])
    experts = "experts" not in gptq
    options = [*served, *four, "--format", "awq", *ignoring(subject.kinds["experts"] * experts)]
    return {
        "gptq": gptq,
        "awq": gptq if gptq and subject.passes(agrees_with_gptq, *options) else [],
    }


def all_classes():
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    )
    return sorted({*OTHER_HEADS, *(name for table in tables for name in table.values())})


def save_bare(model, folder):
    model.save_pretrained(folder)
    tensors, prefix = load_file(folder / "model.safetensors"), f"{model.base_model_prefix}."
    bare = {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})


def write_subjects(folder, name, variant, changes):
    """A model under each set of names that checkpoints of it have. Those with one line are one."""
    model = miniatures.build(getattr(transformers, name), changes).to(torch.bfloat16)
    layouts = {
        "released": model.save_pretrained,
        "loaded": lambda path: model.save_pretrained(path, save_original_format=False),
    }
    if name.removesuffix("ForCausalLM") in BARE:
        layouts["bare"] = lambda path: save_bare(model, path)
    seen = []
    for layout, save in layouts.items():
        home = folder / f"{name}-{variant}-{layout}"
        save(home / "model")
        names = set(load_file(home / "model" / "model.safetensors"))
        if names not in seen:
            seen.append(names)
            line = Subject(home).line(changes.get("text_config", {}).get("model_type"))
            if line not in seen:
                seen.append(line)
                (home / "line.json").write_text(json.dumps(line))
                continue
        shutil.rmtree(home)


def skipping(label, action, *arguments):
    """What `action` gives, or None if transformers cannot make or read the unquantized model."""
    gc.collect()
    gc.freeze()  # or most of the time goes on looking over the imported modules
    try:
        return action(*arguments)
    except Exception as error:  # transformers may raise anything
        if "quench would" in str(error):
            raise
        print("SKIPPED", label, " ".join(repr(error).split())[:200])
        return None


def build(folder, classes):
    for name in classes or all_classes():
        for variant, changes in enumerate([{}, *VARIANTS.get(name, [])]):
            skipping(name, write_subjects, folder, name, variant, changes)


def judge(name, folder):
    trial = {"newest": judge_transformers, "pinned": judge_pinned, "gptqmodel": judge_gptqmodel}
    for home in sorted(path.parent for path in folder.glob("*/line.json")):
        if subject := skipping(home.name, Subject, home):
            (home / f"verdict-{name}.json").write_text(json.dumps(trial[name](subject)))
            shutil.rmtree(subject.output, ignore_errors=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    if sys.argv[1] == "newest":
        build(Path(sys.argv[2]), sys.argv[3:])
    judge(sys.argv[1], Path(sys.argv[2]))
