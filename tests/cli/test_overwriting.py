"""A path that the user names loses only a file of the kind that is written there."""

import json
import os
import shutil

import pytest

from support import checkpoint
from support.program import Quench

FIT = ("--format", "gguf", "--bpw", 5, "--samples", 2, "--seq-len", 256)
STRANGERS = {
    "notes.md": "# Ideas\n\n## Later\n",
    "training_args.json": '{"seed": 42}',
    "empty.json": "{}",
    "compose.yaml": "services:\n  web: {image: nginx}\n",
    "recipe.yaml": "a_stage: {a_modifiers: {QuantizationModifier: {scheme: W8A16}}}\n",
    "experiments.json": '{"runs": [{"id": 1, "loss": 2.5}]}',
    "results.csv": "kind,name,layer\na,b,1\n",
    "logo.svg": "<svg xmlns='http://www.w3.org/2000/svg'/>\n",
}


@pytest.fixture(scope="module")
def model(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture(scope="module")
def history(model, tmp_path_factory):
    """The program, with a folder's run and a GGUF file's beside its database."""
    folder = tmp_path_factory.mktemp("history")
    quench = Quench(folder / "runs.db")
    quench("run", model, "-o", folder / "out", "--method", "rtn")
    quench("run", model, "-o", folder / "model.gguf", "--method", "rtn", "--format", "gguf")
    return quench


def test_no_other_file_is_replaced(history, tmp_path):
    folder = shutil.copytree(history.database.parent / "out", tmp_path / "out")
    shutil.copy(history.database.parent / "model.gguf", folder)
    shutil.copy(history.database, folder)
    for name, text in STRANGERS.items():
        (folder / name).write_text(text)
    before = checkpoint.file_digests(folder)
    for index, victim in enumerate(sorted(folder.iterdir())):
        link = tmp_path / f"link{index}.yaml"
        link.symlink_to(victim)
        for path in (victim, link):
            assert str(path) in history("recipe", "--bits", 3, "-o", path, code=2).stderr
        if victim.suffix in (".json", ".csv", ".svg"):
            history("compare", 1, 2, "--export", victim, code=2)
        history("compare", 1, 2, "--export", link.rename(link.with_suffix(".json")), code=2)
    assert checkpoint.file_digests(folder) == before


def test_a_path_is_refused_before_any_work(history, quench, model, tmp_path):
    (tmp_path / "dangling.yaml").symlink_to("nowhere")
    (tmp_path / "locked.yaml").write_text("bits: 3\n")
    (tmp_path / "locked.yaml").chmod(0o444)
    for path, cause in (
        (history.database.parent / "model.gguf", "is not a quench recipe"),
        (tmp_path, "is a folder"),
        (tmp_path / "missing/recipe.yaml", "No such file"),
        (tmp_path / "dangling.yaml", "link to nothing"),
        (tmp_path / "locked.yaml", "read-only"),
    ):
        said = quench("fit", model, *FIT, "-o", path, code=2).stderr
        assert cause in said and "probing" not in said
    exports = ("--export", tmp_path / "new.csv", "--export", model / "config.json")
    history("compare", 1, 2, *exports, code=2)
    assert not (tmp_path / "new.csv").exists()


@pytest.mark.parametrize("name", ["mine.yaml", "mine"])
def test_a_recipe_replaces_a_recipe(quench, tmp_path, name):
    path, link = tmp_path / name, tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(name)
    for options in ([], ["--bits", 3], ["--ignore", "*.mlp.*"], ["--bits", 8]):
        quench("recipe", *options, "-o", link)
    assert path.read_text() == "bits: 8\n"
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


def test_an_export_replaces_an_export(history, tmp_path):
    exports = [f"--export={tmp_path}/c.{kind}" for kind in ("csv", "json", "svg")]
    history("compare", 1, 2, *exports)
    report = history.json("compare", 2, 1, *exports)
    assert json.loads((tmp_path / "c.json").read_text()) == report
    assert (tmp_path / "c.csv").read_text().startswith("kind,name,layer,run 2,run 1")


def test_a_pipe_is_written_to_and_stays(quench, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    quench("recipe", "--bits", 3, "-o", tmp_path / "pipe")
    assert os.read(reader, 100) == b"bits: 3\n" and (tmp_path / "pipe").is_fifo()
    os.close(reader)
