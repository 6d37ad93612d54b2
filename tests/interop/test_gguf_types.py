"""Blocks and mixes against the `gguf` package and llama-quantize, in both directions."""

import numpy as np
import pytest

from support import llama_cpp, program, tokens

long = pytest.mark.long
TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
]
MIXES = [*TYPES, "Q3_K_S", "Q3_K_L", "Q4_K_S", "Q5_K_S"]
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "num_hidden_layers": 1}
ROWS = tokens.random_rows(1, 16)
GGUF = ["--format", "gguf"]


def convert(quench, model, output, scheme, *options):
    quench.convert(model, output, *GGUF, "--method", "rtn", "--scheme", scheme, *options)
    return output


def assert_decoded_alike(model, path):
    """Logits pass through every weight, so they are equal only if the weights are."""
    file = llama_cpp.File(path)
    decoded = file.rewrite(path.with_name("decoded.gguf"), file.decoded())
    assert np.array_equal(program.logits(model, ROWS, path), program.logits(model, ROWS, decoded))


@pytest.mark.parametrize("name", TYPES)
def test_blocks_hold_what_the_method_chose(quench, synthetic_model, tmp_path, name):
    """A module's recorded error comes from its codes, before they are packed."""
    model = synthetic_model("llama", **WIDE)
    original = llama_cpp.File(convert(quench, model, tmp_path / "f32.gguf", "F32"))
    output = convert(quench, model, tmp_path / "model.gguf", name, "--pure")
    errors = {module["name"]: module["error"] for module in quench.json("show", 2)["modules"]}
    file = llama_cpp.File(output)
    for module, tensor in (("self_attn.k_proj", "attn_k"), ("mlp.down_proj", "ffn_down")):
        tensor = f"blk.0.{tensor}.weight"
        assert file.types[tensor] == name
        weights = original.values(tensor).astype(np.float64)
        error = np.square(file.values(tensor) - weights).sum() / np.square(weights).sum()
        assert error == pytest.approx(errors[f"model.layers.0.{module}"], rel=1e-5)
        assert error < 0.12
    assert_decoded_alike(model, output)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("Q3_K", "Q8_0") else long) for name in TYPES]
)
def test_files_of_llama_quantize_are_read(quench, synthetic_model, tmp_path, name):
    model = synthetic_model("llama", **WIDE)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    assert_decoded_alike(model, llama_cpp.quantize(original, tmp_path / "theirs.gguf", name))


SLIM = {"hidden_size": 256, "head_dim": 32, "num_attention_heads": 8, "num_hidden_layers": 16}
SHAPES = {
    "dense": ("llama", {**SLIM, "intermediate_size": 256}),
    "tied": ("llama", {**SLIM, "num_key_value_heads": 4, "tie_word_embeddings": True}),
    "eight-experts": ("glm4_moe", {**SLIM, "num_hidden_layers": 3, "moe_intermediate_size": 256}),
    "fallbacks": ("llama", {"hidden_size": 96, "num_hidden_layers": 8}),
}
QUICK = (("fallbacks", "Q4_K"), ("eight-experts", "Q4_0"))


@pytest.mark.parametrize(
    ("shape", "mix"),
    [
        pytest.param(shape, mix, marks=() if (shape, mix) in QUICK else long)
        for shape in SHAPES
        for mix in MIXES
    ],
)
def test_mixes_choose_as_llama_quantize(quench, synthetic_model, tmp_path, shape, mix):
    family, changes = SHAPES[shape]
    model = synthetic_model(family, **changes)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    theirs = llama_cpp.File(llama_cpp.quantize(original, tmp_path / "theirs.gguf", mix))
    ours = llama_cpp.File(convert(quench, model, tmp_path / "ours.gguf", mix))
    assert ours.types == theirs.types
    assert ours.key("general.file_type") == theirs.key("general.file_type")


def test_options_choose_as_llama_quantize(quench, synthetic_model, tmp_path):
    model = synthetic_model("llama", **{**WIDE, "num_hidden_layers": 2})
    options = ["--tensor-type", r"1\.FFN_(up|gate)=q8_0", "--tensor-type", "output=Q5_0"]
    options += ["--tensor-type", "ffn_up=q5_1", "--token-embedding-type", "f16"]
    options += ["--output-tensor-type", "q4_1"]
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    theirs = llama_cpp.quantize(original, tmp_path / "theirs.gguf", "Q4_0", *options)
    ours = convert(quench, model, tmp_path / "ours.gguf", "Q4_0", *options)
    assert llama_cpp.File(ours).types == llama_cpp.File(theirs).types


def join_gate_and_up(tensors):
    gate, up = (tensors.pop(f"blk.1.ffn_{part}_exps.weight")[0] for part in ("gate", "up"))
    tensors["blk.1.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), None)


def join_latent_halves(tensors):
    keys, values = (tensors.pop(f"blk.0.attn_{part}_b.weight")[0] for part in "kv")
    whole = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
    tensors["blk.0.attn_kv_b.weight"] = (whole.reshape(-1, whole.shape[-1]), None)


def cut_padding(tensors):
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = (tensors[name][0][:250], None)


@long
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deepseek_v3", join_gate_and_up),
        ("deepseek_v3", join_latent_halves),
        ("gemma3", cut_padding),
    ],
)
def test_other_converters_layouts_are_read(quench, tiny_model, tmp_path, family, change):
    model = tiny_model(family)
    ours = convert(quench, model, tmp_path / "ours.gguf", "F32")
    file = llama_cpp.File(ours)
    tensors = file.decoded()
    change(tensors)
    theirs = file.rewrite(tmp_path / "theirs.gguf", tensors)
    assert np.array_equal(program.logits(model, ROWS, theirs), program.logits(model, ROWS, ours))


def test_parts_of_llama_gguf_split_are_read(quench, synthetic_model, tmp_path):
    model = synthetic_model("llama")
    whole = convert(quench, model, tmp_path / "whole.gguf", "BF16")
    options = ["--split-max-tensors", 8, "--no-tensor-first-split"]
    llama_cpp.call("llama-gguf-split", *options, whole, tmp_path / "cut")
    last = sorted(tmp_path.glob("cut-*"))[-1]
    assert np.array_equal(program.logits(model, ROWS, last), program.logits(model, ROWS, whole))


def test_a_type_that_quench_lacks_is_listed_but_not_evaluated(quench, synthetic_model, tmp_path):
    model = synthetic_model("llama", **WIDE)
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    tensors = llama_cpp.File(original).decoded()
    tensors["output.weight"] = (tensors["output.weight"][0].astype(np.float64), None)
    theirs = llama_cpp.File(original).rewrite(tmp_path / "theirs.gguf", tensors)
    assert quench.json("inspect", theirs)["bytes"] == llama_cpp.File(theirs).data_bytes
    assert "F64" in quench("eval", theirs, "--reference", model, code=2).stderr
