"""A model is its decoder, whatever its head, its class, or the name of its tied matrix."""

import json

import pytest

from support import checkpoint, needs, peer, tokens
from support.checkpoint import Checkpoint

ROWS = tokens.random_rows(4, 48, seed=3)


def saved_as(kind, model, folder):
    loader = getattr(needs.module("transformers"), kind)
    loader.from_pretrained(model).save_pretrained(folder)
    tokens.write_tokenizer(folder)
    return folder


def outputs(kind, folder):
    torch, loader = needs.module("torch"), getattr(needs.module("transformers"), kind)
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report[fault] for fault in peer.LOADING_FAULTS), report
    with torch.no_grad():
        return torch.cat([model(torch.tensor([row]))[0] for row in ROWS]).numpy()


@pytest.mark.parametrize(
    ("kind", "tied"),
    [("AutoModel", True), ("AutoModel", False), ("AutoModelForSequenceClassification", False)],
)
def test_it_is_calibrated_as_the_language_model_is(
    quench, tiny_model, calibration, tmp_path, kind, tied
):
    causal = tiny_model("qwen3", tie_word_embeddings=tied)
    model = saved_as(kind, causal, tmp_path / "model")
    job = [*calibration(), "--method", "gptq", "--bits", 8]
    quench.convert(model, tmp_path / "out", *job)
    quench.convert(causal, tmp_path / "causal", *job)
    ours, theirs = Checkpoint(tmp_path / "out"), Checkpoint(tmp_path / "causal")
    packed = [name for name in ours if name.endswith("weight_packed")]
    assert len(packed) == 14
    for name in packed:
        assert (ours[name] == theirs["model." + name.removeprefix("model.")]).all()
    assert 0 < peer.distance(outputs(kind, tmp_path / "out"), outputs(kind, model)) < 0.05
    quench("verify", tmp_path / "out", "--reference", model)

    text = tokens.options(tmp_path / "text.jsonl", ROWS, "--text")
    scored = quench("eval", tmp_path / "out", "--reference", model, *text, code=0 if tied else 2)
    assert tied or "no head that predicts tokens" in scored.stderr


def test_gguf_takes_a_bare_decoder_and_drops_no_head(quench, tiny_model, tmp_path):
    causal = tiny_model("llama", tie_word_embeddings=True)
    job = ["--format", "gguf", "--method", "rtn", "--scheme", "Q8_0"]
    quench.convert(causal, tmp_path / "a.gguf", *job)
    quench.convert(saved_as("AutoModel", causal, tmp_path / "bare"), tmp_path / "b.gguf", *job)
    assert quench.json("diff", tmp_path / "a.gguf", tmp_path / "b.gguf")["identical"]
    classifier = saved_as("AutoModelForSequenceClassification", causal, tmp_path / "classifier")
    for form in ("gguf", "mlc"):
        refused = quench("plan", classifier, "--format", form, code=2)
        assert "LlamaForSequenceClassification" in refused.stderr


def test_a_tied_matrix_stored_as_the_head(quench, synthetic_model, tmp_path):
    plain = synthetic_model("llama", tie_word_embeddings=True)
    model = checkpoint.renamed(
        plain, tmp_path / "model", lambda name: name.replace("model.embed_tokens", "lm_head")
    )
    for source, output in ((plain, "a"), (model, "b")):
        quench.convert(source, tmp_path / output, "--method", "rtn")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()
    quench("verify", tmp_path / "b", "--reference", model)


def test_a_language_model_still_needs_its_head(quench, synthetic_model, tmp_path):
    tied = synthetic_model("llama", tie_word_embeddings=True)
    model = checkpoint.renamed(tied, tmp_path / "model", lambda name: name)
    checkpoint.edit_config(model, tie_word_embeddings=False)
    assert "CausalLM" in json.loads((model / "config.json").read_text())["architectures"][0]
    assert "lacks lm_head" in quench("plan", model, code=2).stderr
