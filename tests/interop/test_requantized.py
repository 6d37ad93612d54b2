"""An output that another tool has quantized again is read by its tensors, not by quench's keys."""

import shutil

import pytest

from support import checkpoint, llama_cpp, tokens

RTN = ["--method", "rtn", "--threads", 1]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("BF16", "Q8_0"), ("BF16", "F16"), ("Q4_0", "IQ4_NL")]
)
def test_gguf(quench, synthetic_model, tmp_path, ours, theirs):
    """The last two pairs have tensors of equal sizes."""
    model, path = synthetic_model(), tmp_path / "model.gguf"
    text = tokens.options(tmp_path / "ids.jsonl", tokens.random_rows(2, 16), "--text")
    quench.convert(model, path, *RTN, "--format", "gguf", "--scheme", ours, "--pure")
    own = quench.json("eval", 1, *text)
    assert "method: rtn" in quench("recipe", "--recipe", path).stdout
    again = llama_cpp.quantize(path, tmp_path / "again", theirs, "--allow-requantize", "--pure")
    again.replace(path)
    assert llama_cpp.File(path).key("quench.recipe")

    recipe = quench("recipe", "--recipe", path).stdout
    assert f"scheme: {theirs}" in recipe and "method: rtn" not in recipe
    assert quench.json("inspect", path)["scheme"] == theirs
    verdict = quench.json("verify", path, "--reference", model)
    assert "requantized" in verdict["warnings"][0]
    quench("verify", path, "--reference", synthetic_model(seed=1), code=1)
    assert all(each["error"] < 0.05 for each in quench.json("diff", model, path)["tensors"])

    assert "replaced" in quench("eval", 1, *text, code=2).stderr
    quench("eval", path, "--reference", model, *text)
    external, first = quench.json("runs")
    assert (external["method"], external["scheme"]) == ("external", theirs)
    assert first["evaluation"] == own


def test_folder(quench, synthetic_model, tmp_path):
    """Quantizers copy the files that they do not know."""
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    quench.convert(synthetic_model(), ours, *RTN, "--format", "dense", "--bits", 8)
    quench.convert(ours, theirs, *RTN, "--format", "gptq")
    checkpoint.edit_config(ours, rope_theta=5)
    for name in ("quench-recipe.yaml", "quench-manifest.json"):
        shutil.copy(ours / name, theirs)
    assert "format: dense" in quench("recipe", "--recipe", ours).stdout
    assert "format: gptq" in quench("recipe", "--recipe", theirs).stdout
