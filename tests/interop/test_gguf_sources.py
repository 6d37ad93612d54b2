"""A GGUF file, by llama.cpp's tools or by quench, as the source and as the reference."""

import json
import shutil

import numpy as np
import pytest
from test_tokenizer import bundled_text, describe, trained  # noqa: F401 (`trained` is a fixture)

from interop.test_gguf_converter import FAMILIES
from interop.test_gguf_models import VARIANTS, WITHIN_LLAMA_CPP, assert_runs_alike, convert
from interop.test_gguf_tokenizer import AWKWARD, NAMES, write_model
from support import llama_cpp, needs, peer, program, quantized, released, synthetic, tokens

long = pytest.mark.long
ROWS = tokens.random_rows(2, 24)
WIDE = {"hidden_size": 256, "intermediate_size": 256}
OLDER = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "olmoe"),
    *("granite", "granitemoe", "gemma3", "phi3", "glm4", "lfm2", "lfm2_moe", "minimax_m2"),
]
# Another scale would move into q's norm, and the activations would round differently.
AS_STORED = WITHIN_LLAMA_CPP | {
    "gemma3": {"query_pre_attn_scalar": 64},
    "lfm2": {"conv_bias": False},
}
# transformers has a class for the decoder alone, under its publisher's names; and has none.
ALONE = ("nemotron_h", "nemotron_h_latent", "mimo_v2_flash", "laguna", "qwen4_exp", "deepseek_v4")
NOT_ALONE = ("minimax_m3_vl", "glm5_next", *released.FAMILIES)
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_same_model(file, model):
    assert peer.typical_distance(program.logits(file, ROWS), program.logits(model, ROWS)) < 2e-3


def rewrite(source, path, keys=None, tensors=None):
    """With these {name: value} in place of its own. None removes a key or a tensor."""
    gguf, file = needs.module("gguf"), llama_cpp.File(source)
    keys, tensors = dict(keys or {}), tensors or {}
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture", file.key("general.architecture"))
    )
    for name, field in file.fields.items():
        if field.data and not name.startswith(("GGUF.", "general.arch")) and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if isinstance(value, list):
            writer.add_key_value(name, value, *file.fields[name].types)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in file.tensors.items():
        if name not in tensors:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@long
@pytest.mark.parametrize("family", FAMILIES)
def test_the_converters_files(quench, published_model, tmp_path, family):
    """They are the models that they were made from, and come out again whole, with MTP layers."""
    model = published_model(family)
    file = llama_cpp.convert(model, tmp_path / "theirs.gguf")
    if family == "qwen4_exp":  # see test_keys_and_tensors_are_the_converters
        ratios = {"qwen4exp.attention.compress_ratios": [0, 4, 4]}
        file = rewrite(file, tmp_path / "mended.gguf", ratios)
    assert_same_model(file, model)
    theirs = llama_cpp.File(file)
    ours = llama_cpp.File(convert(quench, file, tmp_path / "ours.gguf", "BF16"))
    idle = {name for name in theirs.tensors if family == "gemma4" and name not in ours.tensors}
    assert all(".attn_k" in name or ".attn_v" in name for name in idle)
    for name in theirs.tensors.keys() - idle:
        values = (each.values(name).ravel() for each in (ours, theirs))
        np.testing.assert_allclose(*values, rtol=1e-6, err_msg=name)
    for name in theirs.fields:
        decoded = name == "general.file_type" and "MXFP4" in theirs.types.values()
        assert name.startswith("GGUF.") or decoded or ours.key(name) == theirs.key(name), name


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(pytest.param(n, AS_STORED.get(n, {}), id=n, marks=long) for n in OLDER),
        *(
            pytest.param(f, AS_STORED.get(f, {}) | more, id=n, marks=long)
            for n, (f, more) in VARIANTS.items()
        ),
    ],
)
def test_transformers_loads_what_is_made_from_it(quench, tiny_model, tmp_path, family, changes):
    model, output = tiny_model(family, **changes), tmp_path / "out"
    file = convert(quench, model, tmp_path / "model.gguf", "F16" if "dtype" in changes else "BF16")
    assert_same_model(file, model)
    quench.convert(file, output, "--method", "rtn", "--format", "dense", "--bits", 8)
    theirs = peer.logits(peer.load(output), ROWS)
    assert peer.typical_distance(program.logits(model, ROWS), theirs) < 0.05
    assert peer.typical_distance(program.logits(file, ROWS, output), theirs) < 0.02


@long
@pytest.mark.parametrize("family", [*ALONE, *NOT_ALONE])
def test_safetensors_from_the_largest_families(quench, published_model, tmp_path, family):
    """Hashed routes and the n-gram tables' constants come out as integers again."""
    model, output = published_model(family), tmp_path / "out"
    file = convert(quench, model, tmp_path / "model.gguf", "BF16")
    assert_same_model(file, model)
    options = ["--method", "rtn", "--format", "dense", "--bits", 8]
    if family in NOT_ALONE:
        assert "holds only the decoder" in quench.convert(file, output, *options, code=2)["error"]
        options.append("--unverified")
    quench.convert(file, output, *options)
    ours = program.logits(output, ROWS)
    assert peer.typical_distance(ours, program.logits(model, ROWS)) < 0.05
    if family in ALONE:
        assert peer.typical_distance(ours, peer.logits(peer.load(output), ROWS)) < 0.03
    quench("verify", output, "--reference", file)
    quench("diff", file, output, "--reference", file)


@pytest.mark.parametrize("family", ["deepseek_v41", pytest.param("kimi_k3", marks=long)])
def test_families_that_transformers_lacks(quench, any_model, calibration, tmp_path, family):
    model = any_model(family)
    file = convert(quench, model, tmp_path / "model.gguf", "BF16")
    assert_same_model(file, model)
    output = convert(quench, file, tmp_path / "out.gguf", "Q4_0", *calibration(2, 32))
    text = tokens.options(tmp_path / "held.jsonl", ROWS, "--text")
    own, original = (quench.json("eval", output, "--reference", x, *text) for x in (file, model))
    assert own["kl_mean"] == pytest.approx(original["kl_mean"], rel=0.05)


@long
def test_mimos_prediction_layers_are_left_out(quench, published_model, tmp_path):
    """The converter writes them, and quench has no place for them."""
    model = published_model("mimo_v2_flash")
    keys = {"mimo2.block_count": 3, "mimo2.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.eh_proj.weight": np.ones((128, 256), "f4")}
    file = rewrite(
        convert(quench, model, tmp_path / "m.gguf", "BF16"), tmp_path / "f.gguf", keys, tensors
    )
    output = convert(quench, file, tmp_path / "out.gguf", "BF16")
    assert llama_cpp.File(output).key("mimo2.block_count") == 2
    assert_runs_alike(quench, model, output, tmp_path)


@long
@pytest.mark.parametrize(
    ("family", "key", "value", "words"),
    [
        ("deepseek_v41", "ple.layer_multipliers", [3] * 6, "ple.layer_multipliers that no config"),
        ("deepseek_v41", "ple.head_offsets", [0] * 8, "ple.head_offsets that no config"),
        ("deepseek_v41", "engram.token_map", [-1] * 288, "no usable engram.token_map"),
        ("deepseek_v41", "engram.token_map", None, "no usable engram.token_map"),
        ("deepseek_v41", "swiglu_clamp_exp", [2.0] * 5 + [3.0], "differs by layer"),
        ("kimi_k3", "activation.situ_beta", 3.0, "an activation that quench does not"),
    ],
)
def test_keys_that_no_config_can_say(quench, any_model, tmp_path, family, key, value, words):
    file = convert(quench, any_model(family), tmp_path / "model.gguf", "BF16")
    name = f"{llama_cpp.File(file).key('general.architecture')}.{key}"
    file = rewrite(file, tmp_path / "in.gguf", {name: value})
    assert words in quench.json("plan", file, code=2)["error"]


@pytest.mark.parametrize(
    ("factor", "head_dim"),
    [(8.0, 128), *(pytest.param(32.0, size, marks=long) for size in (64, 16, 8))],
)
def test_llama3_factors(quench, synthetic_model, tmp_path, factor, head_dim):
    scaling = LLAMA3 | {"factor": factor, "original_max_position_embeddings": 8192}
    model = synthetic_model(head_dim=head_dim, rope_theta=5e5, rope_scaling=scaling)
    file = convert(quench, model, tmp_path / "model.gguf", "BF16")
    again = convert(quench, file, tmp_path / "again.gguf", "BF16")
    values = (llama_cpp.File(each).values("rope_freqs.weight") for each in (file, again))
    np.testing.assert_allclose(*values, rtol=1e-4)
    (config,) = (tmp_path / "cache").rglob("config.json")
    assert head_dim < 64 or json.loads(config.read_text())["rope_scaling"] == scaling


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Q4_K_M", "Q4_K_M"),
        *(pytest.param(n, n, marks=long) for n in ("Q2_K", "Q3_K_M", "Q5_1", "IQ4_XS", "Q8_0")),
        pytest.param("Q4_0", "Q8_0", marks=long),
        pytest.param("Q4_K_S", "Q5_K_M", marks=long),
    ],
)
def test_repacking_llama_quantizes_files(quench, synthetic_model, tmp_path, before, after):
    original = convert(quench, synthetic_model(**WIDE), tmp_path / "bf16.gguf", "BF16")
    theirs = llama_cpp.File(file := llama_cpp.quantize(original, tmp_path / "in.gguf", before))
    ours = llama_cpp.File(convert(quench, file, tmp_path / "out.gguf", after))
    names = [name for name in theirs.tensors if before == after or name.endswith("attn_q.weight")]
    assert names and all(np.array_equal(ours.values(n), theirs.values(n)) for n in names)


@long
def test_mxfp4_experts_stay_the_converters(quench, published_model, tmp_path):
    """From gpt-oss as it is released, and from the converter's file of that."""
    source = quantized.write(published_model("gpt_oss"), tmp_path / "source", "gpt-oss")
    theirs = llama_cpp.File(file := llama_cpp.convert(source, tmp_path / "theirs.gguf"))
    names = [name for name, kind in theirs.types.items() if kind == "MXFP4"]
    for start in (source, file):
        output = tmp_path / f"from-{start.stem}.gguf"
        ours = llama_cpp.File(convert(quench, start, output, "Q4_K_M", "--method", "rtn"))
        assert names and all(
            np.array_equal(ours.tensors[n].data, theirs.tensors[n].data) for n in names
        )


def test_every_command(quench, synthetic_model, calibration, tmp_path):
    """The source is split, and reached through links, as in the hub's cache."""
    model, blobs = synthetic_model(), tmp_path / "blobs"
    blobs.mkdir()
    convert(quench, model, blobs / "m.gguf", "Q8_0", "--method", "rtn", "--split-max-size", "200K")
    for number, part in enumerate(parts := sorted(blobs.glob("m-*.gguf"))):
        (tmp_path / part.name).symlink_to(part.rename(blobs / str(number)))
    assert len(parts) > 1
    file, output = tmp_path / parts[0].name, tmp_path / "out"
    text = tokens.options(tmp_path / "held.jsonl", ROWS, "--text")
    plan = quench.json("plan", file, "--modules")
    assert {module["source_scheme"] for module in plan["modules"]} == {"Q8_0"}
    assert any("rounded again" in note["text"] for note in plan["notes"])
    run = quench.convert(file, output, *calibration())["id"]
    own = quench.json("eval", run, *text)["kl_mean"]
    assert own == pytest.approx(
        quench.json("eval", output, "--reference", model, *text)["kl_mean"], rel=0.1
    )
    assert quench.json("eval", file, "--reference", file, *text)["kl_mean"] < 1e-9
    quench("verify", output, "--reference", file)
    assert "16 changed" in quench("diff", file, output, "--reference", file).stdout
    assert quench.json("inspect", file, "--stats", "lm_head")["stats"]
    assert "GGUF file itself" in quench("plan", tmp_path, code=2).stderr
    quench("probe", file, *calibration()[2:])
    quench("fit", file, "--size", "400K", *calibration()[2:], "-o", tmp_path / "fit.yaml")
    shutil.rmtree(tmp_path / "cache")
    assert quench.json("run", file, "-o", tmp_path / "again", *calibration())["layers_reused"] == 2
    with (blobs / str(len(parts) - 1)).open("r+b") as last:
        last.seek(-40, 2)
        last.write(bytes(4))
    quench("verify", output, "--reference", file, code=1)


@pytest.mark.parametrize(
    "style", [pytest.param(name, marks=() if name == "llama3" else long) for name in NAMES]
)
def test_tokenizers(quench, trained, tmp_path, style):  # noqa: F811
    """quench, and the tokenizer that it hands on, cut text as llama.cpp does."""
    template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    settings = {"chat_template": template, "eos_token": "<|turn|>"}
    model = write_model(tmp_path / "model", describe(style, trained), tokenizer_config=settings)
    file, output, text = tmp_path / "m.gguf", tmp_path / "out", tmp_path / "text.txt"
    convert(quench, model, file, "BF16")
    text.write_text("\n".join(bundled_text().splitlines()[::12]) + "<|turn|>a<think>" + AWKWARD)
    theirs = llama_cpp.tokenize(file, text, "--no-bos")
    assert quench.json("tokenize", file, text) == [theirs]
    quench.convert(file, output, "--method", "rtn", "--format", "dense")
    tokenizer = needs.module("transformers").AutoTokenizer.from_pretrained(output)
    assert tokenizer.encode(text.read_text(), add_special_tokens=False) == theirs
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "<|turn|>")
    generation = json.loads((output / "generation_config.json").read_text())
    assert tokenizer.eos_token_id in generation["eos_token_id"]


@long
@pytest.mark.parametrize(
    "name",
    "llama3 llama-v3 falcon3 pixtral lfm2 smaug-bpe chatglm-bpe deepseek-r1-qwen starcoder "  # noqa: SIM905
    "command-r exaone phi-2 mpt glm4 qwen35 llama4 gpt-4o kimi-k2 smollm "
    "joyai-llm hunyuan-dense minimax-m2 glm5 laguna".split(),
)
def test_pre_tokenizers(quench, trained, tmp_path, name):  # noqa: F811
    model = write_model(tmp_path / "model", describe("llama3", trained))
    keys = {"tokenizer.ggml.pre": name}
    file = rewrite(convert(quench, model, tmp_path / "m.gguf", "BF16"), tmp_path / "f.gguf", keys)
    (text := tmp_path / "text.txt").write_text(
        "\n".join(bundled_text().splitlines()[::40]) + AWKWARD
    )
    assert quench.json("tokenize", file, text) == [llama_cpp.tokenize(file, text, "--no-bos")]


@long
@pytest.mark.parametrize("options", [["--format", "gguf", "--scheme", "Q8_0"], ["--bits", 3]])
def test_memory(quench, tmp_path, options):
    """The decoded matrices take 64 MiB each."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    file = convert(
        quench,
        synthetic.write(tmp_path / "model", **shape),
        tmp_path / "m.gguf",
        "Q4_0",
        "--method",
        "rtn",
    )
    options = [*options, "--method", "rtn", "--threads", 1]
    predicted = quench.json("plan", file, *options)["ram_peak_bytes"]
    _, peak = quench.measure("run", file, "-o", tmp_path / "out.gguf", *options)
    assert peak <= predicted < 64 << 20


@pytest.fixture
def small(quench, tmp_path):
    return convert(quench, synthetic.write(tmp_path / "model"), tmp_path / "small.gguf", "F32")


def test_an_unknown_tokenizer_is_handed_on(quench, small, tmp_path):
    keys = {"tokenizer.ggml.pre": "novel", "general.license": "mit"}
    file = rewrite(small, tmp_path / "in.gguf", keys)
    ours = llama_cpp.File(convert(quench, file, tmp_path / "out.gguf", "Q4_0", "--method", "rtn"))
    assert {key: ours.key(key) for key in keys} == keys
    assert (
        "tokenizer.json" not in quench("plan", file, "--format", "gguf", "--method", "rtn").stdout
    )
    assert "tokenizer.ggml.pre" in quench("run", file, "-o", tmp_path / "out", code=2).stderr


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "falcon"}, {}, "holds a falcon model"),
        ({"general.type": "adapter"}, {}, "holds no language model"),
        ({"llama.block_count": None}, {}, "block_count"),
        ({"llama.attention.head_count": 3}, {}, "the keys of"),
        ({"llama.feed_forward_length": 64}, {}, "another shape than its keys"),
        ({"llama.rope.dimension_count": 8}, {}, "a part of each head"),
        ({"tokenizer.ggml.token_type": "x"}, {}, "token_type"),
        ({}, {"blk.1.ffn_up.weight": None}, "has no blk.1.ffn_up.weight"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(32, "f4")}, "has blk.0.attn_q_norm.weight"),
        ({}, {"rope_freqs.weight": np.linspace(1, 4, 16, dtype="f4")}, "rope_freqs"),
    ],
)
def test_refusals(quench, small, tmp_path, keys, tensors, words):
    file = rewrite(small, tmp_path / "in.gguf", keys, tensors)
    assert words in quench.json("plan", file, code=2)["error"]
