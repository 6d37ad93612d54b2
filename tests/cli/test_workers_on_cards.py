"""Teams on emulated cards. The stand-in ends a process that uses one card's memory on another."""

import shutil
import statistics

import numpy as np
import pytest

from support import MIB, ranks, synthetic, teams
from support.checkpoint import Checkpoint, digests

long = pytest.mark.long
FOUR, TWO = "cuda:0,cuda:1,cuda:2,cuda:3", "cuda:0,cuda:1"
CPU = ["--device", "cpu", "--threads", 1]


@pytest.fixture
def moe(synthetic_model, tmp_path):
    return [synthetic_model("glm4_moe"), *teams.uneven_rows(tmp_path / "rows.jsonl", 8)]


@pytest.fixture
def small(synthetic_model, calibration):
    shape = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 4}
    return [synthetic_model("glm4_moe", **shape), *calibration(4, 64)]


@pytest.mark.parametrize(
    "options",
    [
        "--method gptq",
        "--method qqq --format qqq",
        pytest.param("--method best --emit-adapter 4", marks=long),
        pytest.param("--method imatrix", marks=long),
    ],
)
def test_four_cards_match_the_cpu(quench, cards, moe, tmp_path, options):
    job, env = [*moe, *options.split()], cards(*["8G"] * 4)
    report = quench.convert(job[0], tmp_path / "cards", *job[1:], "--device", FOUR, env=env)
    used = {f"cuda:{card['card']}": card for card in cards.report()}
    plan = quench.json("plan", *job, "--device", FOUR, env=env)
    assert [card["device"] for card in plan["cards"]] == FOUR.split(",")
    for card in plan["cards"]:
        assert 0 < used[card["device"]]["peak_bytes"] <= card["vram_peak_bytes"]
        assert used[card["device"]]["leaked_bytes"] == 0

    teams.assert_like(report, quench.convert(job[0], tmp_path / "cpu", *job[1:], *CPU))
    ours, theirs = (teams.divergence(quench, tmp_path / name, job[0]) for name in ("cards", "cpu"))
    assert ours == pytest.approx(theirs, rel=0.15)


def test_experts_of_unequal_popularity_are_balanced(
    quench, cards, synthetic_model, calibration, tmp_path
):
    """Four experts get every token. Routed experts make over four fifths of all the flops."""
    shape = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 16}
    shape |= {"num_experts_per_tok": 6, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = shutil.copytree(synthetic_model("glm4_moe", **shape), tmp_path / "model")
    favour = np.zeros(16)
    favour[[0, 1, 4, 8]] = 1
    Checkpoint(model)["model.layers.0.mlp.gate.e_score_correction_bias"] = favour
    job = [*calibration(16, 128), "--ignore", "re:.*(self_attn|shared_experts)", "--device", FOUR]
    job += ["--serve", "ktransformers"]
    quench("doctor", env=cards(*["8G"] * 4))  # the cards' check is work too
    report = quench.convert(model, tmp_path / "out", *job, env=cards(*["8G"] * 4))
    tokens = sorted(module["tokens"] for module in report["modules"])
    assert tokens[-1] > 3 * statistics.median(tokens)
    flops = [card["flops"] for card in cards.report()]
    assert len(flops) == 4
    assert max(flops) <= (1 + 0.15 * 0.8) * min(flops)


def test_a_budget_changes_batches_and_not_bytes(quench, cards, small, tmp_path):
    """The stand-in's last bits depend on the size of a batched call, and the errors show them."""
    reports = []

    def sweeps(name, *budget):
        job = [*small, "--device", "cuda:0", *budget]
        peak = quench.json("plan", *job, env=cards("8G"))["vram_peak_bytes"]
        reports.append(quench.convert(job[0], tmp_path / name, *job[1:], env=cards("8G")))
        (card,) = cards.report()
        assert card["peak_bytes"] <= peak and card["calls"]["cusolverDnSpotrfBatched"] > 0
        return sum(count for kernel, count in card["calls"].items() if "sweep" in kernel)

    quench("doctor", env=cards("8G"))
    refusal = quench.json(
        "run", *small, "--max-vram", "1M", "-o", tmp_path / "o", env=cards("8G"), code=3
    )
    least = refusal["error"].split("--max-vram ")[1].split(".")[0]
    assert sweeps("roomy") < sweeps("tight", "--max-vram", least)
    assert digests(tmp_path / "roomy") == digests(tmp_path / "tight")
    assert reports[0]["modules"] == reports[1]["modules"]


@pytest.mark.parametrize(
    ("method", "device"), [("gptq", TWO), pytest.param("best", "cuda:0,cuda:1,cuda:2", marks=long)]
)
def test_every_way_between_cards_gives_the_same_sums(
    quench, cards, synthetic_model, calibration, tmp_path, method, device
):
    model = synthetic_model("llama", **synthetic.SMALLEST | {"num_hidden_layers": 1})
    job = [*calibration(3, 32), "--group-size", 32, "--method", method, "--device", device]

    def run(name, variables=(), **settings):
        env = cards(*["8G"] * 3, **settings) | dict(variables)
        report = quench.convert(model, tmp_path / name, *job, "--profile", env=env)
        rows = {row["operation"]: row["calls"] for row in report["profile"][0]["operations"]}
        results.append((digests(tmp_path / name), report["modules"]))
        return rows.get("peer_copy", 0), cards.report()[0]["from_peers"]

    results, trials = [], device.count(",")
    copies, direct = run("direct")
    assert copies > trials and direct > 0
    assert run("staged", no_peer_access=1) == (copies, 0)
    assert run("lossy", faulty_card=1, loses_peer_copies=1)[0] == trials
    assert run("declined", {"QUENCH_NO_PEER_COPIES": "1"}) == (0, 0)
    assert results[1:] == results[:-1]


@long
def test_a_card_that_fails_around_a_sum_stops_both_cleanly(
    quench, cards, synthetic_model, calibration, tmp_path
):
    model = synthetic_model("llama", **synthetic.SMALLEST | {"num_hidden_layers": 1})
    job = [*calibration(2, 32), "--group-size", 32, "--device", TWO]
    quench("doctor", env=cards("8G", "8G"))
    for launch in range(1, 40):  # past the second Hessian's sum
        env = cards("8G", "8G", faulty_card=1, crowded_at=launch)
        quench.convert(model, tmp_path / str(launch), *job, env=env, code=4)


@pytest.mark.parametrize(
    ("crowded_at", "way_out"), [(0, ["--device", "cuda:0"]), (150, ["--device", "cpu"])]
)
def test_a_card_out_of_memory_stops_resumably(quench, cards, small, tmp_path, crowded_at, way_out):
    quench("doctor", env=cards("8G", "8G"))
    crowded = cards("8G", "8G", faulty_card=1, crowded_at=crowded_at)
    failure = quench.convert(
        small[0], tmp_path / "out", *small[1:], "--device", TWO, env=crowded, code=4
    )
    assert (failure["status"], "cuda:1" in failure["error"]) == ("interrupted", True)
    report = quench.json("resume", *way_out, env=cards("8G", "8G"))
    teams.assert_like(report, quench.convert(small[0], tmp_path / "cpu", *small[1:], *CPU))


def test_auto_takes_every_card_and_what_is_free_on_it(quench, cards, small):
    plan = quench.json("plan", *small, env=cards("8G", "8G", faulty_card=1, taken="6G"))
    assert (plan["device"], plan["worker_count"]) == (TWO, 2)
    roomy, crowded = (card["vram_budget"] for card in plan["cards"])
    assert (roomy - crowded, plan["vram_budget"]) == (6144 * MIB, crowded)


@pytest.mark.parametrize(("count", "device"), [(3, "cuda:1,cuda:2"), (1, "cpu")])
def test_auto_leaves_out_an_old_card(quench, cards, small, count, device):
    env = cards(*["8G"] * count, old_card=0)
    assert quench.json("plan", *small, env=env)["device"] == device
    assert "cuda:0 is left out" in quench("plan", *small, env=env).stdout


def test_a_missing_card_is_planned_for_but_refused(quench, cards, small, tmp_path):
    job, env = [*small, "--device", "cuda:0,cuda:2"], cards("8G", "8G")
    assert "no cuda:2" in quench("plan", *job, env=env).stdout
    assert "no cuda:2" in quench("run", *job, "-o", tmp_path / "out", env=env, code=2).stderr


def test_ranks_take_a_card_each(quench, cards, small, tmp_path):
    launcher = ranks.launcher(2)
    quench.convert(
        small[0], tmp_path / "ranks", *small[1:], env=cards("8G", "8G"), launcher=launcher
    )
    assert sorted(card["card"] for card in cards.report() if card["launches"]) == [0, 1]
    quench.convert(small[0], tmp_path / "threads", *small[1:], env=cards("8G", "8G"))
    assert digests(tmp_path / "ranks") == digests(tmp_path / "threads")


def test_eval_runs_on_the_card_that_is_named(quench, cards, small, tmp_path):
    quench.convert(small[0], tmp_path / "out", *small[1:], *CPU)
    scored = [quench, tmp_path / "out", small[0]]
    on_card = teams.divergence(*scored, "--device", "cuda:1", env=cards("8G", "8G"))
    assert [card["card"] for card in cards.report() if card["launches"]] == [1]
    assert on_card == pytest.approx(teams.divergence(*scored, *CPU), rel=0.1)


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_glm_4_6_fits_one_card_of_8_gb(quench, shared, method):
    plan = quench.json(
        *("plan", shared / "configs" / "GLM-4.6", "--method", method),
        *("--samples", 512, "--seq-len", 2048),
        *("--device", "cuda:0", "--max-vram", "8GB", "--max-ram", "16GB"),
    )
    assert plan["fits"]
    assert plan["hessian_peak_bytes"] < plan["cards"][0]["vram_peak_bytes"] <= 8e9
    assert plan["ram_peak_bytes"] <= 16e9
