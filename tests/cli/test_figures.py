"""No figure misleads: each is of the text, the recipe and the measure that it claims."""

import csv
import gzip
import re
import shutil

import pytest

from support import plans, synthetic, texts
from support.program import Quench

SHORT = ("--samples", 4, "--seq-len", 64)
RTN = ("--method", "rtn")


@pytest.fixture(scope="module")
def model(synthetic_model):
    return synthetic_model("llama", hidden_size=256, head_dim=64, tie_word_embeddings=True)


def test_nothing_fits_on_a_disk_that_is_too_small(quench, tmp_path):
    giant = plans.too_large_for_the_disk(tmp_path)
    text = quench("plan", giant, *RTN, cwd=tmp_path).stdout
    assert "The disk is too small" in text and "It fits" not in text
    plan = quench.json("plan", giant, *RTN, "-o", tmp_path / "out")
    assert (plan["fits"], plan["disk_fits"]) == (False, False)


def test_output_and_scratch_on_one_disk_add_up(quench, tmp_path):
    def plan(layers, samples):
        shape = {"hidden_size": 4096, "intermediate_size": 4096, "num_hidden_layers": layers}
        model = plans.config_only(tmp_path, **shape)
        job = ("--method", "gptq", "--samples", samples, "--max-ram", "4G", "--device", "cpu")
        return quench.json("plan", model, *job, "-o", tmp_path / "out", "--scratch", tmp_path)

    unit, free = plan(1, 1000), shutil.disk_usage(tmp_path).free
    samples = int(1000 * free / unit["disk_bytes"])
    both = plan(1, int(1.05 * samples))
    assert both["disk_bytes"] > free > max(both["scratch_bytes"], both["output_bytes"])
    assert both["disk_bytes"] - both["scratch_bytes"] < free and not both["disk_fits"]


def test_a_refused_plan_has_no_figures(quench, tmp_path):
    job = (plans.with_unknown_architecture(synthetic.write(tmp_path / "m")), "--format", "gguf")
    text = quench("plan", *job, code=2).stdout
    assert "It cannot run" in text and not re.search(r"fits|\b0 B|disk", text)
    plan = quench.json("plan", *job, code=2)
    assert (plan["fits"], plan["output_bytes"]) == (False, None)
    assert re.search(r"calibration +not possible: ", quench("inspect", job[0]).stdout)


def sources(folder):
    chats = texts.write_jsonl(folder / "chats.jsonl", [{"messages": m} for m in texts.MESSAGES])
    (folder / "prose.txt").write_text("\n".join(texts.sentences(10)))
    rows = texts.jsonl({"text": text} for text in texts.sentences(6))
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    return {
        "chats": ["--calib", chats, "--chat-format", "chatml"],
        "two files": ["--calib", folder / "prose.txt", "--calib", folder / "rows.jsonl.gz"],
    }


@pytest.mark.parametrize("kind", ["chats", "two files"])
def test_a_plan_is_for_the_tokens_that_the_text_has(quench, model, tmp_path, kind):
    job = ("--method", "gptq", *sources(tmp_path)[kind])
    plan = quench.json("plan", model, *job)
    assert plan["token_basis"] == "counted" and plan["calibration_tokens"] < 5000
    # The budget is too small for samples of --seq-len tokens, which the text does not have.
    run = quench.convert(model, tmp_path / "out", *job, "--max-ram", plan["ram_peak_bytes"])
    assert run["calibration_tokens"] == plan["calibration_tokens"]
    assert run["predicted_ram_bytes"] == plan["ram_peak_bytes"]


def test_a_plan_says_how_it_knows_the_tokens(quench, model, tmp_path):
    def tokens(model, *options):
        plan = quench.json("plan", model, *options)
        return plan["token_basis"], plan["calibration_tokens"], plan["seconds"]

    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*"))
    short = ("--calib", tmp_path / "short.txt")
    short[1].write_text("A line of text.\n" * 4000)
    counted, guessed = tokens(model, *short), tokens(bare, *short)
    unread = tokens(model, "--calib", "hf:a/b:train")
    assert (counted[0], guessed[0], unread[:2]) == ("counted", "estimated", ("at most", 128 * 2048))
    assert guessed[1] == pytest.approx(counted[1] / 4, abs=1)  # this tokenizer's tokens are bytes
    assert guessed[2] < counted[2] < unread[2]
    many = texts.write_jsonl(tmp_path / "many.jsonl", [{"text": "ten bytes."}] * 60_000)
    assert tokens(model, "--calib", many)[:2] == ("estimated", 128 * 10)
    assert "would fail" in quench("plan", model, "--calib", tmp_path / "missing.txt").stderr


def test_a_tied_head_has_the_scheme_of_its_weights(quench, model):
    modules = plans.make(quench, model, "--format", "gguf", *RTN)["modules"]
    assert modules[-1]["tied_scheme"] == modules[0]["scheme"] == "Q6_K"
    assert plans.make(quench, model, *RTN)["modules"][-1]["tied_scheme"] is None


@pytest.fixture(scope="module")
def history(synthetic_model, tmp_path_factory):
    """Runs: 1 data-free, 2 by GPTQ, 3 an importance matrix, 4 by that, 5 by its own, 6 queued."""
    folder, model = (
        tmp_path_factory.mktemp("history"),
        synthetic_model(hidden_size=256, head_dim=64),
    )
    quench = Quench(folder / "runs.db")

    def run(name, *options):
        quench("run", model, "-o", folder / f"{name}.gguf", "--format", "gguf", *options)

    run("rtn", *RTN)
    run("gptq", "--method", "gptq", *SHORT)
    quench("imatrix", model, "-o", folder / "imatrix.gguf", *SHORT)
    run("by-file", "--imatrix", folder / "imatrix.gguf")
    run("by-text", "--method", "imatrix", *SHORT, "--set", "*.down_proj=Q8_0")
    run("queued", *RTN, "--queue")
    return quench


@pytest.mark.parametrize("other", [1, 5])
def test_errors_of_weights_and_of_outputs_stay_apart(history, other):
    report = history.json("compare", other, 2)
    assert [run["error_kind"] for run in report["runs"]] == ["weight", "output"]
    assert any("one on outputs" in warning for warning in report["warnings"])
    text = history("compare", other, 2).stdout
    assert re.search(r"mean output error +- +\d", text)
    assert re.search(r"mean weight error +[\d.e-]+ +-", text)
    assert "embed_tokens" in text and "q_proj" not in text  # only that is of weights in both
    errors = [m["error"] for m in history.json("show", 2)["modules"] if m["error_kind"] == "output"]
    shown = re.search(r"mean output error (\S+)", history("show", 2).stdout)[1]
    assert float(shown) == pytest.approx(sum(errors) / len(errors), rel=1e-3)


def test_runs_without_errors_are_not_ranked(history):
    for pair in ((1, 6), (6, 1), (1, 3)):
        assert "worsened" not in history("compare", *pair).stdout


def test_only_options_that_a_run_used_are_compared(history, tmp_path):
    report = history.json("compare", 2, 4, 1, 5, "--export", tmp_path / "c.csv")
    rows = {row["key"]: row["values"] for row in report["differences"]}
    assert (rows["samples"], rows["seq-len"]) == (["4", "-", "-", "4"], ["64", "-", "-", "64"])
    with (tmp_path / "c.csv").open() as table:
        cells = {row[1]: row[3:] for row in csv.reader(table)}
    assert cells["samples"] == ["4", "", "", "4"]
    assert cells["rule *.down_proj"] == ["", "", "", "Q8_0"]


def test_a_mix_is_not_named_after_its_base(history):
    runs = {run["id"]: run for run in history.json("runs")}
    assert [runs[id]["scheme_label"] for id in (1, 5)] == ["Q4_K_M", "mixed"]
    assert runs[5]["scheme"] == "Q4_K_M" and "imatrix mixed" in history("runs").stdout


def test_every_text_keeps_its_evaluation(history, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("\n".join(texts.sentences(10)))
    output = history.database.parent / "rtn.gguf"
    before = output.read_bytes()
    first, _, second = (
        history.json("eval", 1, *SHORT, *text)
        for text in ([], ["--text", other], ["--text", other])
    )
    shown = history.json("show", 1)
    assert shown["evaluations"] == [second, first] and shown["evaluation"] == second
    assert re.search(r"other.txt, 4 x 64.*bundled text, 4 x 64", history("show", 1).stdout, re.S)
    assert output.read_bytes() == before and b"not measured" not in before

    # The text that both have decides, though run 1 was last measured on another.
    theirs = history.json("eval", 2, *SHORT)
    report = history.json("compare", 1, 2)
    assert [run["evaluation"] for run in report["runs"]] == [first, theirs]
    assert not any("evaluated on different" in warning for warning in report["warnings"])
    assert re.search(r"on other.txt.*\n +perplexity +[\d.]+ +-\n", history("compare", 1, 2).stdout)
    # Alone on its text, a run neither joins the front nor pushes another off it.
    history("eval", 4, *SHORT, "--seq-len", 32)
    fronts = [run["on_front"] for run in history.json("compare", 1, 2, 4)["runs"]]
    assert fronts == [*(run["on_front"] for run in report["runs"]), False]
