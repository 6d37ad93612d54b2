"""What a GGUF output holds besides the decoder: prediction (MTP) layers, and the mmproj file."""

import json
import re
import shutil
import signal

import pytest

from support import faults, llama_cpp, plans

long = pytest.mark.long
RTN = ["--format", "gguf", "--method", "rtn", "--scheme", "Q4_0"]
LARGE = [
    "GLM-4.6",
    "Kimi-K2.5",
    "gpt-oss-20b",
    "GLM-5.2",
    "DeepSeek-V4-Flash",
    "DeepSeek-V4.1-Flash",
    "GLM-5.3-Flash",
    "Qwen3.8-Flash-Next",
    "Nemotron-3-Nano-30B-A3B",
]
PUBLISHED_RULES = r"^blk\.[0-2]\.attn_output\.weight$=q4_1,^blk\.2\.nextn\.eh_proj\.weight$=q8_0"


def written(quench, model, path, *options):
    quench.convert(model, path, *RTN, *options)
    return llama_cpp.File(path)


def test_rules_name_prediction_layers(quench, synthetic_model, tmp_path):
    model = synthetic_model("glm4_moe", num_nextn_predict_layers=1)
    rules = ["--custom-q", PUBLISHED_RULES, "--set", "model.layers.2.mlp.experts.*=Q5_0"]
    file = written(quench, model, tmp_path / "with.gguf", *rules)
    wanted = {"nextn.eh_proj": "Q8_0", "attn_output": "Q4_1", "ffn_up_exps": "Q5_0"}
    assert {stem: file.types[f"blk.2.{stem}.weight"] for stem in wanted} == wanted
    assert (file.key("glm4moe.block_count"), file.key("glm4moe.nextn_predict_layers")) == (3, 1)

    file = written(quench, model, tmp_path / "without.gguf", "--set", "*.eh_proj=drop")
    assert file.key("glm4moe.block_count") == 2 and "blk.2.attn_q.weight" not in file.types


@pytest.mark.parametrize(
    ("family", "layers", "options"),
    [
        ("deepseek_v3", 1, []),  # which the converter leaves out
        ("glm4_moe", 0, []),  # as fine-tunes are saved
        ("glm4_moe", 1, ["--set", "model.layers.2.*=drop"]),
    ],
)
def test_a_recipe_may_name_a_layer_that_is_left_out(quench, tmp_path, family, layers, options):
    model = plans.config_only(tmp_path, family, num_nextn_predict_layers=layers)
    plan = plans.make(quench, model, *RTN, *options, "--custom-q", PUBLISHED_RULES)
    assert any("eh_proj" in text and "no effect" in text for text in plans.notes(plan, "warning"))
    schemes = plans.schemes(plan)
    assert schemes["model.layers.1.self_attn.o_proj"] == "Q4_1"
    assert not [name for name in schemes if ".layers.2." in name]
    beyond = plans.make(quench, model, *RTN, "--custom-q", r"blk\.3\.attn_output=q8_0", code=2)
    assert "matches no tensor" in plans.notes(beyond, "refusal")[0]


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "Muse-Glimmer-30B"),
        *(pytest.param(name, marks=long) for name in LARGE),
    ],
)
def test_plans_from_a_config_alone(quench, shared, name):
    model = shared / "configs" / name
    plan = plans.make(quench, model, "--format", "gguf", "--max-ram", "8G")
    repacked = "MXFP4" in plans.schemes(plan).values()  # experts, which keep their 4.25 bits
    assert repacked == name.startswith(("gpt-oss", "DeepSeek-V4"))
    assert plan["fits"] and (4.25 if repacked else 4.5) < plan["bits_per_weight"] < 6.5
    config = json.loads((model / "config.json").read_text())
    config = config.get("text_config", config)
    predicts = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers")
    predicts = predicts and "DeepSeek-V4" not in name  # whose layers the converter leaves out
    assert bool(predicts) == any(
        re.match(rf"mtp|.*layers\.{config['num_hidden_layers']}\.", name)
        for name in plans.schemes(plan)
    )


@long
def test_the_mmproj_file_belongs_to_the_output(quench, published_model, tmp_path):
    model, output, mmproj = (
        published_model("gemma3"),
        tmp_path / "a.gguf",
        tmp_path / "mmproj-a.gguf",
    )
    mmproj.write_text("another model's")
    assert mmproj.name in quench("run", model, *RTN, "-o", output, code=2).stderr
    assert mmproj.read_text() == "another model's" and not output.exists()
    mmproj.unlink()

    file = written(quench, model, output)
    plan = quench.json("plan", model, *RTN)
    assert plan["output_bytes"] == file.data_bytes + llama_cpp.File(mmproj).data_bytes
    assert "dropped" not in quench("verify", output, "--reference", model).stdout.replace(
        "0 were dropped", ""
    )
    assert quench.json("eval", 1, "--samples", 1, "--seq-len", 16)["kl_mean"] > 0
    data = mmproj.read_bytes()
    mmproj.write_bytes(data[:-40] + bytes([data[-40] ^ 1]) + data[-39:])
    result = quench("verify", output, code=None)
    assert result.code and "mmproj" in result.stdout + result.stderr

    written(quench, model, tmp_path / "b.gguf", "--set", "*vision_tower*=drop")
    assert not (tmp_path / "mmproj-b.gguf").exists()


@long
def test_the_image_processors_settings(quench, published_model, tmp_path):
    model = shutil.copytree(published_model("gemma3"), tmp_path / "model")
    (model / "preprocessor_config.json").unlink()
    warnings = plans.notes(quench.json("plan", model, *RTN), "warning")
    assert any("preprocessor_config.json" in text for text in warnings)
    (model / "processor_config.json").write_text('{"image_processor": {"image_mean": 0.25}}')
    written(quench, model, tmp_path / "a.gguf")
    assert llama_cpp.File(tmp_path / "mmproj-a.gguf").key("clip.vision.image_mean") == [0.25] * 3


@long
@pytest.mark.parametrize("calls", ["write *.gguf", "rename *.gguf"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "gemma4"])
def test_a_killed_run_resumes(quench, published_model, calibration, tmp_path, family, calls):
    options = ["--format", "gguf", "--scheme", "Q4_0", *calibration(), "--no-reuse"]
    job = ["run", published_model(family), *options, "--split-max-size", "256K"]
    whole, broken, log = tmp_path / "whole", tmp_path / "broken", tmp_path / "calls.log"
    quench(*job, "-o", whole / "out.gguf", env=faults.logged(calls, log))
    fault = faults.signal_at(calls, len(log.read_text().splitlines()) * 3 // 4, signal.SIGKILL)
    quench(*job, "-o", broken / "out.gguf", env=fault, code=-signal.SIGKILL)
    quench("resume")
    ours, theirs = ({p.name: p.read_bytes() for p in each.iterdir()} for each in (broken, whole))
    assert ours == theirs and ("mmproj-out.gguf" in ours) == (family != "qwen3_next")
