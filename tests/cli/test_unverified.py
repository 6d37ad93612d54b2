"""An output that is not known to load is planned, and written only under --unverified."""

import pytest

from support import plans, synthetic
from support.checkpoint import edit_config, renamed

RTN = ["--method", "rtn"]
GEMMA2 = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
REMOTE = {"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
NEW_MATRIX = {"model.layers.1.mlp.side_proj.weight": (128, 128)}
TOWER = {"visual.blocks.0.attn.qkv.weight": (384, 128)}

# config.json's changes, further tensors, options, and what the refusal names
REFUSED = {
    "architecture": ({"model_type": "novel"}, {}, [], "novel"),
    "format": (GEMMA2, {}, ["--format", "qqq"], "qqq format"),
    "class": ({**GEMMA2, **REMOTE}, {}, [], "OwnForCausalLM"),
    "class of a family": (REMOTE, {}, [], "OwnForCausalLM"),
    "module": (GEMMA2, NEW_MATRIX, [], "model.layers.1.mlp.side_proj"),
    "tower": (GEMMA2, TOWER, ["--set", "visual.*=W8A16"], "visual.blocks.0.attn.qkv"),
    "embedding": (GEMMA2, {}, ["--set", "*.embed_tokens=W8A16", "--serve", "vllm"], "embed_tokens"),
    "dense head": (
        {"model_type": "novel", "tie_word_embeddings": True},
        {},
        ["--format", "dense", "--set", "lm_head=W8A16"],
        "novel",
    ),
}
WRITTEN = {
    "listed": (GEMMA2, {}, []),
    "its own code": ({**GEMMA2, "auto_map": REMOTE["auto_map"]}, {}, []),
    "module kept": (GEMMA2, {**NEW_MATRIX, **TOWER}, ["--ignore", "*.side_proj"]),
    "head": (GEMMA2, {}, ["--set", "lm_head=W8A16"]),
    "dense": ({"model_type": "novel"}, {}, ["--format", "dense"]),
    "odd setting": (
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        {},
        ["--format", "qqq"],
    ),
    "old spelling": ({"architectures": ["LLaMAForCausalLM"]}, {}, []),
}


def write(folder, changes, extra):
    model = synthetic.write(
        folder, extra=extra, tie_word_embeddings="tie_word_embeddings" in changes
    )
    edit_config(model, **changes)
    return model


def assert_needs_the_option(quench, model, output, options, words):
    quench("inspect", model)
    plan = plans.make(quench, model, *RTN, *options)
    assert any(words in note for note in plans.notes(plan, "warning"))
    refusal = quench("run", model, "-o", output, *RTN, *options, code=2).stderr
    assert words in refusal and "--unverified" in refusal
    assert not output.exists()
    assert words in quench("run", model, "-o", output, *RTN, *options, "--unverified").stderr


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_known_to_load_needs_the_option(quench, tmp_path, case):
    changes, extra, options, words = REFUSED[case]
    model = write(tmp_path / "model", changes, extra)
    assert_needs_the_option(quench, model, tmp_path / "out", options, words)


@pytest.mark.parametrize("changes", [{}, GEMMA2], ids=["family", "listed"])
def test_an_unknown_prefix_is_named(quench, tmp_path, changes):
    source = write(tmp_path / "source", changes, {})
    model = renamed(source, tmp_path / "model", lambda name: "policy." + name)
    assert_needs_the_option(quench, model, tmp_path / "out", [], "'policy.model.layers.'")


@pytest.mark.parametrize("case", WRITTEN)
def test_what_is_known_to_load_is_written(quench, tmp_path, case):
    changes, extra, options = WRITTEN[case]
    quench.convert(write(tmp_path / "model", changes, extra), tmp_path / "out", *RTN, *options)
