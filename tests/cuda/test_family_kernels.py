"""Every family runs wholly on a card, and there gives what it gives on the CPU."""

import numpy as np
import pytest

from support import peer, program, released, teams, tiny, tokens

# Lengths that cross the windows and the indexers' budgets, and end off every tile size.
ROWS = [tokens.random_rows(1, length, seed=length)[0] for length in (90, 2, 37)]
CARD = ["--device", "cuda:0"]
# The kernels that a family must reach. Between them, the first two have nearly all.
INDEXER = {"show_all", "group_scores", "show_best"}
OWN_KERNELS = {
    "glm5_next": {"convolve", "delta_rule", "layer_norm", "pool", "hyper_weights", *INDEXER},
    "deepseek_v4": {"pool", "mix", "hyper_weights", *INDEXER},
    "qwen4_exp": {"convolve", "delta_rule", "mix", "agreement", *INDEXER},
    "minimax_m3_vl": INDEXER,
    "nemotron_h": {"convolve", "delta_rule"},
}
QUICK = ("glm5_next", "deepseek_v4")


@pytest.fixture
def quench(unchecked):
    """Without the serving check, since no one server takes every family."""
    return unchecked


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.long)
        for name in (*tiny.DENSE, *tiny.MOE, *tiny.RECENT)
    ],
)
def test_logits_are_the_cpus(quench, tiny_model, cards, family, tmp_path):
    """No further from them than transformers' bf16 logits are from its fp32 ones."""
    model = tiny_model(family)
    calibration = tokens.options(tmp_path / "rows.jsonl", ROWS)
    plan = quench(
        "plan", model, *calibration, "--method", "best", "--unverified", *CARD, env=cards("2G")
    )
    assert "cuda:0" in plan.stdout and "has no kernel for" not in " ".join(plan.stdout.split())

    wanted = program.logits(model, ROWS)
    on_card = {**cards("2G"), "LOGITS_BACKEND": "cuda"}
    program.logits(model, ROWS[1:2], env=on_card)  # the card's check, which calls every kernel
    found = program.logits(model, ROWS, env=on_card)
    assert set(cards.report()[-1]["calls"]) >= {
        f"{name}_kernel" for name in OWN_KERNELS.get(family, ())
    }

    exact, halved = (peer.logits(peer.load(model, *dtype), ROWS) for dtype in ((), ("bfloat16",)))
    ours, theirs = peer.token_errors(found, wanted), peer.token_errors(halved, exact)
    assert np.median(ours) <= np.median(theirs)
    # Rounding sends a few tokens to other experts or keys, and later tokens attend to those. The
    # CPU's variants differ as much from each other.
    assert np.quantile(ours, 0.75) <= np.quantile(theirs, 0.9)


@pytest.mark.long
@pytest.mark.parametrize("family", released.FAMILIES)
def test_logits_of_families_that_transformers_lacks(any_model, cards, family):
    model, on_card = any_model(family), {**cards("2G"), "LOGITS_BACKEND": "cuda"}
    found = program.logits(model, ROWS, env=on_card)
    assert peer.typical_distance(found, program.logits(model, ROWS)) < 0.02


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5", *OWN_KERNELS])
def test_calibration_is_the_cpus(quench, tiny_model, cards, family, tmp_path):
    options = [*tokens.options(tmp_path / "rows", tokens.random_rows(8, 96)), "--unverified"]
    job = tiny_model(family), tmp_path / "card", *options, "--method", "gptq"
    on_card = quench.convert(*job, *CARD, env=cards("2G"))
    alone = quench.convert(job[0], tmp_path / "cpu", *job[2:], "--device", "cpu")
    teams.assert_like(on_card, alone)


@pytest.mark.long
def test_no_published_model_falls_back(quench, cards, shared):
    """With samples long enough for the indexers to choose."""
    folders = sorted(path.parent for path in (shared / "configs").glob("*/config.json"))
    assert len(folders) > 20
    for folder in folders:
        sizes = ["--samples", 8, "--seq-len", 4096, "--max-ram", "64G"]
        done = quench(
            "plan",
            folder,
            "--method",
            "best",
            "--unverified",
            *sizes,
            *CARD,
            env=cards("80G"),
            code=None,
        )
        assert done.code == 0 or "from config.json alone" in done.stderr, done.stderr
        assert "has no kernel for" not in " ".join(done.stdout.split()), folder.name
