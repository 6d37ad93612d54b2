"""Ladders, and the cards that make a repository of them."""

import shlex
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import checkpoint, faults, tokens

SHORT = ("--samples", 10, "--seq-len", 64, "--eval-samples", 2, "--eval-seq-len", 64)
SOURCE_CARD = """\ufeff---\r
license: other\r
license_name: tiny-terms\r
language:\r
- en\r
base_model: /home/someone/checkpoints/last\r
---\r
# The authors' own card\r
"""


@pytest.fixture
def model(synthetic_model, tmp_path):
    folder = shutil.copytree(synthetic_model("llama"), tmp_path / "Tiny-1M-Chat")
    (folder / "README.md").write_bytes(SOURCE_CARD.encode())
    (folder / "LICENSE").write_text("Terms.\n")
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_ladder_ends_in_a_repository(quench, model, tmp_path):
    repo = tmp_path / "my repo"
    command = ["ladder", model, "-o", repo, "--bpw", "1,6", 7, "--scheme", "Q8_0", *SHORT]
    done = quench(*command, "--json", code=3)
    assert "the rung 1 is left out" in done.stderr and done.stderr.count("probing") == 1
    assert [rung["status"] for rung in done.json["rungs"]] == ["left out", "done", "done", "done"]
    runs = quench.json("runs")[::-1]
    tags = [f"{run['bits_per_weight']:.2f}bpw" for run in runs[:2]] + ["Q8_0"]
    files = [f"Tiny-1M-Chat-{tag}.gguf" for tag in tags]
    assert 5.9 < runs[0]["bits_per_weight"] <= 6 < runs[1]["bits_per_weight"] <= 7
    assert names(repo) == ["LICENSE", "README.md", *files, "kl-divergence.svg"]
    assert shlex.split(done.json["upload"]) == ["hf", "upload", "Tiny-1M-Chat-GGUF", str(repo), "."]

    card = (repo / "README.md").read_text()
    assert card.startswith('---\nlicense: "other"\nlicense_name: "tiny-terms"\nlanguage: ["en"]\n')
    assert str(tmp_path) not in card and "someone" not in card and "authors" not in card
    for run, file in zip(runs, files, strict=True):
        assert f"| {run['evaluation']['kl_mean']:.4g} ± " in card
        assert f"(./{file})" in card and f"llama-server -m {file} " in card
        quench("verify", repo / file)
    assert set(tags) <= set(ElementTree.parse(repo / "kl-divergence.svg").getroot().itertext())

    # Again with one more rung: only that is made, and it equals a run on its own.
    again = quench.json(*command[:5], "6,7", *command[7:], "--scheme", "Q4_0")
    assert [rung["run"] for rung in again["rungs"]] == [1, 2, 3, 4]
    assert again["output_count"] == 4
    quench.convert(
        model, tmp_path / "alone.gguf", "--format", "gguf", "--scheme", "Q4_0", *SHORT[:4]
    )
    assert (tmp_path / "alone.gguf").read_bytes() == Path(again["rungs"][3]["output"]).read_bytes()


def test_resume_goes_on_with_the_whole_ladder(quench, model, tmp_path):
    text, repo = tmp_path / "text.txt", tmp_path / "repo"
    text.write_text("".join(f"{number} is a number. " for number in range(200)))
    rungs = ("--scheme", "W4A16,W8A16", "W2A16", "--method", "gptq", "--calib", text)
    stop = faults.signal_at("write *-W4A16*.safetensors", 3, signal.SIGINT)
    quench("ladder", model, "-o", repo, *rungs, *SHORT, env=stop, code=4)
    assert [run["status"] for run in quench.json("runs")] == ["queued", "queued", "interrupted"]

    Path(quench.json("show", 2)["output"]).mkdir()
    with closing(sqlite3.connect(quench.database)) as database, database:
        database.execute("UPDATE samples SET notes = ?", [b"the first rung's tokens\0"])
    done = quench("resume", code=2)
    assert "already exists" in done.stderr and "hf upload" in done.stdout
    assert "the first rung's tokens" in quench.json("show", 3)["warnings"]
    runs = quench.json("runs")
    assert [(run["status"], bool(run["evaluation"])) for run in runs] == [
        ("done", True), ("failed", False), ("done", True)
    ]  # fmt: skip
    assert "--include" in done.stdout and "W8A16" not in (repo / "README.md").read_text()


def test_what_would_fail_later_fails_first(quench, model, tmp_path):
    def refusal(*options, source=model, code=2):
        return quench("ladder", source, "-o", tmp_path / "repo", *options, code=code).stderr

    assert "list the rungs" in refusal()
    assert "'4x'" in refusal("--bpw", "4x")
    assert "least possible size" in refusal("--bpw", 1, code=3)
    assert "nothing.txt" in refusal("--bpw", 6, "--eval-text", "nothing.txt")
    assert "OWNER/NAME" in refusal("--bpw", 6, "--base-model", "/models/base")

    # Each rung alone would fit on the disk, and all of them do not.
    huge = tmp_path / "huge"
    huge.mkdir()
    shutil.copy(model / "config.json", huge)
    rows = int(0.6 * shutil.disk_usage(tmp_path).free / (4 * 16384))
    checkpoint.edit_config(huge, hidden_size=16384, vocab_size=min(rows, 1 << 24))
    options = ("--scheme", "W4A16,W8A16", "--method", "rtn", "--no-eval")
    assert "the ladder needs" in refusal(*options, source=huge, code=3)

    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "README.md").write_text("Mine.\n")
    assert "README.md exists" in refusal("--bpw", 6)
    assert quench.json("runs") == []


def test_a_card_is_written_again_and_keeps_edits(quench, model, tmp_path):
    output, page = tmp_path / "out", tmp_path / "out" / "README.md"
    quench.convert(model, output, "--method", "rtn")
    before = checkpoint.digests(output)
    warnings = quench("card", 1).stderr
    assert "no base model" in warnings and "not every file is evaluated" in warnings
    assert "vllm serve . " in page.read_text() and "Mean KL" not in page.read_text()

    edited = page.read_text().replace("---\n", "---\nquantized_by:\n- me # sic\n", 1)
    page.write_text(edited.replace("<!--", "My preface.\n\n<!--", 1) + "\nMy thanks.\n")
    rival = shutil.copytree(output, tmp_path / "a|b <i>")
    quench(
        "eval", 1, rival, *tokens.options(tmp_path / "t.jsonl", tokens.random_rows(2, 32), "--text")
    )
    assert not quench("card", output, 2, "--base-model", "acme/Tiny", "--license", "mit").stderr
    card = page.read_text()
    assert card.startswith("---\nquantized_by:\n- me # sic\n") and card.endswith(
        "-->\n\nMy thanks.\n"
    )
    assert card.count("My preface.") == card.count("\nlicense: ") == 1 and 'license: "mit"' in card
    assert 'base_model_relation: "quantized"' in card and "Mean KL" in card
    assert r"a\|b \<i\> (not in this repository)" in card
    quench("card", output, 2, "--base-model", "acme/Tiny", "--license", "mit")
    assert page.read_text() == card

    assert before.items() < checkpoint.digests(output).items()
    assert "README" not in quench("verify", output, "--reference", model).stdout
    page.write_text("All my own.\n")
    quench("card", 1, code=2)
    assert page.read_text() == "All my own.\n"
