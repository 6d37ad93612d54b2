"""--recipe with a checkpoint or another tool's recipe. The real peers are in tests/interop."""

import json
import shutil

import pytest

from support import checkpoint

RTN = ["--method", "rtn", "--threads", 1]
FIRST = "model.layers.0."
MIXED = ["--set", "*.1.mlp.experts.*=W8A16-channel", "--ignore", "*.0.self_attn.*"]
OUTPUTS = {
    "uniform": ["--scheme", "W3A16-g32-asym"],
    "mixed": [*MIXED, "--set", "lm_head=W8A16", "--set", "*.experts.[25].up_proj=W2A16-g64"],
    "eight-bit": ["--scheme", "W8A8", "--set", "*.o_proj=FP8_BLOCK", "--set", "*.1.*=W4A8-packed"],
    "static": ["--scheme", "FP8", "--set", "*.mlp.*=NVFP4", "--kv-cache", "fp8"],
    "mx": ["--scheme", "MXFP8", "--set", "*.mlp.*=MXFP4", "--set", "*.o_proj=MXFP4A16"],
    "floats": ["--scheme", "FP8_DYNAMIC", "--set", "*.mlp.*=NVFP4A16"],
    "gptq": ["--format", "gptq", *MIXED, "--set", "lm_head=W4A16"],
    "gptq_v2": ["--format", "gptq_v2", "--scheme", "W2A16-g64-asym"],
    "awq": ["--format", "awq", "--group-size", 32, "--ignore", "*.1.mlp.experts.*"],
    "qqq": ["--format", "qqq", "--scheme", "W4A8-channel", "--ignore", "*.o_proj"],
    "hqq": ["--format", "hqq", "--scheme", "W1A16-g16-axis0", "--ignore", "*.0.*.o_proj"],
    "hqq-tags": ["--format", "hqq", "--set", "*.down_proj=W3A16", "--ignore", "*.q_proj"],
    "mlc": ["--format", "mlc", "--scheme", "q3f16_1"],
    "mlx": ["--format", "mlx", "--set", "*.1.*.up_proj=W5A16-g32", "--ignore", "lm_head"],
}


def schemes(quench, model, output, *options):
    report = quench.convert(model, output, *RTN, *options)
    return {module["name"]: module["scheme"] for module in report["modules"]}


def losses(quench, model, recipe, *options):
    notes = quench.json("plan", model, "--recipe", recipe, *options)["notes"]
    return "\n".join(note["text"] for note in notes if note["severity"] == "warning")


def folder_with(tmp_path, section, name="config.json"):
    folder = tmp_path / "a checkpoint, é"
    folder.mkdir()
    whole = {"quantization_config": section} if name == "config.json" else section
    (folder / name).write_text(json.dumps(whole))
    return folder


def stages(tmp_path, text):
    path = tmp_path / "recipe.yaml"
    path.write_text("a_stage:\n  a_modifiers:\n" + "".join(f"    {line}\n" for line in text))
    return path


@pytest.mark.parametrize("case", OUTPUTS)
def test_a_config_gives_the_checkpoint_again(unchecked, synthetic_model, tmp_path, case):
    model = synthetic_model("mixtral" if case == "mlc" else "qwen3_moe")
    first, again = tmp_path / "first", tmp_path / "again"
    more = [*RTN, "--conv-template", "llama-2"] if case == "mlc" else RTN
    more = [*more, "--samples", 2, "--seq-len", 16] if case == "static" else more
    unchecked.convert(model, first, *more, *OUTPUTS[case])
    (first / "quench-recipe.yaml").unlink()
    unchecked.convert(model, again, *more, "--recipe", first)
    digests = checkpoint.digests(again)
    for name, digest in checkpoint.digests(first).items():
        assert name.endswith((".json", ".md")) or digests[name] == digest
    assert ("not carried over" in losses(unchecked, model, first, *more)) == (case == "awq")


@pytest.mark.parametrize("output", ["out", "out.gguf"])
def test_own_output_gives_its_recipe(quench, synthetic_model, calibration, tmp_path, output):
    options = ["--ignore", "*.o_proj", "--damp", "0.05"]
    options += ["--format", "gguf"] if output.endswith("gguf") else []
    quench.convert(synthetic_model(), tmp_path / output, *calibration(2, 16), *options)
    copied = quench.json("recipe", "--recipe", tmp_path / output)
    plain = quench.json("recipe", "--method", "gptq", "--samples", 2, "--seq-len", 16, *options)
    assert copied["arguments"] == plain["arguments"]
    assert "Not carried over: calib calibration-2x16-0.jsonl" in copied["yaml"]


def test_gguf_types_are_copied(quench, synthetic_model, tmp_path):
    model, file = synthetic_model("qwen3_moe", hidden_size=256), tmp_path / "first.GGUF"
    rules = ["--tensor-type", r"blk\.1\.attn_q\.=q5_0", "--token-embedding-type", "F16"]
    first = schemes(quench, model, file, "--format", "gguf", "--scheme", "Q3_K_M", *rules)
    file.write_bytes(file.read_bytes().replace(b"quench.recipe", b"others.recipe", 1))
    assert r"^blk\.\d+\.attn_k\.weight$" in quench("recipe", "--recipe", file).stdout
    assert schemes(quench, model, tmp_path / "again.gguf", "--recipe", file) == first
    assert len(set(first.values())) > 3


def test_long_lists_become_patterns(unchecked, synthetic_model, tmp_path):
    parts = [f"experts.{expert}.{part}_proj" for expert in range(160) for part in ("up", "down")]
    ignore = [f"model.layers.{layer}.mlp.{part}" for layer in range(1, 92) for part in parts]
    groups = {"W4A16": ["Linear"]}
    section = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    folder = folder_with(tmp_path, section)
    assert unchecked("recipe", "--recipe", folder).stdout.count("match:") == 3
    model = synthetic_model("qwen3_moe")
    found = schemes(unchecked, model, tmp_path / "out", "--recipe", folder / "config.json")
    assert f"{FIRST}mlp.experts.7.up_proj" in found and "lm_head" in found
    assert {name.split(".")[-1] for name in found if ".1.mlp." in name} == {"gate_proj"}


@pytest.mark.parametrize(
    ("name", "section", "scheme", "lost"),
    [
        ("quantize_config.json", {"bits": 3, "group_size": -1}, "W3A16-channel", None),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, "W4A16-g64-asym", "AWQ's scaling"),
        (None, {"quant_method": "GPTQ", "bits": 4, "desc_act": True}, "W4A16-g128", "order"),
        (None, {"bits": "4", "group_size": "32", "sym": "false"}, "W4A16-g32-asym", None),
        (None, {"quant_method": "gptq", "bits": 6}, "W8A16-g128", "6-bit"),
        (None, {"quant_method": "gptq", "bits": 4, "format": "marlin"}, "W4A16-g128", "marlin"),
        (None, {"quant_method": "qqq", "rotation": "hadamard"}, "W4A8-channel", "rotation"),
        (None, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8_BLOCK", "fp8"),
        ("mlc-chat-config.json", {"quantization": "q4f16_0"}, "q4f16_1", "q4f16_0"),
    ],
)
def test_losses_are_named(quench, tmp_path, name, section, scheme, lost):
    folder = folder_with(tmp_path, section, name or "config.json")
    yaml = quench("recipe", "--recipe", folder).stdout
    assert f"scheme: {scheme}\n" in yaml
    assert lost in yaml.split("Not carried over", 1)[1] if lost else "Not carried" not in yaml


def test_losses_follow_the_recipe(quench, synthetic_model, tmp_path):
    model, saved = synthetic_model(), tmp_path / "saved.yaml"
    smoothing = "SmoothQuantModifier: {smoothing_strength: 0.8}"
    rounding = 'QuantizationModifier: {scheme: {w4a4: [Linear], W8A16: ["re:.*w1"]}, "x\\ny: 1": 1}'
    path = stages(tmp_path, [smoothing, rounding])
    quench("recipe", "--recipe", path, "-o", saved)
    for recipe in (path, saved):
        said = losses(quench, model, recipe)
        for words in ("SmoothQuantModifier", "rounding of inputs", "x?y: 1", "'re:.*w1' matches"):
            assert words in said
    run = quench("run", model, "-o", tmp_path / "out", "--recipe", path)
    assert "warning: not carried over: SmoothQuantModifier" in run.stderr


def test_misspelt_keys_are_named(quench, tmp_path):
    group = "{targets: Linear, weight: {}, weights: {num_bit: 4, strategy: channel}}"
    path = stages(tmp_path, [f"GPTQModifier: {{ignroe: [a], config_groups: {{a: {group}}}}}"])
    yaml = quench("recipe", "--recipe", path).stdout
    assert all(f"the key {key} of" in yaml for key in ("ignroe", "weight", "num_bit"))


def test_anchors_and_encodings(quench, tmp_path):
    plain = "GPTQModifier: {scheme: W4A16, ignore: [lm_head], dampening_frac: 0.1}"
    expected = quench("recipe", "--recipe", stages(tmp_path, [plain])).stdout
    assert "method: gptq\nscheme: W4A16-g128\ndamp: 0.1\n" in expected
    first = "QuantizationModifier: &usual {ignore: &kept [lm_head]}"
    second = "GPTQModifier: {<<: *usual, scheme: w4a16, dampening_frac: 1e-1}"
    path = stages(tmp_path, [first, "", second])
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert quench("recipe", "--recipe", path).stdout == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("SparseGPTModifier: {sparsity: 0.5}", "no modifier in it has a scheme"),
        ("GPTQModifier: {scheme: W4A17}", "'W4A17' is no scheme"),
        ("GPTQModifier: {scheme: W4A16, ignore: [*.gate]}", "line 3"),
        ("GPTQModifier: {scheme: W4A16, ignore: [*.gate]}", "in single quotes"),
        ("GPTQModifier:\n\tscheme: W4A16", "indent with spaces, not tabs"),
        ("GPTQModifier: {scheme: W4A16, ignore: ['re:(']}", "bad pattern 're:('"),
        ("GPTQModifier: {scheme: W4A16, ignore: [{a: b}]}", "lists of names"),
        (
            "GPTQModifier: {config_groups: {a: {targets: b, weights: {num_bits: x}}}}",
            "num_bits must",
        ),
        ("GPTQModifier: {scheme: UNQUANTIZED}", "quantizes no weights"),
        ("GPTQModifier: {scheme: W4A16, dampening_frac: '0,1'}", "damp"),
    ],
)
def test_bad_recipes(quench, tmp_path, line, words):
    assert words in quench("recipe", "--recipe", stages(tmp_path, [line]), code=2).stderr


def test_bad_folders(quench, synthetic_model, tmp_path):
    assert "not quantized" in quench("recipe", "--recipe", synthetic_model(), code=2).stderr
    folder = folder_with(tmp_path, {"quant_method": "bitsandbytes"})
    assert "'bitsandbytes'" in quench("recipe", "--recipe", folder, code=2).stderr
    shutil.move(folder / "config.json", tmp_path)
    assert "no config.json" in quench("recipe", "--recipe", folder, code=2).stderr
