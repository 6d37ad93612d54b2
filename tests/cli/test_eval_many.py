"""Several outputs on several texts, in one evaluation."""

import shutil

import numpy as np
import pytest

from support import checkpoint, program, tokens

FIGURES = ("kl_mean", "kl_p999", "kl_max", "perplexity", "perplexity_error", "fingerprint")
ROWS = tokens.random_rows(8, 48, seed=5)


def figures(result):
    return {name: result[name] for name in FIGURES}


@pytest.fixture
def model(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture
def outputs(quench, model, tmp_path):
    schemes = ("W4A16", "W8A16", "W2A16")
    for scheme in schemes:
        quench.convert(model, tmp_path / scheme, "--method", "rtn", "--scheme", scheme)
    return [tmp_path / scheme for scheme in schemes]


@pytest.fixture
def text(tmp_path):
    return tokens.options(tmp_path / "one.jsonl", ROWS, "--text")


def test_together_gives_the_figures_of_each_alone(quench, model, outputs, text, tmp_path):
    rival = shutil.copytree(outputs[0], tmp_path / "rival")
    other = tokens.write_rows(tmp_path / "two.jsonl", tokens.random_rows(8, 48, seed=6))
    results = quench.json("eval", rival, 1, 2, 3, *text, "--text", other)
    assert [each["run"] for each in results] == [4, 1, 2, 3] * 2
    assert [each["text"][:9] for each in results] == ["one.jsonl"] * 4 + ["two.jsonl"] * 4
    kept = quench.json("show", 4)
    assert (kept["method"], kept["format"]) == ("external", "compressed-tensors")
    assert kept["bits_per_weight"] == pytest.approx(quench.json("show", 1)["bits_per_weight"], 0.05)
    assert list(map(figures, kept["evaluations"])) == [figures(results[4]), figures(results[0])]
    assert figures(quench.json("eval", 3, *text)) == figures(results[3])

    least = quench("eval", 1, 2, 3, *text, "--max-ram", "1M", code=3).stderr.split()[-1]
    tight = quench.json("eval", 1, 2, 3, *text, "--max-ram", least)
    assert list(map(figures, tight)) == list(map(figures, results[1:4]))

    verdicts = [each["kl_against_first"] for each in results[1:4]]
    assert [each["beyond_noise"] for each in verdicts] == [False, True, True]
    assert verdicts[1]["difference"] < 0 < verdicts[2]["difference"]
    assert quench.json("compare", 4, 2)["runs"][1]["kl_against_first"][0] == verdicts[1]
    table = quench("compare", 4, 1, 2, 3).stdout
    assert all(words in table for words in ("within noise", "better", "worse", "KL maximum"))


def test_tail_errors_and_pairing_follow_from_the_logits(quench, model, outputs, text):
    def log_probabilities(quantized=None):
        logits = program.logits(model, ROWS, quantized).astype(float).reshape(8, 48, -1)[:, :-1]
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    original, four, eight = log_probabilities(), *map(log_probabilities, outputs[:2])
    kl = [(np.exp(original) * (original - each)).sum(-1) for each in (four, eight)]
    losses = -np.take_along_axis(four, np.array(ROWS)[:, 1:, None], -1)
    first, second = quench.json("eval", 1, 2, *text, "--tokens")
    assert first["kl_max"] == pytest.approx(kl[0].max(), 1e-2)
    assert first["kl_p999"] == pytest.approx(np.quantile(kl[0], 0.999), 1e-2)
    error = np.exp(losses.mean()) * losses.std(ddof=1) / losses.size**0.5
    assert first["perplexity_error"] == pytest.approx(error, 1e-3)

    sample, row = np.unravel_index(kl[0].argmax(), kl[0].shape)
    assert (first["worst_tokens"][0]["sample"], first["worst_tokens"][0]["position"]) == (
        sample,
        row + 1,
    )
    assert [each["kl"] for each in first["worst_tokens"]] == pytest.approx(
        np.sort(kl[0], None)[:-9:-1], 1e-2
    )

    gaps = (kl[1] - kl[0]).ravel()
    means = [part.mean() for part in np.split(gaps, gaps.size * np.arange(1, 24) // 24)]
    margin = 2.0687 * np.std(means, ddof=1) / 24**0.5  # Student's t for 23 degrees of freedom
    assert second["kl_against_first"]["margin"] == pytest.approx(margin, 1e-2)


def test_worst_tokens_come_in_their_context(quench, tmp_path):
    quench("sample-model", tmp_path / "model")
    quench.convert(tmp_path / "model", tmp_path / "out", "--method", "rtn")
    words = "Ein Fluß floß\ndurch das Tal. " * 40
    (tmp_path / "text.txt").write_text(words)
    options = ("--text", tmp_path / "text.txt", "--seq-len", 128)
    worst = quench.json("eval", 1, *options, "--tokens")["worst_tokens"]
    assert len(worst) == 8 and quench.json("show", 1)["worst_tokens"] == [worst]
    whole = [each for each in worst if "\\x" not in each["context"] + each["token"]]
    assert whole and all(each["context"] + each["token"] in words for each in whole)
    shown = quench("show", 1).stdout
    assert (whole[0]["context"] + f"[{whole[0]['token']}]").replace("\n", "\\n") in shown
    assert "Tal" not in quench("runs", "--json").stdout


def test_a_bad_output_is_named(quench, synthetic_model, outputs, text, tmp_path):
    assert "twice" in quench("eval", 1, outputs[0], *text, code=2).stderr
    assert "nowhere" in quench("eval", 1, tmp_path / "nowhere", *text, code=2).stderr
    quench.convert(synthetic_model("llama", seed=7), tmp_path / "other", "--method", "rtn")
    assert "runs 1 and 4" in quench("eval", 1, 4, *text, code=2).stderr

    broken = shutil.copytree(outputs[0], tmp_path / "broken")
    checkpoint.Checkpoint(broken)["model.layers.0.mlp.down_proj.weight_scale"] = np.nan
    assert "broken gives NaN" in quench("eval", broken, 2, *text, code=2).stderr
    assert quench.json("show", 2)["evaluation"]["tokens"] == 8 * 47
