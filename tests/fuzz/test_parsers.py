"""Mutants of sound files are accepted or refused: no crash, leak, overflow or broken promise."""

import json
import shutil
import struct

import numpy as np
import pytest

from support import ROOT, adapters, checkpoint, imatrix, quantized, synthetic

SMALL = {"num_hidden_layers": 1, "intermediate_size": 128}
RTN = ["--method", "rtn", "--threads", 1]
OUTPUTS = {
    "packed": ["--scheme", "W4A16-g32-asym", "--set", "*.down_proj=W8A16-channel"],
    "eight-bit": ["--scheme", "W8A8", "--set", "*.mlp.*=FP8_BLOCK", "--set", "*.o_proj=NVFP4A16"],
    "gptq": ["--format", "gptq", "--set", "*.down_proj=W3A16", "--ignore", "*.o_proj"],
    "awq": ["--format", "awq"],
    "qqq": ["--format", "qqq"],
    "hqq": ["--format", "hqq"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {**YARN, "rope_type": "longrope", "short_factor": [1] * 16, "long_factor": [2] * 16}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def shapes_of(shard):
    """The header, with data_offsets left only in the first entry: the driver fills in the rest."""
    data = shard.read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    del header["__metadata__"]
    for entry in sorted(header.values(), key=lambda entry: entry["data_offsets"])[1:]:
        del entry["data_offsets"]
    return json.dumps(dict(sorted(header.items(), key=lambda item: -len(item[1]))))


def fuzz_file(fuzz, target, file, runs, **options):
    """Mutates a file of a folder, or only the header of a shard."""
    is_shard = file.suffix == ".safetensors"
    seed, frame = (shapes_of(file), "safetensors") if is_shard else (file.read_bytes(), "whole")
    fuzz(target, [seed], runs, file=file, frame=frame, path=file.parent, **options)


def config(family, kind=None, **changes):
    values = {**synthetic.COMMON, **synthetic.FAMILIES[family], "torch_dtype": "bfloat16"}
    return json.dumps({**values, "model_type": kind or family, **changes})


def test_config_alone(fuzz, tmp_path):
    sliding = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    seeds = [
        *map(config, synthetic.FAMILIES),
        config("llama", rope_scaling=LLAMA3, tie_word_embeddings=True),
        config("llama", "qwen2", rope_scaling=YARN, use_sliding_window=True, **sliding),
        config("llama", "phi3", rope_scaling=LONGROPE),
        config("llama", "gemma3_text", query_pre_attn_scalar=32, **sliding),
        config("mixtral", "granitemoe", logits_scaling=6.0),
        config("glm4_moe", num_nextn_predict_layers=1),
        config("glm4_moe", "deepseek_v3", **LATENT, quantization_config=FP8, rope_scaling=YARN),
    ]
    folder = tmp_path / "model"
    folder.mkdir()
    fuzz("model", seeds, 300, file=folder / "config.json", path=folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kind", ["mixtral", "unheard_of"])
def test_model(fuzz, synthetic_model, tmp_path, kind, name):
    extra = {"model.layers.0.mlp.experts.gate_up_proj": (2, 128, 64)} if kind != "mixtral" else None
    source = synthetic_model("mixtral", **SMALL, num_local_experts=2, extra=extra)
    folder = copy_of(source, tmp_path)
    checkpoint.edit_config(folder, model_type=kind)
    fuzz_file(fuzz, "model", folder / name, 100)


@pytest.mark.parametrize(
    "kind",
    [
        "deepseek-v4",
        *(
            pytest.param(kind, marks=pytest.mark.long)
            for kind in ("int4-asym", "nvfp4", "modelopt", "gptq-actorder", "gpt-oss")
        ),
    ],
)
def test_quantized_source(fuzz, synthetic_model, tmp_path, kind):
    stack = {"model.layers.0.mlp.experts.gate_up_proj": (2, 64, 32)} if kind == "gpt-oss" else None
    model = synthetic_model(num_hidden_layers=1, extra=stack)
    folder = quantized.write(model, tmp_path / "source", kind, only="up_proj", shards=1)
    checkpoint.edit_config(folder, model_type="unheard_of")
    fuzz_file(fuzz, "model", folder / "model.safetensors", 100)


def test_quantized_config_alone(fuzz, tmp_path):
    seeds = [config("qwen3_moe", quantization_config=each[1]) for each in quantized.KINDS.values()]
    (folder := tmp_path / "model").mkdir()
    fuzz("model", seeds, 300, file=folder / "config.json", path=folder)


def test_shard_index(fuzz, synthetic_model, tmp_path):
    folder = copy_of(synthetic_model(**SMALL, shards=2), tmp_path)
    fuzz_file(fuzz, "model", folder / "model.safetensors.index.json", 150)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("case", OUTPUTS)
def test_quantized_folder(fuzz, quench, synthetic_model, tmp_path, case, name):
    model, output = synthetic_model(**SMALL, num_key_value_heads=4), tmp_path / "out"
    quench.convert(model, output, *RTN, *OUTPUTS[case])
    if name == "config.json":  # the reader takes nothing else from it
        section = json.loads((output / name).read_text())["quantization_config"]
        (output / name).write_text(json.dumps({"quantization_config": section}))
    fuzz_file(fuzz, "reader", output / name, 100, model=model)


@pytest.mark.parametrize("target", ["reader", "catalog"])
def test_mlc_index(fuzz, quench, synthetic_model, tmp_path, target):
    model, output = synthetic_model(**SMALL), tmp_path / "out"
    quench.convert(model, output, *RTN, "--format", "mlc", "--conv-template", "llama-2")
    fuzz_file(fuzz, target, output / "tensor-cache.json", 150, model=model)


def test_manifest(fuzz, quench, synthetic_model, tmp_path):
    model, output = synthetic_model(**SMALL), tmp_path / "out"
    quench.convert(model, output, *RTN)
    file = output / "quench-manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["seal"]
    damaged = json.loads(json.dumps(manifest))
    for entry in damaged["files"].values():
        entry["checksum"] = "0"
    seeds = map(json.dumps, (manifest, damaged))
    fuzz("verify", seeds, 150, file=file, frame="manifest", path=output, model=model)


def gguf_start(path):
    """The keys and tensor records."""
    data = path.read_bytes()
    return data[: data.rindex(b".weight") + 64]


@pytest.mark.parametrize("target", ["gguf", "reader", "recipe", "model"])
def test_gguf(fuzz, quench, synthetic_model, tmp_path, monkeypatch, target):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = synthetic_model("qwen3_moe", **SMALL, num_experts=2)
    file = tmp_path / "out.gguf"
    quench.convert(model, file, *RTN, "--format", "gguf", "--scheme", "Q4_0")
    seed = gguf_start(file).replace(b"quench.recipe", b"others.recipe", 1)
    fuzz(target, [seed], 400, file=file, frame="start", model=model)


@pytest.mark.parametrize("write", [imatrix.write_gguf, imatrix.write_legacy])
def test_imatrix(fuzz, synthetic_model, tmp_path, write):
    sizes = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 32, "num_experts": 2}
    rows = {"attn_q": 1, "attn_output": 1, "ffn_gate_exps": 2, "ffn_down_exps": 2}
    entries = {
        f"blk.0.{name}.weight": imatrix.Entry(np.ones((count, 32)), np.ones(count))
        for name, count in rows.items()
    }
    file = write(tmp_path / "imatrix", entries)
    model = synthetic_model("qwen3_moe", **SMALL, **sizes)
    fuzz("imatrix", [file.read_bytes()], 300, file=file, model=model)


@pytest.mark.parametrize("name", ["adapter_config.json", adapters.WEIGHTS])
def test_adapter(fuzz, synthetic_model, tmp_path, name):
    model = synthetic_model(**SMALL)
    tensors = adapters.random_factors(model, suffix="q_proj")
    tensors["model.layers.0.self_attn.q_proj.lora_magnitude_vector"] = np.ones(128)
    tensors["model.norm.weight"] = np.ones(128)
    patterns = {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"layers\.\d+\..*": 3}}
    flags = {"use_dora": True, "use_rslora": False, "fan_in_fan_out": False}
    folder = adapters.write(tmp_path / "adapter", tensors, r=2, lora_alpha=8, **patterns, **flags)
    fuzz_file(fuzz, "adapter", folder / name, 300, model=model)


PATTERNS = [
    "model.layers.1.mlp.experts.3.up_proj",
    "model.layers.[0-1].*_pro?",
    r"re:.*\.(1\d|[2-4])\.(?:gate|up)_proj$",
    r"re:(?i)(?P<n>model)\.\w{,6}\.(\d)\..*\2(?!\x31)\b",
    r"gguf:blk\.\d+\.ffn_(up|down)",
    "blk.1.attn_q.weight",
]
LISTED = [f"model.layers.{n % 2}.mlp.experts.{n // 2}.up_proj" for n in range(4)]
SCHEMES = [
    *("W4A16", "w3a16-g64-asym", "W8A8-channel-packed", "W4A8-g128", "FP8_BLOCK", "NVFP4A16"),
    *("Q4_K_M", "iq4_xs", "q4f32_1", "W4A16-g64-axis0-qzero", "W2A16_ASYM"),
]


@pytest.fixture
def experts(synthetic_model):
    sizes = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 32}
    return synthetic_model("qwen3_moe", **sizes, num_experts=12)


def test_recipe(fuzz, experts, tmp_path):
    seeds = [path.read_text() for path in sorted((ROOT / "share" / "presets").glob("*.yaml"))]
    rules = [{"match": pattern, "scheme": "Q8_0"} for pattern in PATTERNS]
    seeds += [
        f"format: gguf # why\r\npure: yes\r\nsplit-max-size: 2G\r\nrules: {json.dumps(rules)}\r\n",
        "format: hqq\nbits: 3\naxis: 0\ncalib: 'a b'\nignore:\n  # c\n  - \"\\u00e9*\"\n",
        "serve: vllm\ntensor-parallel: 2\ndamp: 0.1\nasym: on\n".encode("utf-16"),
    ]
    words = ["- ", ": ", "\n", "#", "&a ", "*a", "|\n", "? ", "'", "drop", *SCHEMES]
    fuzz("recipe", seeds, 1500, file=tmp_path / "recipe.yaml", model=experts, words=words)


def test_llm_compressor_recipe(fuzz, experts, tmp_path):
    grid = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    groups = {
        "a": {"targets": ["Linear", "Embedding"], "weights": grid, "input_activations": grid},
        "b": {"targets": [PATTERNS[2], *LISTED], "weights": {**grid, "type": "float"}},
        "UNQUANTIZED": ["re:(?i).*Q_proj"],
    }
    modifiers = {
        "QuantizationModifier": {"config_groups": groups, "ignore": LISTED[1:]},
        "GPTQModifier": {"scheme": "W4A8", "targets": "Linear", "ignore": ["lm_head", *LISTED]},
    }
    seeds = [
        json.dumps({"a_stage_0": {"a_modifiers": modifiers}}),
        "a_stage:\n b_modifiers:\n  AWQModifier: &a\n   ignore: &b [lm_head, 're:.*gate$']\n"
        "  GPTQModifier: {<<: [*a], scheme: {FP8: *b, W4A16: [Linear]}, dampening_frac: 0.1}\n",
    ]
    words = ["*a", "&c ", "<<: ", "!!python/tuple ", "? ", "- ", "\n", "Linear", "re:"]
    fuzz("recipe", seeds, 1000, file=tmp_path / "recipe.yaml", model=experts, words=words)


def test_checkpoint_as_recipe(fuzz, experts, tmp_path):
    dynamic = {"-:.*o_proj": {}, "+:.*up": {"bits": 8, "group_size": -1, "sym": False}}
    hqq = {"weight_quant_params": {"nbits": 4, "group_size": 8, "axis": 0}, "zero_quant_params": {}}
    group = {"targets": LISTED, "weights": {"num_bits": 4, "strategy": "channel"}}
    sections = [
        {"quant_method": "gptq", "bits": 4, "dynamic": dynamic, "lm_head": True, "format": "gptq"},
        {"bits": 4, "modules_in_block_to_quantize": [["a.b"]], "desc_act": True},
        {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": ["gate"]},
        {"quant_method": "hqq", "quant_config": {"experts.up_proj": hqq}, "skip_modules": ["a"]},
        {"quant_method": "compressed-tensors", "config_groups": {"a": group}, "ignore": LISTED},
        {**FP8, "modules_to_not_convert": LISTED},
    ]
    seeds = [json.dumps({"num_hidden_layers": 2, "quantization_config": one}) for one in sections]
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    fuzz("recipe", seeds, 1000, file=folder / "config.json", path=folder, model=experts)


def test_pattern(fuzz, experts):
    words = ["re:", ".*", r"\d", "[0-9]", "(?<=", "(?!", "$", "|", "{2}", "1", "11", r"\B", "+"]
    fuzz("pattern", PATTERNS, 3000, model=experts, words=words)


def test_scheme(fuzz, experts):
    fuzz("scheme", SCHEMES, 5000, model=experts, words=["-g", "-asym", "-sym", "-channel", "A8"])


def test_size(fuzz):
    fuzz("size", ["512M", "1.5 GiB", "24GB", "1e3k"], 5000, words=["e", "inf", "0x", ","])


def test_tensor_types(fuzz, tmp_path):
    seed = "# attention\nblk\\.[0-3]\\.attn_.*=q8_0,ffn_down=Q6_K\r\ntoken_embd=f16 # c\n"
    fuzz("tensor_types", [seed, seed + "\n"], 2000, file=tmp_path / "types")
