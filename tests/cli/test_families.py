"""Linear attention, three sublayers, shared keys and experts beside an MLP, through the engine."""

import re
import signal

import pytest

from support import MIB, faults, plans, released, teams, tiny, tokens
from support.checkpoint import digests
from support.program import Quench, tool

# Between them these have every kind of block, and of state that passes between layers.
QUICK = ("qwen3_5_moe", "gemma4", "gemma4_moe")
families = pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.long)
        for name in (*tiny.RECENT, *tiny.NEWEST, *released.FAMILIES)
    ],
)
FOUR_STREAMS = ("deepseek_v4", "deepseek_v41", "glm5_next", "qwen4_exp")


@pytest.fixture
def quench(tmp_path):
    """Without the serving check, since no one server takes every family."""
    return Quench(tmp_path / "runs.db", tool("quench-unchecked"))


@pytest.fixture
def job(any_model, family, tmp_path):
    """The model, and more tokens than go through a layer at once."""
    rows = tokens.random_rows(24, 128)
    return [any_model(family), *tokens.options(tmp_path / "rows.jsonl", rows), "--unverified"]


def convert(quench, job, output, *options, **how):
    return quench.convert(job[0], output, *job[1:], *options, **how)


@families
def test_calibration_lowers_held_out_divergence(quench, job, tmp_path):
    found = {}
    for method in ("rtn", "imatrix", "best"):
        convert(quench, job, tmp_path / method, "--method", method)
        found[method] = teams.divergence(quench, tmp_path / method, job[0])
    assert found["imatrix"] < found["rtn"]
    assert found["best"] < 0.85 * found["rtn"]


@pytest.mark.long
@pytest.mark.parametrize("family", [*FOUR_STREAMS, "kimi_k3"])
def test_best_beats_gptq_with_several_streams(quench, job, tmp_path):
    found = {}
    for method in ("gptq", "best"):
        convert(quench, job, tmp_path / method, "--method", method, "--bits", 3)
        found[method] = teams.divergence(quench, tmp_path / method, job[0])
    assert found["best"] < 0.85 * found["gptq"]


@families
def test_the_probe_predicts_the_divergence(quench, job, tiny_model, family, tmp_path):
    if family == "deepseek_v32":  # errors flip a random indexer's choices, which is not linear
        job[0] = tiny_model(family, index_topk=128)
    predicted = quench.json("probe", *job, "--method", "rtn")["predicted_kl"]
    convert(quench, job, tmp_path / "out", "--method", "rtn")
    assert 0.5 < predicted / teams.divergence(quench, tmp_path / "out", job[0]) < 2


def kept_in_layers(quench, *job):
    modules = quench.json("plan", *job, "--modules")["modules"]
    return {
        each["name"] for each in modules if each["action"] == "keep" and "layers" in each["name"]
    }


@pytest.mark.long
@families
def test_a_fit_keeps_its_size(quench, job, tiny_model, family, tmp_path):
    if family == "glm5_next":  # as above
        job[0] = tiny_model(family, index_topk=128)
    recipe = tmp_path / "fitted.yaml"
    fit = ["fit", *job, "--method", "rtn", "-o", recipe, "--size"]
    least, most = map(quench.json(*fit, "1K", code=3).get, ("least_bytes", "most_bytes"))
    fitted = quench.json(*fit, size := least + min(least, most - least) // 4)
    assert not re.search("index|hyper_connection_mixer", recipe.read_text())  # the probe is blind
    usual, chosen = (kept_in_layers(quench, *job, *more) for more in ([], ["--recipe", recipe]))
    assert chosen == usual
    convert(quench, job, tmp_path / "out", "--recipe", recipe)
    assert 0.8 * size < quench.json("plan", *job, "--recipe", recipe)["output_bytes"] <= size
    assert teams.divergence(quench, tmp_path / "out", job[0]) < 3 * fitted["predicted_kl"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"time_step_limit": [0.001, 1e308]}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("minimax_m3_vl", {"sparse_attention_config": {"sparse_init_block": 1}}),
        ("mimo_v2_flash", {"add_full_attention_sink_bias": True}),
    ],
)
def test_keys_that_servers_obey_are_not_ignored(quench, tmp_path, family, changes):
    assert not quench.json("inspect", plans.config_only(tmp_path, family))["no_forward"]
    report = quench.json("inspect", plans.config_only(tmp_path, family, **changes))
    assert f"this config's {next(iter(changes))}" in report["no_forward"]


@families
def test_the_least_budget_and_a_kill_change_no_byte(quench, job, tmp_path):
    log = tmp_path / "calls.log"
    convert(quench, job, tmp_path / "loose", env=faults.logged(faults.WEIGHT_WRITES, log))
    tight = ["--max-ram", quench.json("plan", *job)["min_ram_bytes"]]
    plan = quench.json("plan", *job, *tight)
    _, peak = quench.measure("run", *job, *tight, "-o", tmp_path / "tight", "--no-reuse")
    assert plan["scratch_bytes"] > 0
    assert peak <= plan["ram_peak_bytes"] <= 1.1 * peak + 32 * MIB
    assert digests(tmp_path / "tight") == digests(tmp_path / "loose")

    writes = len(log.read_text().splitlines())
    for share in (0.3, 0.5, 0.7):
        output = tmp_path / f"killed-{share}"
        kill = faults.signal_at(faults.WEIGHT_WRITES, int(share * writes), signal.SIGKILL)
        quench("run", *job, "-o", output, "--no-reuse", env=kill, code=-signal.SIGKILL)
        quench("resume")
        assert digests(output) == digests(tmp_path / "loose")


@families
def test_a_team_agrees_with_one_worker(quench, job, tmp_path):
    convert(quench, job, tmp_path / "alone")
    convert(quench, job, tmp_path / "team", "--device", "cpu,cpu")
    alone, team = (teams.divergence(quench, tmp_path / name, job[0]) for name in ("alone", "team"))
    assert team == pytest.approx(alone, rel=0.15)
