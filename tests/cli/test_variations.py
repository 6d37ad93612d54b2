"""Files as editors, shells and other systems leave them, and text that must stay text."""

import csv
import io
import json
import math
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from support import adapters, checkpoint, imatrix, needs

RTN = ["--method", "rtn", "--threads", 1]
INDEX = "model.safetensors.index.json"
SAVINGS = {
    "marked": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: f"\n\n{text}\n \n".replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


def weights(folder):
    return checkpoint.digests(folder)["model.safetensors"]


@pytest.fixture
def model(synthetic_model, tmp_path):
    return shutil.copytree(synthetic_model(shards=2), tmp_path / "un modèle (2) 'é'")


@pytest.mark.parametrize("saving", SAVINGS)
def test_however_files_are_saved(quench, model, tmp_path, saving):
    adapter = adapters.random(model, tmp_path / "l'adaptateur é")
    recipe, types = tmp_path / "ma recette.YML", tmp_path / "types.TXT"
    recipe.write_text(f"# é\nmethod: RTN\nscheme: w8a16-G32\nadapter: {adapter.name}\n")
    types.write_text("# é\nffn_down=Q6_k,attn_q=q8_0\n\nattn_v=f16\n")
    quench.convert(model, tmp_path / "clean", "--recipe", recipe)
    rules = quench("recipe", "--custom-q", types).stdout
    for path in (
        model / "config.json",
        model / INDEX,
        adapter / "adapter_config.json",
        recipe,
        types,
    ):
        path.write_bytes(SAVINGS[saving](path.read_text()))
    quench.convert(model, tmp_path / "sortie é", "--recipe", recipe)
    assert checkpoint.digests(tmp_path / "sortie é") == checkpoint.digests(tmp_path / "clean")
    assert quench("recipe", "--custom-q", types).stdout == rules
    quench("verify", tmp_path / "sortie é")


def test_numbers_that_json_lacks_reach_the_output(quench, model, tmp_path):
    quench.convert(model, tmp_path / "clean", *RTN)
    odd = {"limits": [-math.inf, math.inf, 10**30], "note": 'NaN, "Infinity"', "NaN": 1}
    checkpoint.edit_config(model, **odd, dropout=math.nan, hidden_size=128.0)
    quench.convert(model, tmp_path / "out", *RTN)
    config = checkpoint.Checkpoint(tmp_path / "out").config
    assert {key: config[key] for key in odd} == odd and math.isnan(config["dropout"])
    assert weights(tmp_path / "out") == weights(tmp_path / "clean")
    checkpoint.edit_config(model, rope_theta=math.nan)
    assert "rope_theta must be a positive number" in quench("plan", model, code=2).stderr


@pytest.mark.parametrize("key", ["hidden_size", "rope_theta", "tie_word_embeddings"])
def test_a_value_in_quotes_is_told_so(quench, model, key):
    checkpoint.edit_config(model, **{key: json.dumps(checkpoint.Checkpoint(model).config[key])})
    said = quench("plan", model, code=2).stderr
    assert key in said and "without quotes" in said


def test_an_adapter_scaled_by_nan(quench, model, tmp_path):
    factors = adapters.random_factors(model)
    adapter = adapters.write(tmp_path / "adapter", factors, r=4, lora_alpha=math.nan)
    said = quench("plan", model, "--adapter", adapter, code=2).stderr
    assert "lora_alpha" in said and "finite" in said and "quotes" not in said


def test_extensions_do_not_decide(quench, model, tmp_path):
    quench.convert(model, tmp_path / "clean", *RTN)
    (model / INDEX).unlink()
    for path in model.glob("*.safetensors"):
        path.rename(path.with_suffix(".SAFETENSORS"))
    quench.convert(model, tmp_path / "out", *RTN)
    assert checkpoint.digests(tmp_path / "out") == checkpoint.digests(tmp_path / "clean")
    entries = {"blk.0.attn_q.weight": imatrix.Entry(np.ones((1, 128)), np.ones(1))}
    for write, name in ((imatrix.write_legacy, "a é.GGUF"), (imatrix.write_gguf, "b.dat")):
        assert quench.json("plan", model, "--imatrix", write(tmp_path / name, entries))["fits"]
    quench.convert(model, tmp_path / "OUT.GGUF", *RTN, "--format", "GGUF", "--scheme", "q4_0")
    assert quench.json("plan", tmp_path / "OUT.GGUF", env={"XDG_CACHE_HOME": tmp_path})["fits"]


@pytest.mark.parametrize("name", ["config.json", INDEX, "model-00001-of-00002.safetensors"])
def test_what_a_bad_download_leaves(quench, model, name):
    for start, cause in (
        ("version https://git-lfs.", "git lfs pull"),
        ("<!DOCTYPE html>", "web page"),
    ):
        (model / name).write_text(start)
        said = quench("inspect", model, code=2).stderr
        assert name in said and cause in said


@pytest.mark.parametrize("name", ["../{}", "a/../../{}", "{outside}", "..\\{}", ""])
def test_a_shard_stays_in_its_folder(quench, model, tmp_path, name):
    first = "model-00001-of-00002.safetensors"
    (model / "a").mkdir()
    shutil.copy(model / first, tmp_path)
    named = json.dumps(name.format(first, outside=tmp_path / first))
    (model / INDEX).write_text((model / INDEX).read_text().replace(f'"{first}"', named))
    assert "inside the model's folder" in quench("inspect", model, code=2).stderr


def test_a_decimal_comma(quench, model, tmp_path):
    made = subprocess.run(
        [needs.command("localedef"), "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de"]
    )
    if made.returncode:
        needs.unavailable("no locale can be made: install the package locales")
    german = {"LOCPATH": str(tmp_path), "LC_ALL": "de"}
    shown = subprocess.run(
        ["printf", "%.1f", "1"], env={**os.environ, **german}, capture_output=True
    )
    assert shown.stdout == b"1,0"
    plan = ["plan", model, "--damp", "0.25", "--max-ram", "1.5G", "--device", "cpu"]
    figures = [
        quench.json(*plan),
        quench.json(*plan, env=german),
        quench.json(*plan, "--max-ram", "1,5G"),
    ]
    assert len({(plan["ram_budget"], plan["bits_per_weight"]) for plan in figures}) == 1
    quench.convert(model, tmp_path / "here", *RTN, "--damp", "0.25")
    quench.convert(model, tmp_path / "there", *RTN, "--damp", "0.25", env=german)
    assert checkpoint.digests(tmp_path / "there") == checkpoint.digests(tmp_path / "here")
    assert "'1,500M' is not a size" in quench(*plan, "--max-ram", "1,500M", code=2).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("method: rtn\n\nshceme: W4A16", ["line 3", "did you mean 'scheme'"]),
        ("Group_Size: 64", ["line 1", "did you mean 'group-size'"]),
        ("rules:\n- match: a\n  sheme: W8A16", ["line 3", "did you mean 'scheme'"]),
        ("damp: 0,05", ["line 1", "such as 0.01"]),
    ],
)
def test_a_misspelt_recipe(quench, tmp_path, text, words):
    (tmp_path / "recipe.yaml").write_text(text)
    said = quench("recipe", "--recipe", tmp_path / "recipe.yaml", code=2).stderr
    assert all(word in said for word in words), said


TEXTS = ["=1+1", "+a", "-2+3", "@SUM(A1)", "\t=1", "'); DROP TABLE runs; --", "</text><b>&\x1b[2J"]


def test_user_text_stays_text(quench, model, tmp_path):
    for number, text in enumerate(TEXTS):
        quench.convert(model, tmp_path / str(number), *RTN, f"--name={text}", f"--note={text}")
    assert [run["name"] for run in quench.json("runs")] == TEXTS[::-1]
    compare = ["compare", *range(1, len(TEXTS) + 1)]
    for kind in ("csv", "svg"):
        quench(*compare, "--export", tmp_path / f"runs.{kind}")
    rows = list(csv.reader(io.StringIO((tmp_path / "runs.csv").read_text())))
    names = next(row for row in rows if row[:2] == ["run", "name"])[3:]
    assert all(cell.endswith(text) for cell, text in zip(names, TEXTS, strict=True))
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in rows for cell in row)
    tags = {
        element.tag.split("}")[-1] for element in ElementTree.parse(tmp_path / "runs.svg").iter()
    }
    assert "text" in tags and "b" not in tags
    for command in (["runs"], ["show", len(TEXTS)], compare):
        assert "\x1b" not in quench(*command).stdout


def test_foreign_text_stays_text_in_the_card(quench, model, tmp_path):
    checkpoint.edit_config(model, model_type="<img src=x>|[a](b)\n# c\x1b")
    run = quench("run", model, "-o", tmp_path / "out", *RTN, "--unverified")
    card = (tmp_path / "out" / "QUENCH.md").read_text()
    assert r"| \<img src=x\>\|\[a\](b)\\x0a\# c\\x1b |" in card
    assert "\x1b" not in run.stdout + run.stderr + quench("inspect", model).stdout
