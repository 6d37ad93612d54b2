"""The hqq and mlc formats from the command line: plans, refusals, resuming and damage."""

import json
import re
import shutil
import signal

import numpy as np
import pytest

from support import MIB, faults, plans, synthetic, tiny, tokens
from support.checkpoint import Checkpoint, digests
from support.plans import notes

HQQ = ["--format", "hqq", "--method", "hqq"]
MLC = ["--format", "mlc", "--method", "rtn"]
JOBS = {
    "hqq": [*HQQ, "--bits", 3],
    "hqq-axis0": [*HQQ, "--bits", 2, "--axis", 0, "--quant-scale"],
    "mlc": [*MLC, "--scheme", "q3f16_1"],
}


def chat_config(output):
    return json.loads((output / "mlc-chat-config.json").read_text())


def evaluate(quench, model, output, **keywords):
    text = tokens.options(output.parent / "text.jsonl", tokens.random_rows(1, 16), "--text")
    return quench.json("eval", output, "--reference", model, *text, **keywords)


@pytest.mark.parametrize("job", JOBS)
def test_same_bytes_after_a_kill_and_by_reuse(quench, synthetic_model, tmp_path, job):
    model = synthetic_model("mixtral")
    whole = quench.convert(model, tmp_path / "whole", *JOBS[job], "--threads", 1)
    run = ["run", model, *JOBS[job], "--threads", 3, "-o"]
    writes = "write *.bin" if job == "mlc" else faults.WEIGHT_WRITES
    kill = faults.signal_at(writes, 50 if job != "hqq-axis0" else 500, signal.SIGKILL)
    quench(*run, tmp_path / "resumed", "--no-reuse", env=kill, code=-signal.SIGKILL)
    resumed, reused = quench.json("resume"), quench.json(*run, tmp_path / "reused")
    assert reused["layers_reused"] == 2
    for name, report in (("resumed", resumed), ("reused", reused)):
        assert digests(tmp_path / name) == digests(tmp_path / "whole")
        assert report["modules"] == whole["modules"]
    assert evaluate(quench, model, tmp_path / "whole")["kl_mean"] > 0


@pytest.mark.parametrize("job", JOBS)
def test_memory_stays_within_the_prediction(quench, synthetic_model, tmp_path, job):
    model = synthetic_model(num_hidden_layers=1, hidden_size=1024, intermediate_size=3072)
    report, peak = quench.measure("run", model, "-o", tmp_path / "out", *JOBS[job])
    assert peak <= report["predicted_ram_bytes"] < 64 * MIB


@pytest.mark.parametrize("options", [["--format", "dense"], ["--asym"], JOBS["hqq-axis0"]])
def test_plan_lists_the_tensors_that_are_written(quench, synthetic_model, tmp_path, options):
    model, options = synthetic_model("mixtral"), ["--method", "rtn", *options]
    quench.convert(model, tmp_path / "out", *options)
    plan, written = quench.json("plan", model, *options, "--tensors"), Checkpoint(tmp_path / "out")
    assert {t["name"]: (t["type"], t["shape"]) for t in plan["tensors"]} == {
        name: (entry["dtype"], entry["shape"]) for name, entry in written.entries.items()
    }
    assert plan["output_bytes"] == written.data_bytes


def test_every_format_lists_its_tensors(quench, synthetic_model):
    model = synthetic_model(hidden_size=256)
    refusal = quench("plan", model, "--format", "?", code=2).stderr
    for name in refusal.split("choices are ")[1].split():
        plan = quench.json("plan", model, "--format", name.strip(","), "--tensors")
        assert len(plan["tensors"]) == plan["tensor_count"]
        assert sum(tensor["bytes"] for tensor in plan["tensors"]) == plan["output_bytes"]


def test_hqq_rounds_to_affine_grids_of_other_formats(quench, synthetic_model, tmp_path):
    model, options = synthetic_model(hidden_size=256), ["--format", "gptq", "--scheme", "W3A16"]
    kl = {}
    for method in ("rtn", "hqq"):
        quench.convert(model, tmp_path / method, *options, "--method", method)
        kl[method] = evaluate(quench, model, tmp_path / method)["kl_mean"]
    assert 0 < kl["hqq"] < kl["rtn"]


def test_mixtral_plan(quench, tmp_path):
    model = plans.config_only(tmp_path, "mixtral", **synthetic.MIXTRAL_8X7B)
    options = [*MLC, "--scheme", "q4f32_1", "--max-ram", "256M", "--tensors"]
    plan = quench.json("plan", model, *options)
    shapes = {tensor["name"]: tensor["shape"] for tensor in plan["tensors"]}
    assert shapes["model.layers.31.moe.e1_e3.q_weight"] == [8, 28672, 512]
    assert shapes["model.layers.31.moe.e2.q_scale"] == [8, 4096, 448]
    assert shapes["model.layers.31.moe.gate.weight"] == [8, 4096]
    assert re.search(
        r"e1_e3\.q_weight +U32 +\[8, 28672, 512\]", quench("plan", model, *options).stdout
    )


@pytest.mark.long
def test_full_size_mixtral_layer_in_256m(quench, tmp_path):
    sizes = {**synthetic.MIXTRAL_8X7B, "num_hidden_layers": 1}
    model, output = synthetic.write(tmp_path / "model", "mixtral", **sizes), tmp_path / "out"
    options = [*MLC, "--scheme", "q4f32_1", "--max-ram", "256M"]
    report, peak = quench.measure("run", model, "-o", output, *options)
    print(f"{report['seconds']:.1f} s, {peak / MIB:.1f} MiB")
    assert peak <= report["predicted_ram_bytes"] <= 256 * MIB
    shards = json.loads((output / "tensor-cache.json").read_text())["records"]
    [(file, record)] = [
        (output / shard["dataPath"], record)
        for shard in shards
        for record in shard["records"]
        if record["name"].endswith("e1_e3.q_scale")
    ]
    scales = np.memmap(file, "<f4", "r", record["byteOffset"], tuple(record["shape"]))
    last = Checkpoint(model)["model.layers.0.block_sparse_moe.experts.7.w3.weight"]
    np.testing.assert_array_equal(scales[7, 14336:], abs(last.reshape(14336, -1, 32)).max(-1) / 7)


@pytest.mark.parametrize(
    ("family", "changes", "options", "cause"),
    [
        ("llama", {}, [*HQQ, "--bits", 5], "1, 2, 3, 4 or 8 bits"),
        ("llama", {}, [*HQQ, "--group-size", 12], "multiple of 8"),
        ("llama", {}, [*HQQ, "--group-size", -1, "--axis", 0], "on axis 0"),
        ("llama", {}, [*HQQ, "--group-size", 40], "do not divide"),
        ("llama", {}, [*HQQ, "--scheme", "W1A16-g2048"], "8 at a time"),
        ("llama", {}, [*HQQ, "--set", "*embed_tokens=W8A16"], "only linear layers"),
        ("llama", {}, ["--format", "hqq", "--method", "gptq", "--axis", 0], "--method hqq"),
        ("llama", {}, ["--format", "hqq", "--method", "gptq", "--group-size", 128], "span rows"),
        ("llama", {}, ["--method", "hqq", "--scheme", "FP8_DYNAMIC"], "evenly spaced"),
        ("llama", {}, ["--quant-zero"], "--format hqq"),
        ("llama", {}, [*HQQ, "--serve", "transformers"], "does not load the hqq format"),
        ("mixtral", {}, [*HQQ, "--serve", "hqq"], "3-D"),
        ("llama", {}, [*MLC, "--serve", "vllm"], "does not load the mlc format"),
        ("llama", {}, ["--serve", "mlc"], "--format mlc"),
        ("llama", {}, [*MLC, "--ignore", "lm_head"], "one mode for the whole model"),
        ("llama", {}, [*MLC, "--set", "*.1.mlp.*=q3f16_1"], "one mode for the whole model"),
        ("llama", {}, [*MLC, "--bits", 3], "q3f16_1"),
        ("llama", {}, [*MLC, "--conv-template", "llama3"], "did you mean 'llama-3'"),
        ("llama", {"tie_word_embeddings": True}, [*MLC, "--ignore", "lm_head"], "one mode"),
        ("llama", {"attention_bias": True}, MLC, "no biases"),
        ("qwen2", tiny.rope("linear", factor=2.0), MLC, "RoPE scaling"),
        ("gemma3", {}, MLC, "llama, mistral, mixtral, qwen2 and qwen3"),
    ],
)
def test_refusals(quench, tmp_path, family, changes, options, cause):
    model = plans.config_only(tmp_path, family, **changes)
    assert cause in quench.json("plan", model, *options, "--tensors", code=2)["error"]


def test_hqq_is_the_default_where_calibration_cannot_go(quench, tmp_path):
    model = plans.config_only(tmp_path)
    assert quench.json("plan", model, "--format", "hqq", "--axis", 0)["method"] == "hqq"


def test_byte_parameters_cost_error_and_would_save_bytes(quench, synthetic_model, tmp_path):
    model, recipe = synthetic_model(dtype="F32"), tmp_path / "recipe.yaml"
    recipe.write_text("method: hqq\nformat: hqq\nquant_zero: true\nquant_scale: true\n")
    plain = quench.convert(model, tmp_path / "plain", *HQQ)
    small = quench.convert(model, tmp_path / "small", "--recipe", recipe)
    for ours, theirs in zip(small["modules"], plain["modules"], strict=True):
        assert theirs["lp_error"] < ours["lp_error"] < 1.05 * theirs["lp_error"]
    written = Checkpoint(tmp_path / "small")
    parameters = [written[name].ravel() for name in written if name.endswith((".scale", ".zero"))]
    for run in np.concatenate(parameters).reshape(-1, 128):
        levels = (run - run.min()) / np.ptp(run) * 255
        np.testing.assert_allclose(levels, levels.round(), atol=0.01)
    saved = sum(map(len, parameters)) // 128 * (3 * 128 - 8)
    [warning] = notes(quench.json("plan", model, "--recipe", recipe), "warning")
    assert f"({written.data_bytes - saved} bytes" in warning
    assert "cannot store" in warning
    assert "L0.7 error" in quench("show", small["id"]).stdout


@pytest.mark.parametrize("job", JOBS)
def test_hard_weights(quench, synthetic_model, tmp_path, job):
    model = shutil.copytree(synthetic_model(), tmp_path / "model")
    source, name = Checkpoint(model), "model.layers.1.mlp.up_proj"
    weights = source[name + ".weight"]
    weights[0], weights[1], weights[2] = 0, 0.25, weights[2] * 1e-30
    source[name + ".weight"] = weights
    quench.convert(model, tmp_path / "out", *JOBS[job])
    assert evaluate(quench, model, tmp_path / "out")["kl_mean"] < 2
    weights[3, 3] = np.nan
    source[name + ".weight"] = weights
    assert name in quench.convert(model, tmp_path / "bad", *JOBS[job], code=2)["error"]


def test_mlc_names_what_f16_cannot_hold(quench, synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model(), tmp_path / "model")
    Checkpoint(model)["model.norm.weight"] = np.full(128, 1e5)
    assert "q4f32_1" in quench.convert(model, tmp_path / "out", *MLC, code=2)["error"]
    quench.convert(model, tmp_path / "wide", *MLC, "--scheme", "q4f32_1")


def test_chat_config(quench, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 512}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    changes = {"rope_theta": 5e5, "rope_scaling": scaling, "vocab_size": 320}
    model = synthetic.write(tmp_path / "model", **changes, extra={"model.rotary.inv_freq": (16,)})
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"] = [{"id": 256, "content": "<|eot_id|>"}]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "generation_config.json").write_text('{"top_p": 0.9, "eos_token_id": [7, 8]}')
    report = quench.convert(model, tmp_path / "out", *MLC)
    assert "model.rotary.inv_freq" in report["warnings"][0]
    config = chat_config(tmp_path / "out")
    assert (
        config.items()
        >= {
            "model_type": "llama",
            "quantization": "q4f16_1",
            "vocab_size": 320,
            "active_vocab_size": 257,
            "context_window_size": 4096,
            "sliding_window_size": -1,
            "top_p": 0.9,
            "tokenizer_files": ["tokenizer.json", "tokenizer_config.json"],
        }.items()
    )
    assert (
        config["model_config"].items()
        >= {
            "position_embedding_base": 500000,
            "rope_scaling": scaling,
            "rms_norm_eps": 1e-5,
            "intermediate_size": 256,
        }.items()
    )
    assert config["tokenizer_info"]["token_postproc_method"] == "byte_level"
    assert config["conv_template"]["name"] == "llama-3"
    assert config["conv_template"]["stop_token_ids"] == [7, 8, 256]
    assert digests(tmp_path / "out")["tokenizer.json"] == digests(model)["tokenizer.json"]
    quench.convert(model, tmp_path / "named", *MLC, "--conv-template", "llama-2")
    assert chat_config(tmp_path / "named")["conv_template"]["seps"] == [" ", " </s>"]


def test_mlc_mistral_slides_and_unties(quench, synthetic_model, tmp_path):
    model = synthetic_model(model_type="mistral", sliding_window=64, tie_word_embeddings=True)
    report = quench.convert(model, tmp_path / "out", *MLC)
    assert report["modules"][-1]["name"] == "lm_head"
    config = chat_config(tmp_path / "out")
    assert (config["sliding_window_size"], config["context_window_size"]) == (64, -1)
    assert config["conv_template"]["name"] == "mistral_default"
    assert evaluate(quench, model, tmp_path / "out")["kl_mean"] > 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"byteOffset": 0', '"byteOffset": 9223372036854775807', "damaged"),
        ('"params_shard_0.bin"', '"../params_shard_0.bin"', "damaged"),
        ("model.norm.weight", "model.other.weight", "no model.norm.weight"),
        ('"uint32"', '"int8"', "shape and type"),
    ],
)
def test_damaged_mlc_index(quench, synthetic_model, tmp_path, old, new, cause):
    model, index = synthetic_model(), tmp_path / "out" / "tensor-cache.json"
    quench.convert(model, index.parent, *MLC)
    index.write_text(index.read_text().replace(old, new))
    assert cause in evaluate(quench, model, index.parent, code=2)["error"]


@pytest.mark.parametrize(
    ("part", "values"), [("shape", [64, 256]), ("packing", list(b"2bit_u8")), ("packing", [0] * 7)]
)
def test_damaged_hqq_settings(quench, synthetic_model, tmp_path, part, values):
    model, name = synthetic_model(), "model.layers.0.self_attn.q_proj"
    quench.convert(model, tmp_path / "out", *HQQ)
    Checkpoint(tmp_path / "out")[f"{name}.{part}"] = values
    assert name in evaluate(quench, model, tmp_path / "out", code=2)["error"]
