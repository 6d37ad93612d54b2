"""transformers and compressed-tensors as judges of what quench writes."""

import json
import re
from pathlib import Path

import numpy as np

from support import needs, program
from support.checkpoint import Checkpoint

LOADING_FAULTS = ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
STATIC_SCALES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def load(folder, dtype="float32"):
    """Fails where transformers would fill in random weights and carry on."""
    torch, transformers = needs.module("torch"), needs.module("transformers")
    wrapped = "text_config" in json.loads((Path(folder) / "config.json").read_text())
    kind = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    faults = {kind: report[kind] for kind in LOADING_FAULTS if report[kind]}
    assert not faults, f"transformers did not load {folder} cleanly: {faults}"
    return model.eval()


def load_rounding(folder):
    """In fp32, and it rounds the inputs that its config names. compressed-tensors decodes FP4 and
    MXFP8 to bf16 on the first pass, whatever the model's type is."""
    groups = Checkpoint(folder).config["quantization_config"]["config_groups"].values()
    if not any(group["weights"].get("scale_dtype") for group in groups):
        return load(folder)
    loaded = load(folder, "bfloat16")
    logits(loaded, [[0]])
    return needs.module("torch").nn.Module.float(loaded)  # transformers refuses to cast it


def logits(model, rows):
    """[all tokens, vocabulary] in fp32. Rows run one by one, so nothing is padded."""
    torch = needs.module("torch")
    with torch.no_grad():
        outputs = [model(torch.tensor([row]), use_cache=False).logits[0] for row in rows]
    return torch.cat(outputs).float().numpy()


def distance(values, reference):
    """The error's norm relative to the reference's."""
    assert values.shape == reference.shape
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))


def typical_distance(values, reference):
    """The median over tokens, as a few of them may change experts."""
    return np.median(np.linalg.norm(values - reference, axis=1) / np.linalg.norm(reference, axis=1))


def assert_same_logits(theirs, model, output, rows, limit=0.02):
    """A consumer's logits differ from ours by rounding: far less than quantizing moved them."""
    ours = typical_distance(program.logits(model, rows, output), theirs)
    original = typical_distance(program.logits(model, rows), theirs)
    assert ours < limit
    assert ours < max(original / 4, limit / 2)


def score(model, reference, rows):
    """What `quench eval` reports, under the same keys."""
    torch = needs.module("torch")
    per_token = []
    for row in rows:
        ours, theirs = (
            torch.from_numpy(logits(each, [row])[:-1]).log_softmax(-1)
            for each in (model, reference)
        )
        truth = torch.arange(len(row) - 1), torch.tensor(row[1:])
        kl = (theirs.exp() * (theirs - ours)).sum(-1)
        agrees = ours.argmax(-1) == theirs.argmax(-1)
        per_token.append(torch.stack([ours[truth], theirs[truth], kl, agrees]).double())
    scored = torch.cat(per_token, dim=1)
    likelihood, reference_likelihood, kl, agreement = scored.mean(1).tolist()
    return {
        "tokens": scored.shape[1],
        "perplexity": np.exp(-likelihood),
        "reference_perplexity": np.exp(-reference_likelihood),
        "kl_mean": kl,
        "top1_agreement": agreement,
    }


def divergence(model, reference_logits, rows):
    """`score`'s kl_mean, from the reference's logits: [rows, tokens, vocabulary]."""
    torch = needs.module("torch")
    means = []
    for row, wanted in zip(rows, reference_logits, strict=True):
        ours, theirs = (
            torch.tensor(each[:-1]).log_softmax(-1) for each in (logits(model, [row]), wanted)
        )
        means.append((theirs.exp() * (theirs - ours)).sum(-1).double().mean().item())
    return float(np.mean(means))


def scheme_of(name, config):
    """The one group of a quantization config that claims the module."""
    match_name = needs.module("compressed_tensors.utils.match").match_name

    def claims(targets):
        return any(match_name(name, target) for target in targets)

    assert not claims(config.ignore), f"{name} is packed, but listed as ignored"
    groups = config.config_groups.values()
    named = [group for group in groups if claims(group.targets)]
    found = named or [group for group in groups if "Linear" in group.targets]
    assert len(found) == 1, f"{len(found)} config groups claim {name}"
    return found[0]


def unpack(folder):
    """{name: tensor}, with each packed module decoded to fp32 by compressed-tensors."""
    load_file = needs.module("safetensors.torch").load_file
    compressors = needs.module("compressed_tensors.compressors").BaseCompressor
    checkpoint = Checkpoint(folder)
    config = needs.module("compressed_tensors.quantization").QuantizationConfig.model_validate(
        checkpoint.config["quantization_config"]
    )
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors.update(load_file(path))
    for name in checkpoint.quantized:
        scheme = scheme_of(name, config)
        packing = compressors.get_value_from_registry(scheme.format)
        parts = {
            part: tensors.pop(f"{name}.{part}") for part in packing.compression_param_names(scheme)
        }
        parts["weight_scale"] = parts["weight_scale"].float()
        tensors[f"{name}.weight"] = packing.decompress(parts, scheme)["weight"].float()
    return {name: each for name, each in tensors.items() if not name.endswith(STATIC_SCALES)}


def stack_granite_experts(tensors):
    """Back to the 3-D tensors, the only form in which transformers reads them."""
    torch = needs.module("torch")
    blocks = {}
    for name in tensors:
        if found := re.fullmatch(r"(.*)\.experts\.\d+\.down_proj\.weight", name):
            blocks[found[1]] = blocks.get(found[1], 0) + 1
    for block, count in blocks.items():
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{j}.{role}.weight") for j in range(count)])
            for role in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{block}.input_linear.weight"] = torch.cat([gate, up], dim=1)
        tensors[f"{block}.output_linear.weight"] = down


def write_unpacked(folder, destination):
    """A plain checkpoint of the decoded weights, for outputs that transformers cannot load."""
    config, tensors = Checkpoint(folder).config, unpack(folder)
    del config["quantization_config"]
    if config["model_type"] == "granitemoe":
        stack_granite_experts(tensors)
    destination.mkdir()
    (destination / "config.json").write_text(json.dumps(config))
    save_file = needs.module("safetensors.torch").save_file
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    return destination


def token_errors(values, reference):
    return np.linalg.norm(values - reference, axis=1) / np.linalg.norm(reference, axis=1)
