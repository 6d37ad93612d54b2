"""From a model to a repository, by key."""

import re
import shlex
import shutil

import pytest

import support
from support import llama_cpp, needs

SHORT = ("--samples", 10, "--seq-len", 64, "--threads", 1)


def set_short_evaluation(terminal, samples=2, length=64):
    terminal.enter(f":set eval-samples {samples}")
    terminal.enter(f":set eval-seq-len {length}")


def test_a_ladder_a_rival_and_their_card(terminal, quench, dense, tmp_path):
    terminal.resize(200, 40)
    shutil.copytree(dense, tmp_path / "llama")
    terminal.start("llama", *SHORT)
    set_short_evaluation(terminal)
    terminal.type("B")
    terminal.enter("6 1 Q8_0")
    terminal.expect("writing into")
    terminal.press("C-u")
    terminal.enter("repo")
    terminal.expect("Wrote the card of 2 outputs", "hf upload llama-GGUF")
    terminal.type("L")
    screen = terminal.expect("Rung 2 is left out")
    card = tmp_path / "repo" / "README.md"
    assert card.read_text().count(" ± ") == 2
    command = shlex.split(re.search(r"\$ quench (ladder .*\w)", screen)[1])
    assert [rung["run"] for rung in quench.json(*command, cwd=tmp_path, code=3)["rungs"]] == [
        1,
        None,
        2,
    ]

    shutil.copy(tmp_path / "repo" / "llama-Q8_0.gguf", tmp_path / "theirs.gguf")
    terminal.type("cV")
    terminal.enter("theirs.gguf")
    terminal.expect("3 outputs are evaluated", "3 theirs", r"KL against run 1 .*better .*better")
    (tmp_path / "mine.txt").write_text("A text of my own. " * 20)
    terminal.type("A")
    terminal.enter("mine.txt")
    terminal.expect("On mine.txt", "3 outputs are evaluated")
    assert [len(run["evaluations"]) for run in quench.json("runs")] == [2, 2, 2]
    terminal.press("Left")
    terminal.expect("Where run 1 .* diverges most", r"of my own\..*\[.\]", "the original expects")

    terminal.enter(":set base-model acme/llama")
    terminal.type("W")
    terminal.expect("Write README.md in.*repo")
    terminal.press("Enter")
    terminal.expect("Wrote the card of 2 outputs")
    assert card.read_text().count("theirs.gguf (not in this repository)") == 2
    assert 'base_model: "acme/llama"' in card.read_text()


@pytest.mark.long
def test_a_paused_ladder_goes_on(terminal, quench, synthetic_model, tmp_path):
    terminal.start(
        synthetic_model("llama", num_hidden_layers=12), "--samples", 16, "--seq-len", 256
    )
    set_short_evaluation(terminal)
    terminal.enter(":ladder W4A16 W8A16")
    terminal.press("Enter")
    terminal.expect("Queue +run 2", "running")
    terminal.type("p")
    terminal.expect("Run 1 is paused")
    terminal.type("q")
    terminal.expect("status=")
    terminal.start(until="Resume\\?")
    terminal.type("y")
    terminal.expect("Wrote the card of 2 outputs")
    assert all(run["evaluation"] for run in quench.json("runs"))


@pytest.mark.long
def test_a_ladder_of_smollm(terminal, quench, smollm, tmp_path, monkeypatch):
    monkeypatch.setattr("terminal.PATIENCE_SECONDS", 3600)
    terminal.start(smollm, "--method", "rtn", "--samples", 16, "--seq-len", 128)
    set_short_evaluation(terminal, 4, 128)
    terminal.enter(":ladder 5 6 Q8_0")
    terminal.press("C-u")
    terminal.enter("repo")
    terminal.expect("Wrote the card of 3 outputs")

    card = needs.module("huggingface_hub").ModelCard.load(tmp_path / "repo" / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == (support.SMOLLM, "quantized")
    kl = [float(figure) for figure in re.findall(r"\| (\S+) ± ", card.text)]
    assert len(kl) == 3 and kl[0] > kl[1] > kl[2]
    served = re.findall(r"llama-server -m (\S+)", card.text)
    assert served == sorted(path.name for path in (tmp_path / "repo").glob("*.gguf"))
    for name in served:
        prompt = ("-p", "Monday, Tuesday, Wednesday,", "-n", 4, "--temp", 0, "-t", 1, "-no-cnv")
        assert (
            "Thursday"
            in llama_cpp.call("llama-completion", "-m", tmp_path / "repo" / name, *prompt).stdout
        )
