"""quench's GGUF files against those of llama.cpp's converter, on models as they are published."""

import re

import numpy as np
import pytest

from interop.test_gguf_models import TEXT, assert_runs_alike, convert
from interop.test_imatrix_peers import LENGTH, SAMPLES, distance, their_imatrix
from support import imatrix, llama_cpp, released, tiny, tokens
from support.checkpoint import Checkpoint

long = pytest.mark.long
NO_MODULES = "ple_conv|_inp.w|_fn.w|_ape.w"  # matrices that are always F32
RTN = ["--method", "rtn"]
FAMILIES = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_moe"),
    *("gemma4_unified", "muse_glimmer", "glm4_moe_lite", "glm4_moe", "deepseek_v3", "ministral3"),
    *("mistral4", "gpt_oss", "kimi_k25", "smollm3", "deepseek_v32", "glm_moe_dsa", "qwen4_exp"),
    *("nemotron_h", "nemotron_h_latent", "glm5_next", "minimax_m2", "minimax_m3_vl", "laguna"),
    *("lfm2", "lfm2_moe", "deepseek_v4", "deepseek_v41", "kimi_k3"),
]
WITHOUT_CONVERTER = [
    ("mimo_v2_flash", {}),  # which the converter cannot read through transformers 5
    ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}),
]
# llama.cpp reads these too. The converter leaves them to its defaults, or to a guess by size.
OWN_KEYS = {
    *("vocab_size", "feed_forward_length", "rope.dimension_count", "expert_gating_func"),
    *("attention.temperature_scale", "attention.temperature_length"),
    *("attention.sliding_window_pattern", "attention.indexer.types", "attention.key_length"),
    *("attention.value_length", "attention.layer_norm_rms_epsilon", "expert_shared_count"),
    *("expert_group_count", "expert_group_used_count"),
}


def some(names, *quick):
    return [pytest.param(name, marks=() if name in quick else long) for name in names]


def keys(file, *prefixes):
    """A list with one value for all layers is as good as that value."""
    found = {}
    for name in file.fields:
        if prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None):
            value = file.key(name)
            uniform = "head_count" in name and isinstance(value, list) and len(set(value)) == 1
            found[name.removeprefix(prefix)] = value[0] if uniform else value
    return found


def assert_same_tensors(ours, theirs):
    """Routers and some small tensors are F32 where the converter has BF16, with the same values."""
    wider = {name: "F32" for name in theirs.types if re.search(NO_MODULES, name)}
    decoded = {name: "BF16" for name, kind in theirs.types.items() if kind == "MXFP4"}
    assert ours.types == theirs.types | wider | decoded
    for name, tensor in theirs.tensors.items():
        assert np.trim_zeros(ours.tensors[name].shape - 1, "b").tolist() == (
            np.trim_zeros(tensor.shape - 1, "b").tolist()
        ), name
        computed = name.endswith(("ssm_a", "per_dim_scale.weight"))
        values = (each.values(name).ravel() for each in (ours, theirs))
        np.testing.assert_allclose(*values, rtol=3e-7 if computed else 0, err_msg=name)


@pytest.mark.parametrize("family", some(FAMILIES, "qwen3_5"))
def test_keys_and_tensors_are_the_converters(quench, published_model, tmp_path, family):
    model = published_model(family)
    theirs = llama_cpp.File(llama_cpp.convert(model, tmp_path / "theirs.gguf"))
    ours = llama_cpp.File(convert(quench, model, tmp_path / "ours.gguf", "BF16"))
    assert_same_tensors(ours, theirs)
    architecture = theirs.key("general.architecture")
    own, wanted = keys(ours, f"{architecture}."), keys(theirs, f"{architecture}.")
    if (
        family == "qwen4_exp"
    ):  # transformers renames the type by which it knows layers with indexers
        wanted["attention.compress_ratios"][1] = 4
    assert {key: own.get(key) for key in wanted} == wanted
    assert own.keys() - wanted.keys() <= OWN_KEYS
    for key in ("model", "tokens", "token_type", "merges"):
        assert ours.key(f"tokenizer.ggml.{key}") == theirs.key(f"tokenizer.ggml.{key}"), key

    assert assert_runs_alike(quench, model, tmp_path / "ours.gguf", tmp_path)["kl_mean"] < 1e-4
    options = ["--reference", model, "--samples", 1, "--seq-len", 32]
    assert quench.json("eval", tmp_path / "theirs.gguf", *options)["kl_mean"] < 1e-4


@long
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q8_0"])
@pytest.mark.parametrize(
    "family", FAMILIES[:-3]
)  # the last three's experts keep their MXFP4 codes instead
def test_mixes_choose_as_llama_quantize(quench, published_model, tmp_path, family, mix):
    model = published_model(family, **widened(family))
    original = convert(quench, model, tmp_path / "bf16.gguf", "BF16")
    theirs = llama_cpp.quantize(original, tmp_path / "theirs.gguf", mix)
    ours = llama_cpp.File(convert(quench, model, tmp_path / "ours.gguf", mix, *RTN)).types
    wanted = llama_cpp.File(theirs).types
    for name in wanted:
        if name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            wanted[name] = "BF16"
        if family == "qwen3_next" and name.endswith("attn_gate.weight"):  # one module in the source
            wanted[name] = wanted[name.replace("gate", "qkv")]
        if re.search(NO_MODULES, name) or (family == "qwen4_exp" and "eh_proj" in name):
            wanted[name] = llama_cpp.File(original).types[name]
    assert ours == wanted
    text = ["--samples", 1, "--seq-len", 32]
    assert quench.json("eval", theirs, "--reference", model, *text)["kl_mean"] < 1


def widened(family, layers=8):
    """So that blocks of 256 divide most rows, and the mixes tell layers apart."""
    changes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": layers}
    own = tiny.FAMILIES.get(family, {})
    if family in tiny.LARGEST:  # whose configs list their layers in many ways
        return {"hidden_size": 256}
    if "layer_types" in own:
        changes["layer_types"] = layers // 2 * own["layer_types"][:2]
    if "linear_num_key_heads" in own:
        changes |= {"linear_num_value_heads": 8, "num_key_value_heads": 1}
    return changes


@pytest.mark.parametrize(
    "family", some(["qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss"], "qwen3_5")
)
def test_calibration_forms_blocks_in_the_stored_order(quench, published_model, tmp_path, family):
    """A block of ssm_out spans eight value heads here, which the file holds in another order."""
    model = published_model(family, **widened(family, layers=2))
    rows = tokens.options(tmp_path / "calibration.jsonl", tokens.random_rows(16, 128))
    held_out = tokens.options(tmp_path / "text.jsonl", tokens.random_rows(4, 64, 1), "--text")
    found = {}
    for method in ("rtn", "imatrix", "gptq", "best"):
        options = ["--method", method, *(rows if method != "rtn" else [])]
        output = convert(quench, model, tmp_path / f"{method}.gguf", "Q3_K", "--pure", *options)
        found[method] = quench.json("eval", output, "--reference", model, *held_out)["kl_mean"]
    assert found["best"] < 0.9 * found["gptq"] and found["gptq"] < 0.9 * found["rtn"]
    assert found["imatrix"] < found["rtn"]
    assert_runs_alike(quench, model, output, tmp_path, tolerance=0.06)


@long
@pytest.mark.parametrize("family", [*FAMILIES, "mimo_v2_flash"])
def test_importance_matrices_and_every_method(quench, published_model, tmp_path, family):
    model = published_model(family)
    original = convert(quench, model, tmp_path / "f32.gguf", "F32")
    theirs = imatrix.read_gguf(their_imatrix(original, tmp_path / "theirs.gguf"))
    windows = llama_cpp.score(original, TEXT, tmp_path / "scores", SAMPLES, LENGTH).rows
    text = tokens.options(tmp_path / "windows.jsonl", windows)  # with any start tokens
    quench("imatrix", model, "-o", tmp_path / "ours.gguf", *text)
    ours = imatrix.read_gguf(tmp_path / "ours.gguf")
    unquantized = ("ffn_gate_inp", "attn_k_b", "attn_v_b", "_fn.", "indexer_compressor_gate")
    for name in (name for name in theirs if not any(part in name for part in unquantized)):
        own, wanted = ours[name].sums, theirs[name].sums
        if "attn_output_a" in name:  # llama.cpp sums each group of heads apart
            wanted = wanted.reshape(-1, own.size).sum(0, keepdims=True)
        if family == "mimo_v2_flash" and "attn_output" in name:  # it scales the values later
            wanted = wanted * 0.707**2
        assert distance(own, wanted) < 0.1, name

    rows = tokens.text_rows(model, TEXT.read_text(), 20, 128)
    text = tokens.options(tmp_path / "calibration.jsonl", rows[:16])
    held_out = tokens.options(tmp_path / "text.jsonl", rows[16:], "--text")
    methods = {"rtn": RTN, "file": ["--imatrix", tmp_path / "theirs.gguf"]}
    methods |= {name: ["--method", name, *text] for name in ("imatrix", "gptq", "best")}
    found = {}
    for name, options in methods.items():
        output = convert(quench, model, tmp_path / f"{name}.gguf", "Q4_0", *options)
        found[name] = quench.json("eval", output, "--reference", model, *held_out)["kl_mean"]
    assert max(found["best"], found["gptq"]) < found["rtn"] > max(found.values()) / 1.25, found
    assert_runs_alike(quench, model, output, tmp_path, tolerance=0.1)
    quench("verify", output, "--reference", model)


@long
@pytest.mark.parametrize(("family", "changes"), WITHOUT_CONVERTER)
def test_without_the_converter(quench, published_model, tmp_path, family, changes):
    model = published_model(family, **changes)
    output = convert(quench, model, tmp_path / "model.gguf", "BF16")
    assert assert_runs_alike(quench, model, output, tmp_path)["kl_mean"] < 1e-4


@long
def test_an_emitted_adapter_is_in_the_sources_order(quench, published_model, calibration, tmp_path):
    model = published_model("qwen3_5")
    output = convert(
        quench, model, tmp_path / "out.gguf", "Q4_0", "--emit-adapter", 32, *calibration()
    )
    name = "model.language_model.layers.0.linear_attn.out_proj"
    adapter = Checkpoint(tmp_path / "out.gguf.adapter")
    a, b = (next(adapter[key] for key in adapter if f"{name}.lora_{part}" in key) for part in "AB")
    stored = llama_cpp.File(output).values("blk.0.ssm_out.weight")
    rounded = stored.reshape(128, 2, 2, 32).swapaxes(1, 2).reshape(128, 128)
    error = Checkpoint(model)[f"{name}.weight"] - rounded
    assert np.linalg.norm(error - b @ a) < 0.8 * np.linalg.norm(error)


@pytest.mark.parametrize(
    "family",
    some(
        [
            "gemma4",
            "qwen3_5",
            "qwen3_vl_moe",
            "gemma3",
            "gemma4_unified",
            "ministral3",
            "llama",
            "qwen4_exp",
            "deepseek_v41",
        ]
    ),
)
def test_mmproj_is_the_converters(quench, published_model, tmp_path, family):
    tower = {"vision_config": released.V41_TOWER} if family == "deepseek_v41" else {}
    model = published_model(family, **tower)
    theirs = llama_cpp.File(llama_cpp.convert(model, tmp_path / "theirs.gguf", "--mmproj"))
    convert(quench, model, tmp_path / "ours.gguf", "Q8_0", *RTN)
    ours = llama_cpp.File(tmp_path / "mmproj-ours.gguf")
    if family == "ministral3":  # llama.cpp needs this, but the converter's filter of names loses it
        row = Checkpoint(model)["language_model.model.embed_tokens.weight"][262]
        assert (ours.values("v.token_embd.img_break") == row).all()
        del ours.types["v.token_embd.img_break"]
    assert_same_tensors(ours, theirs)
    assert keys(ours, "clip.") == keys(theirs, "clip.")
    for key in ("architecture", "type", "file_type"):
        assert ours.key(f"general.{key}") == theirs.key(f"general.{key}")
