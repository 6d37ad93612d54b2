"""The plan's figures against what the kernel measures, and budgets as promises."""

import os
import re

import pytest

from support import MIB, plans
from support.checkpoint import Checkpoint

# Each is large enough in one way for a wrong term to exceed the 32 MiB of slack.
JOBS = {
    "many-tokens": ("llama", {"hidden_size": 1024, "num_hidden_layers": 1}, (96, 256)),
    "wide-hessian": ("llama", {"intermediate_size": 4096, "num_hidden_layers": 1}, (8, 256)),
    "experts": ("glm4_moe", {"hidden_size": 768, "n_routed_experts": 16}, (32, 256)),
    "large-vocabulary": ("llama", {"vocab_size": 200_000}, (4, 64)),
}
long = pytest.mark.long


@pytest.fixture
def measure(quench, tmp_path_factory):
    """measure(model, *options): the plan and the measured peak, checked against each other."""

    def run(*job):
        output = tmp_path_factory.mktemp("measured") / "out"
        plan = quench.json("plan", *job)
        report, peak = quench.measure("run", *job, "-o", output, "--no-reuse")
        assert peak <= plan["ram_peak_bytes"] <= 1.1 * peak + 32 * MIB
        assert report["ram_peak_bytes"] == pytest.approx(peak, abs=4 * MIB)
        written = Checkpoint(output)
        assert plan["output_bytes"] == written.data_bytes
        assert plan["tensor_count"] == len(written.entries)
        return plan, peak

    return run


def assert_every_budget_holds(measure, job, steps):
    loose, _ = measure(*job, "--max-ram", "16G")
    least, most = loose["min_ram_bytes"], loose["ram_peak_bytes"]
    for step in range(steps):
        budget = least + (most - least) * step // steps
        plan, _ = measure(*job, "--max-ram", budget)
        assert plan["ram_peak_bytes"] <= budget


@pytest.mark.parametrize("steps", [1, pytest.param(6, marks=long)])
@pytest.mark.parametrize("name", JOBS)
def test_prediction_under_every_budget(measure, synthetic_model, calibration, name, steps):
    family, changes, samples = JOBS[name]
    job = [synthetic_model(family, **changes), *calibration(*samples)]
    assert_every_budget_holds(measure, job, steps)


@pytest.mark.parametrize(
    "options",
    [
        ["--bits", 3, "--asym"],
        ["--format", "dense"],
        ["--set", "lm_head=W8A16", "--threads", 8],
        ["--bits", 2, "--ignore", "*.self_attn.*", "--threads", 1],
    ],
    ids=str,
)
def test_prediction_without_calibration(measure, synthetic_model, options):
    family, changes, _ = JOBS["large-vocabulary"]
    assert_every_budget_holds(
        measure, [synthetic_model(family, **changes), "--method", "rtn", *options], 1
    )


def test_prediction_with_a_real_tokenizer(measure, smollm):
    """The bundled text is tokenized, and only the first layer is solved."""
    rest = r"re:model\.layers\.[1-9]"
    measure(smollm, "--method", "gptq", "--samples", 2, "--seq-len", 64, "--ignore", rest)


@long
def test_prediction_for_smollm(measure, smollm):
    job = [smollm, "--method", "gptq", "--samples", 16, "--seq-len", 512]
    assert_every_budget_holds(measure, job, 2)


@long
def test_granite_in_256_mib(measure, granite):
    job = [
        granite,
        "--serve",
        "vllm",
        "--method",
        "gptq",
        "--samples",
        8,
        "--seq-len",
        512,
        "--max-ram",
        "256M",
    ]
    assert measure(*job)[1] <= 256 * MIB


@pytest.mark.parametrize(
    ("family", "key", "few", "many"),
    [("llama", "num_hidden_layers", 4, 64), ("qwen3_moe", "num_experts", 8, 128)],
)
def test_peak_is_flat(measure, synthetic_model, calibration, family, key, few, many):
    """Keeping the extra weights would take 48 MiB or more, and their Hessians more still."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
    (small_plan, small), (large_plan, large) = (
        measure(synthetic_model(family, **shape, **{key: count}), *calibration(4, 128))
        for count in (few, many)
    )
    assert large <= small + 6 * MIB
    assert large_plan["hessian_peak_bytes"] == small_plan["hessian_peak_bytes"]


@pytest.mark.parametrize("experts", [4, 64])
@pytest.mark.parametrize("widest", ["intermediate_size", "moe_intermediate_size"])
def test_the_worst_layer_decides(quench, tmp_path, widest, experts):
    """It is the dense one at the start, or the one with experts at the end."""

    def least(dense_layers):
        shape = {widest: 4096, "n_routed_experts": experts, "first_k_dense_replace": dense_layers}
        model = plans.config_only(tmp_path, "glm4_moe", num_hidden_layers=2, **shape)
        return quench.json("plan", model, "--method", "gptq", "--device", "cpu")["min_ram_bytes"]

    sparse, mixed, dense = map(least, range(3))
    assert abs(sparse - dense) > 32 * MIB
    assert -MIB < mixed - max(sparse, dense) < 12 * MIB  # routing adds buffers to the whole run


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_ten_times_the_samples_stay_in_the_budget(
    quench, measure, synthetic_model, calibration, family
):
    model = synthetic_model(family, hidden_size=256, num_hidden_layers=1)
    budget = quench.json("plan", model, *calibration(32, 128))["ram_peak_bytes"]
    plan, peak = measure(model, *calibration(320, 128), "--max-ram", budget)
    assert plan["scratch_bytes"] > 0
    assert peak <= budget


def test_too_small_a_budget_is_refused_before_any_work(
    quench, synthetic_model, calibration, tmp_path
):
    job = [synthetic_model("qwen3_moe"), *calibration()]
    least = quench.json("plan", *job)["min_ram_bytes"]
    assert quench.json("plan", *job, "--max-ram", least)["fits"]
    plan = quench.json("plan", *job, "--max-ram", least - 1, code=3)
    assert (plan["fits"], plan["min_ram_bytes"]) == (False, least)

    message = quench("run", *job, "--max-ram", "8M", "-o", tmp_path / "out", code=3).stderr
    assert not list(tmp_path.glob("out*"))
    named = re.findall(r"--max-ram (\d\S*?)[\s,;.]*(?:\s|$)", message)
    assert named, message
    assert quench.json("plan", *job, "--max-ram", named[-1])["ram_peak_bytes"] < least + 2 * MIB


def test_eval_takes_no_more_than_a_run(quench, synthetic_model, calibration, tmp_path):
    """All its logits together would take 400 MB."""
    family, changes, _ = JOBS["large-vocabulary"]
    model, options = synthetic_model(family, **changes), calibration(2, 256)
    quench.convert(model, tmp_path / "out", *options)
    budget = quench.json("plan", model, *options)["ram_peak_bytes"]
    text = ["--text", *options[options.index("--calib") + 1 :]]
    command = ["eval", tmp_path / "out", "--reference", model, *text, "--max-ram", budget]
    report, peak = quench.measure(*command)
    assert report["tokens"] == 2 * 255
    assert peak <= budget


def test_glm_4_6_fits_in_4_gib(quench, shared):
    before = children_seconds()
    plan = quench.json(
        *("plan", shared / "configs" / "GLM-4.6", "--recipe", "experts-only", "--scheme", "W4A16"),
        *("--method", "gptq", "--samples", 512, "--seq-len", 2048),
        *("--max-ram", "4G", "--device", "cpu"),
    )
    assert children_seconds() - before < 1
    assert plan["fits"]
    assert plan["ram_peak_bytes"] <= 4096 * MIB
    assert 5120 * 5120 * 4 <= plan["hessian_peak_bytes"] < 512 * MIB
    assert plan["scratch_bytes"] >= 512 * 2048 * 5120 * 2


def children_seconds():
    """Processor time, which other load on the machine does not change."""
    times = os.times()
    return times.children_user + times.children_system
