"""--positive-scales, for kernels that read scales as unsigned."""

import numpy as np
import pytest

from support import plans, synthetic, tokens
from support.checkpoint import Checkpoint

SEARCHING = ["best", "imatrix", "qqq"]


@pytest.fixture
def job(synthetic_model, tmp_path):
    model = synthetic_model("qwen3_moe", **synthetic.SMALLEST)
    rows = tokens.options(tmp_path / "calib.jsonl", tokens.random_rows(4, 32))
    return [model, *rows, "--scheme", "W4A16", "--set", "*.o_proj=W2A16"]


def negative_share(output):
    tensors = Checkpoint(output)
    scales = [tensors[name].ravel() for name in tensors if name.endswith("weight_scale")]
    return np.signbit(np.concatenate(scales)).mean()


@pytest.mark.parametrize("method", ["rtn", "hqq", "gptq", *SEARCHING])
def test_no_method_gives_a_negative_scale(quench, job, tmp_path, method):
    """The second run must not reuse the layers of the first."""
    quench("run", *job, "--method", method, "-o", tmp_path / "signed")
    quench("run", *job, "--method", method, "-o", tmp_path / "positive", "--positive-scales")
    assert (negative_share(tmp_path / "signed") > 0.2) == (method in SEARCHING)
    assert negative_share(tmp_path / "positive") == 0


@pytest.mark.long
def test_nor_does_a_card(quench, cards, job, tmp_path):
    options = ["--positive-scales", "--device", "cuda:0"]
    quench("run", *job, "-o", tmp_path / "out", *options, env=cards("2G"))
    assert negative_share(tmp_path / "out") == 0


def test_gguf_is_refused(quench, synthetic_model):
    options = ["--format", "gguf", "--positive-scales"]
    plan = quench.json("plan", synthetic_model(), *options, code=2)
    assert "leave out --positive-scales" in plans.notes(plan, "refusal")[0]
