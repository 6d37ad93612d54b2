"""The gptq, awq and qqq formats and the 8-bit schemes, as far as no consumer is needed."""

import json
import re

import numpy as np
import pytest

from support import plans, program, synthetic, tokens
from support.checkpoint import Checkpoint, digests, edit_config
from support.plans import notes

ROWS = tokens.random_rows(2, 24, seed=1)
SIZES = {"hidden_size": 256, "intermediate_size": 384}
RTN = ["--method", "rtn"]
OUTPUTS = {
    "gptq": ["--format", "gptq", "--set", "*.1.*=W3A16-g32"],
    "gptq_v2": ["--format", "gptq_v2", "--scheme", "W8A16-channel"],
    "awq": ["--format", "awq"],
    "qqq": ["--format", "qqq"],
    "qqq-channel": ["--format", "qqq", "--scheme", "W4A8-channel"],
    **{scheme: ["--scheme", scheme] for scheme in ("W4A8", "FP8_BLOCK", "NVFP4A16")},
}


def config_of(output):
    return Checkpoint(output).config["quantization_config"]


@pytest.mark.parametrize("case", OUTPUTS)
def test_the_plan_is_exact_and_the_output_reads_back(quench, synthetic_model, tmp_path, case):
    model, output = synthetic_model("glm4_moe", **SIZES), tmp_path / "out"
    server = "vllm" if case == "NVFP4A16" else "gptqmodel"
    options = [*RTN, *OUTPUTS[case], *["--serve", server] * (case not in ("W4A8", "FP8_BLOCK"))]
    plan = quench.json("plan", model, *options)
    quench.convert(model, output, *options, "--threads", 1)
    written = Checkpoint(output)
    assert (plan["output_bytes"], plan["tensor_count"]) == (written.data_bytes, len(list(written)))

    least = ["--threads", 2, "--max-ram", plan["min_ram_bytes"] + (8 << 20)]
    quench.convert(model, tmp_path / "again", *options, *least)
    assert digests(tmp_path / "again") == digests(output)
    ours, original = program.logits(model, ROWS, output), program.logits(model, ROWS)
    assert 0.7 < np.corrcoef(ours.ravel(), original.ravel())[0, 1] < 1


@pytest.mark.parametrize(
    ("container", "scheme"),
    [("gptq", "W2A16-g16"), ("gptq", "W3A16-g64-asym"), ("awq", "W4A16-g32-asym")],
)
def test_containers_hold_the_same_weights(
    quench, synthetic_model, calibration, tmp_path, container, scheme
):
    """Each layer is calibrated on what the last one's container read back."""
    model = synthetic_model("llama", dtype="F16", **SIZES)
    for name in (container, "compressed-tensors"):
        quench.convert(
            model, tmp_path / name, *calibration(2), "--scheme", scheme, "--format", name
        )
    ours, packed = (
        program.logits(model, ROWS, tmp_path / n) for n in (container, "compressed-tensors")
    )
    assert np.array_equal(ours, packed)


def test_gptq_takes_version_2_for_zero_points_and_reuses_nothing_of_version_1(
    quench, synthetic_model, tmp_path
):
    model, name = synthetic_model(), "model.layers.0.mlp.up_proj.qzeros"
    first, second = tmp_path / "first", tmp_path / "second"
    quench("run", model, "-o", first, *RTN, "--format", "gptq")
    quench("run", model, "-o", second, *RTN, "--format", "gptq", "--set", "*.1.*=W4A16-asym")
    for output, version, word in ((first, "gptq", 0x77777777), (second, "gptq_v2", 0x88888888)):
        assert config_of(output)["checkpoint_format"] == version
        assert json.loads((output / "quantize_config.json").read_text()) == config_of(output)
        assert set(Checkpoint(output)[name].view("<u4").ravel()) == {word}
    assert "dynamic" not in config_of(first)


def test_gptq_keeps_the_zero_point_of_a_positive_group(quench, tmp_path):
    """It is 0, which version 1 would store as -1, so that a server decodes it as 16."""
    model = Checkpoint(synthetic.write(tmp_path / "model", num_hidden_layers=1))
    name = "model.layers.0.mlp.up_proj"
    model[f"{name}.weight"] = np.abs(model[f"{name}.weight"]) + 0.1
    quench.convert(model.folder, tmp_path / "out", *RTN, "--format", "gptq", "--asym")
    written = Checkpoint(tmp_path / "out")
    assert config_of(written.folder)["checkpoint_format"] == "gptq_v2"
    assert not written[f"{name}.qzeros"].any()
    shifts = np.arange(0, 32, 4)[:, None]
    codes = (written[f"{name}.qweight"][:, None] >> shifts & 15).reshape(128, -1)
    scales = written[f"{name}.scales"].astype("f4")
    assert (np.abs(codes * scales - model[f"{name}.weight"].T) <= 0.51 * scales).all()


def test_the_config_holds_exact_names_and_no_rule(quench, synthetic_model, tmp_path):
    """Servers read patterns their own way, and layer 1 must not stand for layers 10 and 11."""
    model = synthetic_model("glm4_moe", **synthetic.SMALLEST, num_hidden_layers=12)
    ignored, wide = r"re:.*layers\.1\.self_attn", "model.layers.1.mlp.*experts.*"
    rules = ["--ignore", ignored, "--set", f"{wide}=W8A16", "--serve", "vllm"]
    report = quench.convert(model, tmp_path / "out", *RTN, *rules)
    config = config_of(tmp_path / "out")
    lists = {g["weights"]["num_bits"]: g["targets"] for g in config["config_groups"].values()}
    assert not {ignored, wide} & {*config["ignore"], *lists[4], *lists[8]}

    def named(entries):
        patterns = [
            each[3:] if each.startswith("re:") else re.escape(each) + "$" for each in entries
        ]
        return set(filter(re.compile("|".join(patterns)).match, linears))

    linears = [name.removesuffix(".weight") for name in Checkpoint(model) if "_proj.w" in name]
    attention = {f"model.layers.1.self_attn.{role}_proj" for role in "qkvo"}
    assert named(config["ignore"]) == attention
    assert named(lists[8]) == {name for name in linears if ".layers.1.mlp." in name}
    assert named(lists[8]) == {m["name"] for m in report["modules"] if "W8" in m["scheme"]}


def test_dynamic_covers_the_names_of_files_and_of_vllm(quench, synthetic_model, tmp_path):
    model, output = synthetic_model("glm4_moe", num_hidden_layers=3), tmp_path / "out"
    rules = ["--ignore", "*.0.self_attn.*", "--set", "*.0.mlp.*=W8A16"]
    rules += ["--set", "*.2.mlp.experts.*=W2A16", "--serve", "gptqmodel"]
    report = quench.convert(model, output, *RTN, "--format", "gptq", *rules)
    config = config_of(output)

    def bits(name):
        for key, changes in config["dynamic"].items():
            if re.match(key[2:], name):
                return changes["bits"] if key.startswith("+:") else None
        return config["bits"]

    for module in report["modules"]:
        assert bits(module["name"]) == int(module["scheme"][1]), module["name"]
    joined = {
        "0.self_attn.qkv_proj": None,
        "0.self_attn.k_proj": None,
        "1.self_attn.qkv_proj": 4,
        "0.mlp.gate_up_proj": 8,
        "1.mlp.gate": None,
        "1.mlp.experts": 4,
        "2.mlp.experts": 2,
        "2.mlp.shared_experts.gate_up_proj": 4,
    }
    assert {name: bits(f"model.layers.{name}") for name in joined} == joined


def test_awq_lists_what_it_kept(quench, synthetic_model, tmp_path):
    model, output = synthetic_model("qwen3_moe"), tmp_path / "out"
    options = ["--format", "awq", "--ignore", "*.1.mlp.experts.*", "--serve", "vllm"]
    quench.convert(model, output, *RTN, *options)
    assert set(config_of(output)["modules_to_not_convert"]) == {
        "model.layers.0.mlp.gate",
        "model.layers.1.mlp.gate",
        "model.layers.1.mlp.experts",
        "lm_head",
    }


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ([], "W4A8-g128"),
        (["--group-size", 64], "W4A8-g64"),
        (["--format", "qqq"], "W4A8-g128"),
        (["--format", "qqq", "--group-size", -1], "W4A8-channel"),
        (["--format", "gptq"], "W4A16-g128"),
        (["--scheme", "w8a8"], "W8A8-channel"),
    ],
)
def test_the_scheme_of_the_qqq_method(quench, tmp_path, options, scheme):
    plan = plans.make(
        quench, plans.config_only(tmp_path, **plans.WIDE), "--method", "qqq", *options
    )
    assert set(plans.schemes(plan).values()) == {scheme}


def test_qqq_rounds_better_than_gptq(quench, synthetic_model, calibration, tmp_path):
    model, errors = synthetic_model(**SIZES), {}
    for method in ("gptq", "qqq"):
        options = ["--method", method, "--format", "qqq", "--scheme", "W4A8-channel"]
        report = quench.convert(model, tmp_path / method, *calibration(), *options)
        errors[method] = sum(module["error"] for module in report["modules"])
    assert errors["qqq"] < 0.9 * errors["gptq"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--format gptq --scheme W8A8", "W8A16"),
        ("--format gptq --group-size 48", "power of two"),
        ("--format gptq --set model.embed_tokens=W8A16", "ignore model.embed_tokens"),
        ("--format gptq --set lm_head=W3A16", "multiples of 32"),
        ("--format awq --bits 8", "4 bits"),
        ("--format awq --set *.o_proj=W4A16-g32", "one group size"),
        ("--format awq --set lm_head=W4A16", "ignore lm_head"),
        ("--format qqq", "W4A8-channel"),
        ("--format qqq --group-size 64", "compressed-tensors"),
        ("--format qqq --scheme W4A16", "W4A8-g128"),
        ("--scheme W8A8 --asym", "symmetric"),
        ("--scheme FP8_DYNAMIC --bits 4", "leave out --bits"),
        ("--scheme FP8_BLOCK", "multiple of 128"),
        ("--set model.embed_tokens=FP8_DYNAMIC", "W8A16"),
        ("--format qqq --group-size -1 --serve vllm", "--format compressed-tensors"),
        ("--format gptq --asym --ignore *.down_proj --serve vllm", "--format awq"),
        ("--scheme W8A8-g64 --serve vllm", "one scale a row"),
        ("--scheme FP8_BLOCK --ignore *.down_proj --serve vllm", "576 rows"),
        ("--serve gptqmodel", "--format gptq"),
    ],
)
def test_refusals_name_the_way_out(quench, tmp_path, options, words):
    model = plans.config_only(tmp_path, hidden_size=512, intermediate_size=576, vocab_size=1000)
    result = quench("plan", model, *options.split(), code=2)
    assert words in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    "options", ["--format awq", "--scheme W8A8", "--scheme FP8_DYNAMIC", "--scheme W4A8-packed"]
)
def test_vllm_takes_any_width_outside_marlin(quench, tmp_path, options):
    model = plans.config_only(tmp_path, hidden_size=512, intermediate_size=576)
    assert not notes(quench.json("plan", model, *options.split(), "--serve", "vllm"), "warning")


def test_what_has_no_gpu_kernel_is_a_warning(quench, tmp_path):
    model = plans.config_only(tmp_path, hidden_size=576, head_dim=64)
    [warning] = notes(quench.json("plan", model, "--format", "qqq", "--group-size", -1), "warning")
    assert "qqq_torch" in warning


@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_what_gptqmodel_misreads_is_refused(quench, tmp_path, family):
    model = plans.config_only(tmp_path, family, **plans.WIDE)
    [refusal] = notes(quench.json("plan", model, "--format", "qqq", code=2), "refusal")
    assert "GPTQModel" in refusal
    assert not notes(quench.json("plan", model, "--format", "gptq", "--serve", "vllm"), "warning")


@pytest.mark.parametrize(
    ("container", "changes", "words"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "gptq and gptq_v2"),
        ("gptq", {"rotation": "hadamard"}, "rotated"),
        (
            "gptq",
            {"quant_method": "awq", "checkpoint_format": None},
            "qweight (I32) has another shape",
        ),
        ("awq", {"version": "GEMV"}, "only gemm"),
        ("awq", {"quant_method": "qqq"}, "qweight holds I32"),
    ],
)
def test_eval_names_what_it_cannot_read(
    quench, synthetic_model, tmp_path, container, changes, words
):
    model, output = synthetic_model(), tmp_path / "out"
    quench.convert(model, output, *RTN, "--format", container)
    edit_config(output, quantization_config={**config_of(output), **changes})
    text = tokens.options(tmp_path / "text.jsonl", ROWS, "--text")
    assert words in quench("eval", output, "--reference", model, *text, code=2).stderr


def test_eval_refuses_a_group_that_does_not_exist(quench, synthetic_model, tmp_path):
    model, output = synthetic_model(), tmp_path / "out"
    quench.convert(model, output, *RTN, "--format", "gptq")
    Checkpoint(output)["model.layers.1.mlp.up_proj.g_idx"] = 1
    text = tokens.options(tmp_path / "text.jsonl", ROWS, "--text")
    assert "g_idx" in quench("eval", output, "--reference", model, *text, code=2).stderr
