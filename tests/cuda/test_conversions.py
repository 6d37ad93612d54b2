"""Whole jobs on one emulated card, against the same on the CPU."""

import pytest

from support import tokens
from support.checkpoint import digests

SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
MODELS = {
    "dense": ("llama", SMALL),
    "moe": ("glm4_moe", {**SMALL, "moe_intermediate_size": 64, "n_routed_experts": 4}),
    "wide": ("llama", {"hidden_size": 256, "num_hidden_layers": 1}),
}
CARD = ["--device", "cuda:0"]
NOISE = 0.15  # of KL divergence, between two equally good roundings of so small a model
FAILED, STOPPED = 1, 4


@pytest.fixture
def job(synthetic_model, tmp_path):
    """job(name): a model, and the options for its calibration."""
    rows = [tokens.random_rows(1, 20 + 37 * i % 60, seed=i)[0] for i in range(8)]

    def make(name="dense"):
        family, config = MODELS[name]
        return synthetic_model(family, **config), *tokens.options(tmp_path / "calib.jsonl", rows)

    return make


@pytest.fixture
def evaluate(quench, tmp_path):
    text = tokens.options(tmp_path / "text.jsonl", tokens.random_rows(6, 64, seed=99), "--text")

    def report(output, model, device="cpu", env=None):
        return quench.json("eval", output, "--reference", model, *text, "--device", device, env=env)

    return report


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("moe", "--method gptq"),
        ("dense", "--method best --asym --bits 3"),
        ("dense", "--method hqq --format hqq"),
        ("dense", "--method imatrix --format gguf --scheme Q4_0"),
        long("moe", "--method best"),
        long("moe", "--method hqq"),
        long("moe", "--method best --format mlx --bits 3"),
        long("dense", "--method best --format gguf --scheme Q4_0 --rotate"),
        long("moe", "--method imatrix"),
        long("dense", "--method gptq --scheme W8A8"),  # rerouted tokens would swamp 8 bits
        long("moe", "--method rtn --scheme FP8_DYNAMIC"),
        long("moe", "--method gptq --scheme NVFP4 --kv-cache fp8 --serve vllm"),
        long("dense", "--method gptq --scheme FP8"),
        long("dense", "--method best --scheme MXFP8"),
        long("wide", "--method qqq --format qqq"),
        long("wide", "--method gptq --format gguf --scheme Q4_K_M"),
        long("wide", "--method best --format gguf --scheme IQ2_XS"),
        long("wide", "--method imatrix --format gguf --scheme IQ3_XXS"),
        long("wide", "--method best --format gguf --scheme IQ2_KL"),
    ],
)
def test_a_card_converts_as_well_as_the_cpu(quench, cards, job, evaluate, tmp_path, name, recipe):
    model, *options = *job(name), *recipe.split()
    outputs = [tmp_path / (place + ".gguf" * ("gguf" in recipe)) for place in ("cpu", "card")]
    wanted = quench.convert(model, outputs[0], *options, "--device", "cpu")
    found = quench.convert(model, outputs[1], *options, *CARD, env=cards("2G"))
    (work,) = cards.report()
    assert work["launches"] > 0 and work["leaked_bytes"] == 0

    def total_error(report):
        return sum(module["error"] or 0 for module in report["modules"])

    assert total_error(found) == pytest.approx(total_error(wanted), rel=0.05)
    cpu, card = (evaluate(output, model)["kl_mean"] for output in outputs)
    assert card == pytest.approx(cpu, rel=NOISE)


def test_plain_rounding_and_its_evaluation_are_the_cpus(quench, cards, job, evaluate, tmp_path):
    model, *_ = job("moe")
    quench.convert(model, tmp_path / "cpu", "--method", "rtn", "--device", "cpu")
    quench.convert(model, tmp_path / "card", "--method", "rtn", *CARD, env=cards("2G"))
    weights = "model.safetensors"
    assert digests(tmp_path / "card")[weights] == digests(tmp_path / "cpu")[weights]

    wanted = evaluate(tmp_path / "cpu", model)
    found = evaluate(tmp_path / "cpu", model, "cuda:0", cards("2G"))
    assert cards.report()[0]["calls"]["score_kernel"] > 0
    assert found["kl_mean"] == pytest.approx(wanted["kl_mean"], rel=0.05)
    assert found["perplexity"] == pytest.approx(wanted["perplexity"], rel=0.005)


@pytest.mark.long
def test_a_whole_job_has_no_race_or_stray_access(quench, cards, job, tmp_path):
    """The checked kernels give the same bytes, though they run in another order."""
    model, *options = *job("moe"), "--method", "best", *CARD
    quench.convert(model, tmp_path / "plain", *options, env=cards("2G"))
    quench.convert(model, tmp_path / "out", *options, env=cards("2G", module="kernels-checked.so"))
    assert digests(tmp_path / "out") == digests(tmp_path / "plain")


@pytest.mark.parametrize(
    ("fault", "code", "reason"),
    [("crowded_at", STOPPED, "another program"), long("lost_at", FAILED, "ECC")],
)
def test_the_cpu_finishes_what_a_card_could_not(
    quench, cards, job, evaluate, tmp_path, fault, code, reason
):
    model, *options = *job(), "--method", "gptq", *CARD
    for attempt in ("proven", "whole"):  # the first may include the card's check
        quench.convert(model, tmp_path / attempt, *options, env=cards("2G"))
    late = cards.report()[0]["launches"] * 3 // 4

    env = {**cards("2G", **{fault: late}), "QUENCH_COMMIT_SECONDS": "0"}
    done = quench("run", model, "-o", tmp_path / "out", "--no-reuse", *options, env=env, code=code)
    assert reason in " ".join(done.stderr.split())
    assert quench.json("show", 3)["layers_done"] == 1

    assert quench.json("resume", 3, "--device", "cpu")["status"] == "done"
    quench("verify", tmp_path / "out")
    whole, resumed = (evaluate(tmp_path / name, model)["kl_mean"] for name in ("whole", "out"))
    assert resumed == pytest.approx(whole, rel=NOISE)


def test_the_cpu_loads_no_cuda_library(quench, cards, job, tmp_path):
    model, *options = *job(), "--method", "gptq"

    def loaded(device):
        env = {**cards("2G"), "LD_DEBUG": "libs"}
        command = ["run", model, "-o", tmp_path / device, "--no-reuse", "--device", device]
        log = quench(*command, *options, env=env).stderr
        return [name in log for name in ("libcuda", "libcublas", "libcusolver")]

    assert loaded("cpu") == [False] * 3
    assert loaded("auto") == [True] * 3


def test_a_faulty_card_is_refused(quench, cards, job, tmp_path):
    model, *_ = job()
    env = {**cards("2G", wrong="norm_kernel"), "XDG_CACHE_HOME": str(tmp_path / "fresh")}
    for _ in range(2):  # a refusal is never remembered as a pass
        command = ["run", model, "-o", tmp_path / "out", "--method", "rtn", "--no-reuse", *CARD]
        message = " ".join(quench(*command, env=env, code=FAILED).stderr.split())
        assert "is refused: its 'norm' gives wrong results" in message
    assert not (tmp_path / "out").exists()


def test_a_pass_is_remembered_for_the_card_and_its_driver(quench, cards, job, tmp_path):
    model, *_ = job()

    def run(name, code=0, **settings):
        command = ["run", model, "-o", tmp_path / name, "--method", "rtn", "--no-reuse", *CARD]
        quench(*command, env=cards("2G", **settings), code=code)

    run("first")
    run("unchecked", wrong="norm_kernel")  # rounding alone never meets the fault
    run("new-driver", FAILED, wrong="norm_kernel", driver=99000)
