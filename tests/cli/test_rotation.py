"""--rotate, judged by the `gguf` package and numpy. interop/test_gguf_models.py has llama.cpp."""

import shutil

import numpy as np
import pytest

from support import llama_cpp, plans, quantized, tokens
from support.checkpoint import Checkpoint

GGUF = ("--format", "gguf", "--pure", "--threads", 1)
RTN = (*GGUF, "--method", "rtn")
KEY = "prism.hadamard."
DOWN = "model.layers.1.mlp.down_proj.weight"


def rotation(file, width):
    """D S, as the file's keys describe it."""
    widths, size = file.key(KEY + "sign_widths"), file.key(KEY + "block_size")
    first = sum(widths[: widths.index(width)])
    signs = np.array(file.key(KEY + "sign_values")[first : first + width])
    block = np.ones((1, 1))
    while len(block) < size:
        block = np.block([[block, block], [block, -block]]) / np.sqrt(2)
    return signs[:, None] * np.kron(np.eye(width // size), block)


def errors(quench, *arguments):
    return [tensor["error"] for tensor in quench.json("diff", *arguments)["tensors"]]


def test_the_file_holds_rotated_weights_and_readers_undo_it(quench, synthetic_model, tmp_path):
    model, rotated, plain = synthetic_model(), tmp_path / "rotated.gguf", tmp_path / "plain.gguf"
    quench.convert(model, rotated, *RTN, "--scheme", "Q8_0", "--rotate", "--ignore", "*.q_proj")
    file = llama_cpp.File(rotated)
    quantized = {name for name, kind in file.types.items() if kind == "Q8_0"}
    assert set(file.key(KEY + "weight_names")) == quantized - {"token_embd.weight"}
    assert "f5e6915c2" in file.key("quench.card")
    wanted = Checkpoint(model)[DOWN] @ rotation(file, 256)
    assert np.square(file.values("blk.1.ffn_down.weight") - wanted).sum() < 1e-4 * (wanted**2).sum()
    assert quench.json("verify", rotated, "--reference", model)["ok"]

    quench.convert(rotated, plain, *RTN, "--scheme", "Q8_0")
    assert not any(key.startswith(KEY) for key in llama_cpp.File(plain).fields)
    for pair in ((model, rotated), (model, plain), (rotated, plain)):
        assert 0 < max(errors(quench, *pair)) < 2e-4


def test_nothing_is_repacked_or_reused_across_it(quench, synthetic_model, tmp_path):
    model, job = synthetic_model(), [*RTN, "--scheme", "Q8_0"]
    quench.convert(model, tmp_path / "plain.gguf", *job)
    for source, name in ((model, "again.gguf"), (tmp_path / "plain.gguf", "requantized.gguf")):
        quench("run", source, "-o", tmp_path / name, *job, "--rotate")
        assert max(errors(quench, model, tmp_path / name)) < 2e-4


def test_a_mix_takes_no_type_for_codes_that_it_cannot_keep(quench, synthetic_model, tmp_path):
    source = quantized.write(synthetic_model(), tmp_path / "source", "mxfp4")
    plain, rotated = (
        plans.schemes(plans.make(quench, source, "--format", "gguf", "--scheme", "Q5_K_S", *more))
        for more in ([], ["--rotate"])
    )
    assert [each[DOWN.removesuffix(".weight")] for each in (plain, rotated)] == ["MXFP4", "Q5_K"]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "best"),
        pytest.param("qwen3_moe", "best", marks=pytest.mark.long),
        ("llama", "gptq"),
    ],
)
def test_statistics_are_rotated_too(quench, synthetic_model, tmp_path, family, method):
    """A few inputs are large. A Hessian in the wrong basis would do worse than none."""
    model = shutil.copytree(synthetic_model(family, tie_word_embeddings=True), tmp_path / "model")
    tensors = Checkpoint(model)
    for name in (name for name in tensors if name.endswith(("layernorm.weight", "l.norm.weight"))):
        tensors[name] = np.where(np.arange(128) % 16, 0.1, 3).astype("f4")
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(10, 64))
    job = [*GGUF, "--scheme", "Q4_0", "--rotate", *text]
    for name in ("rtn", method):
        quench.convert(model, tmp_path / f"{name}.gguf", *job, "--method", name)
    held_out = tokens.options(tmp_path / "held.jsonl", tokens.random_rows(4, 64, 1), "--text")
    rounded, calibrated = (quench.json("eval", run, *held_out)["kl_mean"] for run in (1, 2))
    assert calibrated < 0.5 * rounded


@pytest.mark.long
def test_an_adapter_corrects_in_the_models_own_basis(quench, synthetic_model, tmp_path):
    job = [*RTN, "--scheme", "Q4_0", "--rotate", "--ignore", "*embed*", "--emit-adapter", 64]
    quench.convert(synthetic_model(), tmp_path / "out.gguf", *job)
    (adapter,) = (path.parent for path in tmp_path.rglob("adapter_config.json"))
    text = tokens.options(tmp_path / "held.jsonl", tokens.random_rows(4, 64), "--text")
    plain, corrected = (
        quench.json("eval", 1, *text, *more)["kl_mean"] for more in ([], ["--adapter", adapter])
    )
    assert corrected < 0.5 * plain


def test_an_importance_matrix_counts_by_blocks(quench, synthetic_model, tmp_path):
    """Every width here is one block or two, so its uneven columns must hardly matter."""
    model, matrix = shutil.copytree(synthetic_model(), tmp_path / "model"), tmp_path / "matrix.gguf"
    uneven = np.where(np.arange(128) % 16, 0.01, 3).astype("f4")
    Checkpoint(model)["model.layers.0.input_layernorm.weight"] = uneven
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(4, 64))
    quench("imatrix", model, "-o", matrix, *text)
    rounded, weighted = (
        quench.convert(model, tmp_path / f"{i}.gguf", *GGUF, "--scheme", "Q4_0", "--rotate", *more)
        for i, more in enumerate((["--method", "rtn"], ["--imatrix", matrix]))
    )
    for ours, plain in zip(weighted["modules"], rounded["modules"], strict=True):
        assert ours["error"] < 1.02 * plain["error"]


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gemma3", [], "and not gemma3"),
        ("llama", ["--format", "mlx"], "--rotate is for GGUF"),
        ("llama", ["--scheme", "BF16", "--token-embedding-type", "q8_0"], "the recipe has none"),
        ("llama", ["--serve", "ik_llama.cpp"], "give nonsense"),
        ("llama", ["--scheme", "IQ4_K"], "give nonsense"),
    ],
)
def test_what_llama_cpp_would_not_rotate_is_refused(quench, tmp_path, family, options, reason):
    model = plans.config_only(tmp_path, family, **plans.WIDE, tie_word_embeddings=True)
    plan = plans.make(quench, model, "--format", "gguf", "--rotate", *options, code=2)
    assert any(reason in text for text in plans.notes(plan, "refusal"))


@pytest.mark.long
def test_prediction_layers_need_an_embedding_that_is_not_rotated(quench, published_model):
    """llama.cpp would stop when it is asked to draft with them."""
    model = published_model("qwen3_5_moe", tie_word_embeddings=True)
    job = [model, "--format", "gguf", "--rotate"]
    (refusal,) = plans.notes(plans.make(quench, *job, code=2), "refusal")
    for way_out in ("--set mtp.*=drop", "--token-embedding-type BF16"):
        assert way_out in refusal.replace("'", "")
        plans.make(quench, *job, *way_out.split())


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        (b"sylvester", b"sylvestor", "transform"),
        (b"block_size\4\0\0\0\x80", b"block_size\4\0\0\0\x60", "block_size"),
        (b"\xff\xff\xff\xff\1\0\0\0", b"\xff\xff\xff\xff\2\0\0\0", "sign_values"),
        (b"blk.0.attn_q.weight", b"blk.9.attn_q.weight", "weight_names"),
    ],
)
def test_keys_that_are_not_understood_are_refused(quench, synthetic_model, tmp_path, old, new, key):
    path = tmp_path / "out.gguf"
    quench.convert(synthetic_model(), path, *RTN, "--scheme", "Q4_0", "--rotate")
    before, mark, after = path.read_bytes().partition(KEY.encode())
    path.write_bytes(before + mark + after.replace(old, new, 1))
    assert KEY + key in quench("diff", synthetic_model(), path, code=2).stderr
