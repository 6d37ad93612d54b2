"""ik_llama.cpp's types against a build of that fork."""

import re

import numpy as np
import pytest

from cli.test_ik_types import EVERY_TYPE, PLACE_OF, RAGGED, SHAPE, convert, differences
from interop.test_gguf_converter import FAMILIES
from interop.test_gguf_models import LENGTH, TEXT, WITHIN_LLAMA_CPP
from interop.test_gguf_types import SHAPES
from interop.test_imatrix_peers import gather
from support import ik_llama_cpp, imatrix, llama_cpp, needs, tiny, tokens

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def fork():
    ik_llama_cpp.built("libggml.so")


def expand(quench, model, path):
    """The matrices of PLACE_OF as the fork decodes them, which must be quench's values too."""
    expanded, theirs = path.with_suffix(".f32.gguf"), ik_llama_cpp.File(path)
    convert(quench, model, expanded, "F32")
    tensors = {
        each.name: each.data for each in needs.module("gguf").GGUFReader(expanded, "r+").tensors
    }
    for name, (_, tensor) in PLACE_OF.items():
        assert theirs.types[tensor] == name
        tensors[tensor][:] = theirs.values(tensor, tensors[tensor].shape)
    lost = differences(quench, path, expanded)
    assert not {name: lost[at[1]] for name, at in PLACE_OF.items() if lost.get(at[1])}
    return tensors


def assert_runs_alike(quench, model, output, folder, tolerance):
    theirs, rows = ik_llama_cpp.score(output, TEXT, folder / "scores", 2, LENGTH)
    text = tokens.options(folder / "rows.jsonl", rows, "--text")
    ours = quench.json("eval", output, "--reference", model, *text, "--score-from", LENGTH // 2 + 1)
    assert theirs == pytest.approx(ours["perplexity"], rel=tolerance)


def test_it_decodes_a_sweep_and_runs_it(quench, synthetic_model, calibration, tmp_path):
    model, output = synthetic_model("llama", **SHAPE), tmp_path / "ik.gguf"
    rest = ["--token-embedding-type", "IQ4_KS", "--output-tensor-type", "IQ5_KS"]
    convert(quench, model, output, "Q8_0", *calibration(4, 64), *EVERY_TYPE, *rest)
    expand(quench, model, output)
    assert_runs_alike(quench, model, output, tmp_path, 0.01)


def test_beside_its_llama_quantize(quench, synthetic_model, tmp_path):
    """Its files are read, and from one importance matrix their weighted errors are no lower."""
    model, original = synthetic_model("llama", **RAGGED), tmp_path / "bf16.gguf"
    convert(quench, model, original, "BF16")
    matrix = gather(quench, model, tmp_path / "imatrix.dat")
    options = ["--imatrix", matrix, *EVERY_TYPE]
    convert(quench, model, tmp_path / "a.gguf", "Q8_0", *options)
    ik_llama_cpp.quantize(original, tmp_path / "b.gguf", "Q8_0", *options)
    ours, theirs = (expand(quench, model, tmp_path / f"{name}.gguf") for name in "ab")
    exact, importances = llama_cpp.File(original), imatrix.read_legacy(matrix)[0]
    ratios = {}
    for name, (_, tensor) in PLACE_OF.items():
        a, b = (
            (importances[tensor] * np.square(side[tensor] - exact.values(tensor))).sum()
            for side in (ours, theirs)
        )
        ratios[name] = round(float(a / b), 3)
    print(ratios)
    assert max(ratios.values()) <= 1, ratios


@pytest.mark.parametrize("shape", SHAPES)
def test_mixes_choose_as_its_llama_quantize(quench, synthetic_model, tmp_path, shape):
    family, changes = SHAPES[shape]
    model, original = synthetic_model(family, **changes), tmp_path / "bf16.gguf"
    convert(quench, model, original, "BF16")
    for mix in ik_llama_cpp.TYPES:
        options = ["--dry-run", "--ignore-imatrix-rules"]
        printed = ik_llama_cpp.quantize(original, tmp_path / "unused.gguf", mix, *options)
        theirs = dict(re.findall(r"\] +(\S+) - [^\]]*\][^\]]*?converting to (\w+)", printed))
        job = ["--format", "gguf", "--scheme", mix, "--method", "rtn", "--tensors"]
        ours = {each["name"]: each["type"] for each in quench.json("plan", model, *job)["tensors"]}
        assert {name: own for name, own in ours.items() if own not in ("F32", "BF16")} == {
            name: own.upper() for name, own in theirs.items()
        }, mix


@pytest.mark.parametrize("family", [*tiny.DENSE, *tiny.MOE, *FAMILIES])
def test_it_runs_the_families_that_the_plan_accepts(
    quench, tiny_model, published_model, tmp_path, family
):
    make, output = published_model if family in FAMILIES else tiny_model, tmp_path / "ik.gguf"
    model = make(family, **WITHIN_LLAMA_CPP.get(family, {}))
    job = ["--format", "gguf", "--scheme", "BF16", "--serve", "ik_llama.cpp"]
    if "lacks the" in (refusal := quench("plan", model, *job, code=None).stderr):
        pytest.skip(refusal)
    quench.convert(model, output, *job)
    assert_runs_alike(quench, model, output, tmp_path, 0.01)
