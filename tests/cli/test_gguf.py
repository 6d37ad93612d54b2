"""GGUF from the command line: plans, rules, outputs that are files, and damaged input."""

import json
import signal
import struct

import pytest

from support import MIB, faults, llama_cpp, plans, synthetic, tokens

GGUF = ["--format", "gguf"]
RTN = [*GGUF, "--method", "rtn"]
LAYER = "model.layers.0."


@pytest.fixture
def dense(tmp_path):
    return plans.config_only(tmp_path, **plans.WIDE)


@pytest.fixture
def moe(tmp_path):
    return plans.config_only(tmp_path, "mixtral", **plans.WIDE)


def plan_of(quench, model, *options, code=0):
    return plans.make(quench, model, *RTN, *options, code=code)


def said(plan, severity):
    return "\n".join(plans.notes(plan, severity))


# ---- Plans and rules ----


@pytest.mark.parametrize(("scheme", "mebibytes"), [("Q4_0", 17783.55), ("BF16", 63215.74)])
def test_sizes_are_those_that_llama_cpp_logged(quench, shared, scheme, mebibytes):
    model = shared / "configs" / "GLM-Z1-Rumination-32B-0414"
    plan = quench.json("plan", model, *RTN, "--scheme", scheme, "--pure")
    assert (plan["tensor_count"], round(plan["output_bytes"] / MIB, 2)) == (613, mebibytes)


def test_fallbacks_show_in_the_plan(quench, tmp_path):
    model = plans.config_only(tmp_path, hidden_size=576, intermediate_size=1000)
    plan = plan_of(quench, model, "--serve", "llama.cpp")
    schemes = plans.schemes(plan)
    assert (schemes[LAYER + "mlp.up_proj"], schemes[LAYER + "mlp.down_proj"]) == ("Q5_0", "BF16")
    assert "576" in said(plan, "warning") and "falls back to Q5_0" in said(plan, "warning")


def test_bits_per_weight_count_the_fallbacks(quench, tmp_path):
    """896 is no multiple of 256, so what is asked for as 4.5 bits takes Q5_0's 5.5."""
    model = plans.config_only(tmp_path, hidden_size=896, intermediate_size=896, head_dim=224)
    plan = plan_of(quench, model, "--scheme", "Q4_K", "--pure")
    assert set(plans.schemes(plan).values()) == {"Q5_0"}
    parameters = quench.json("inspect", model)["parameters"]
    assert plan["bits_per_weight"] == pytest.approx(8 * plan["output_bytes"] / parameters, 1e-3)
    assert 5.5 < plan["bits_per_weight"] < 5.6


def test_floats_need_no_calibration(quench, dense):
    plan = quench.json("plan", dense, *GGUF, "--scheme", "f16")
    assert (plan["scheme"], plan["calibration_tokens"]) == ("F16", 0)


@pytest.mark.parametrize(
    "rule",
    [
        ["--set", "*.0.mlp.up_proj=q8_0"],
        ["--set", "blk.0.ffn_up.weight=Q8_0"],
        ["--set", "blk.0.ffn_up=Q8_0"],
        ["--set", "*.0.ffn_up*=Q8_0"],
        ["--set", r"re:blk\.0\.ffn_up=Q8_0"],
        ["--tensor-type", r"0\.FFN_up=q8_0"],
        ["--custom-q", r"0\.ffn_up=q8_0,ffn_up=q4_0"],
    ],
)
def test_rules_name_modules_or_tensors(quench, dense, rule):
    schemes = plans.schemes(plan_of(quench, dense, "--scheme", "Q4_0", "--pure", *rule))
    assert {name for name in schemes if schemes[name] != "Q4_0"} == {LAYER + "mlp.up_proj"}


def test_custom_q_file_survives_as_a_recipe(quench, moe, tmp_path):
    rules = tmp_path / "rules.txt"
    rules.write_bytes(
        b"\xef\xbb\xbf# attention, first\r\n  blk\\..*\\.attn_.*=q8_0  # all of it\r\n\r\n"
        b"ffn_down_exps = iq4_xs,ffn_(gate|up)_exps=q3_K\r\noutput_norm\\.weight=q8_0\r\n"
    )
    options = ["--custom-q", rules, "--token-embedding-type", "bf16", "--split-max-size", "1G"]
    plan = plan_of(quench, moe, *options, "--pure")
    schemes = plans.schemes(plan)
    experts = LAYER + "block_sparse_moe.experts.3."
    wanted = {LAYER + "self_attn.o_proj": "Q8_0", experts + "w2": "IQ4_XS", experts + "w3": "Q3_K"}
    assert wanted.items() | {("model.embed_tokens", "BF16"), ("lm_head", "Q4_K")} <= schemes.items()
    assert "output_norm.weight is never quantized" in said(plan, "warning")

    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(quench("recipe", *RTN, *options, "--pure").stdout)
    assert plans.schemes(plans.make(quench, moe, "--recipe", recipe)) == schemes


@pytest.mark.parametrize("rule", [["--output-tensor-type", "q5_1"], ["--set", "lm_head=Q5_1"]])
def test_a_tied_head_is_the_embedding(quench, tmp_path, rule):
    model = plans.config_only(tmp_path, **plans.WIDE, tie_word_embeddings=True)
    schemes = plans.schemes(plan_of(quench, model, *rule))
    assert schemes["model.embed_tokens"] == "Q5_1" and "lm_head" not in schemes
    both = plan_of(quench, model, *rule, "--token-embedding-type", "q8_0")
    assert "tied" in said(both, "warning")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--tensor-type", "ffn_dwon_exps=q8_0"], "did you mean 'ffn_down_exps'"),
        (["--tensor-type", "ffn_down"], "REGEX=TYPE"),
        (["--tensor-type", "ffn_(down=q8_0"], "bad pattern"),
        (["--custom-q", "ffn_down=iq4_kt"], "iq4_kt"),
        (["--custom-q", "absent.txt"], "cannot open"),
        (["--set", "*.experts.1.w2=Q8_0"], "one tensor of one type"),
        (["--ignore", "*.experts.1.*"], "one tensor of one type"),
        (["--set", "lm_head=drop"], "cannot be dropped"),
        (["--set", "lm_head=W8A16"], "no GGUF type"),
        (["--bits", 3], "--scheme"),
        (["--split-max-size", "large"], "split-max-size"),
        (["--serve", "vllm"], "does not load"),
        (["--format", "dense", "--pure"], "--format gguf"),
    ],
)
def test_refused_recipes(quench, moe, options, words):
    result = quench("plan", moe, *RTN, *options, code=2)
    assert words in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("olmoe", {"clip_qkv": 8}, "clip_qkv"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("lfm2", {"conv_bias": True}, "biases"),
        ("lfm2_moe", {"use_expert_bias": False}, "router without a bias"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention", "mlp"]}, "dense layers"),
        ("glm_moe_dsa", {"index_head_dim": 96}, "index_head_dim"),
        ("qwen4_exp", {"ple_layer_ids": [1, 2]}, "ple_layer_ids"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("llama", {"hidden_act": "gelu_new"}, "activation"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "convert_hf_to_gguf.py"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(quench, tmp_path, family, changes, words):
    model = plans.config_only(tmp_path, family, **changes)
    assert words in said(plan_of(quench, model, code=2), "refusal")


# ---- Runs ----


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("out*")}


def test_size_and_memory_are_as_planned(quench, tmp_path):
    count = 200_000
    model = synthetic.write(tmp_path / "model", vocab_size=count, hidden_size=32)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"].update({f"t{id}": id for id in range(256, count)})
    tokenizer["model"]["merges"] = [f"t{id // 10} {id % 10}" for id in range(2560, count)]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    job = [model, *RTN, "--scheme", "Q8_0"]
    plan = quench.json("plan", *job)
    _, peak = quench.measure("run", *job, "-o", tmp_path / "out.gguf")
    assert peak <= plan["ram_peak_bytes"] <= 1.1 * peak + 32 * MIB
    written = quench.json("inspect", tmp_path / "out.gguf")
    assert (written["bytes"], written["tensor_count"]) == (
        plan["output_bytes"],
        plan["tensor_count"],
    )


def test_reuse_and_splitting_change_no_tensor(quench, synthetic_model, calibration, tmp_path):
    job = [synthetic_model("glm4_moe", hidden_size=256), *GGUF, *calibration()]
    quench("run", *job, "-o", tmp_path / "cut.gguf", "--split-max-size", "200K", "--threads", 1)
    reused = quench.json("run", *job, "-o", tmp_path / "reused.gguf")
    quench("run", *job, "-o", tmp_path / "fresh.gguf", "--no-reuse", "--threads", 3)
    assert reused["layers_reused"] == 2
    assert (tmp_path / "reused.gguf").read_bytes() == (tmp_path / "fresh.gguf").read_bytes()
    for part in tmp_path.glob("cut*"):
        assert part.stat().st_size <= 200 << 10 or len(llama_cpp.File(part).tensors) == 1
    for taken in ("cut.gguf", "fresh.gguf"):
        assert "already exists" in quench("run", *job, "-o", tmp_path / taken, code=2).stderr


@pytest.mark.parametrize("calls", ["write *.gguf", "rename *.gguf"])
def test_a_killed_run_never_looks_whole(quench, synthetic_model, calibration, tmp_path, calls):
    job = ["run", synthetic_model(), *GGUF, *calibration(), "--split-max-size", "64K", "--no-reuse"]
    whole, broken, log = tmp_path / "whole", tmp_path / "broken", tmp_path / "calls.log"
    quench(*job, "-o", whole / "out.gguf", env=faults.logged(calls, log))
    fault = faults.signal_at(calls, len(log.read_text().splitlines()) * 3 // 4, signal.SIGKILL)
    quench(*job, "-o", broken / "out.gguf", env=fault, code=-signal.SIGKILL)
    assert not list(broken.glob("out-00001-*"))
    quench("resume")
    assert contents(broken) == contents(whole)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pre_tokenizer": {"type": "Digits"}}, "pre-tokenizer"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"vocab": {"a": 256}, "merges": []}}, "beyond"),
        (None, "tokenizer.json"),
    ],
)
def test_the_tokenizer_is_checked_first(quench, tmp_path, change, words):
    path = synthetic.write(tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **(change or {})}))
    if not change:
        path.unlink()
    result = quench("run", path.parent, *RTN, "-o", tmp_path / "out.gguf", code=2)
    assert words in result.stderr and "input_ids" not in result.stderr
    assert not quench.json("show", 1)["modules"] and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("scheme", "bits", "words"), [("F16", 0x4880, "too large for F16"), ("BF16", 0x7FC0, "NaN")]
)
def test_a_weight_that_the_type_cannot_hold(quench, tmp_path, scheme, bits, words):
    (shard,) = synthetic.write(tmp_path / "model").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-2] + struct.pack("<H", bits))
    result = quench("run", shard.parent, *GGUF, "--scheme", scheme, "-o", tmp_path / "out", code=2)
    assert words in result.stderr and "lm_head" in result.stderr


# ---- Reading ----


@pytest.fixture
def written(quench, synthetic_model, tmp_path):
    quench("run", synthetic_model(), *RTN, "--scheme", "Q4_0", "-o", tmp_path / "out.gguf")
    return tmp_path / "out.gguf"


def test_inspect_lists_what_the_gguf_package_does(quench, synthetic_model, written):
    report, file = quench.json("inspect", written, "--tensors"), llama_cpp.File(written)
    assert {tensor["name"]: tensor["type"] for tensor in report["tensors"]} == file.types
    assert all(tuple(t["shape"]) == file.values(t["name"]).shape for t in report["tensors"])
    assert report["parameters"] == quench.json("inspect", synthetic_model())["parameters"]
    assert (report["architecture"], report["bytes"]) == ("llama", file.data_bytes)
    assert "Q4_0" in quench("inspect", written).stdout


def test_other_files_join_the_comparison(quench, synthetic_model, written, tmp_path):
    model = synthetic_model()
    options = [
        "--reference",
        model,
        *tokens.options(tmp_path / "t", tokens.random_rows(2, 16), "--text"),
    ]
    quench("run", model, *RTN, "-o", tmp_path / "cut.gguf", "--split-max-size", "64K")
    foreign = tmp_path / "foreign.gguf"
    foreign.write_bytes(written.read_bytes())
    for path in (written, min(tmp_path.glob("cut-*")), foreign, foreign):
        quench("eval", path, *options)
    assert [run["method"] for run in quench.json("runs")] == ["external", "rtn", "rtn"]
    ours, cut, theirs = quench.json("compare", 1, 2, 3)["runs"]
    assert ours["evaluation"] == theirs["evaluation"] and cut["evaluation"]["kl_mean"] > 0
    assert ours["output_bytes"] == theirs["output_bytes"]
    assert "foreign.gguf" in quench("compare", 1, 3).stdout
    assert quench.json("eval", 2, *options)["kl_mean"] == cut["evaluation"]["kl_mean"]


def test_the_wrong_reference_is_named(quench, synthetic_model, written):
    for family, changes in (("qwen3_moe", {}), ("llama", {"intermediate_size": 64})):
        model = synthetic_model(family, **changes)
        assert "made from" in quench("eval", written, "--reference", model, code=2).stderr


def test_a_missing_part_is_named(quench, synthetic_model, tmp_path):
    quench("run", synthetic_model(), *RTN, "-o", tmp_path / "cut.gguf", "--split-max-size", "64K")
    first, second, *_ = sorted(tmp_path.glob("cut-*"))
    second.unlink()
    assert f"{second.name} is missing" in quench("inspect", first, code=2).stderr


DAMAGE = {
    "cut short": lambda data: data[:-100],
    "past the end": lambda data: data[:1000],
    "not a GGUF": lambda data: b"",
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": lambda data: b"GGUF\0\0\0\3" + data[8:],
    "version 9": lambda data: b"GGUF\x09" + data[5:],
    "too many": lambda data: data[:8] + b"\xff" * 8 + data[16:],
    "twice": lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."),
}


def test_damaged_files(quench, written):
    data = written.read_bytes()
    for words, damage in DAMAGE.items():
        written.write_bytes(damage(data))
        assert words in quench("inspect", written, code=2).stderr


@pytest.mark.long
def test_no_header_byte_crashes_the_reader(quench, written):
    data = written.read_bytes()
    records = data.index(b"token_embd.weight")
    for at in (*range(200), *range(records - 100, records + 200)):
        written.write_bytes(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :])
        assert quench("inspect", written, "--tensors", "--json", code=None).code in (0, 2)
