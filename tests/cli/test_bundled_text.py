"""The bundled texts: enough of them, apart from each other, and scored by kind."""

import json
import re
import shutil
from collections import Counter

import pytest

from support import ROOT, llama_cpp

FOLDER = ROOT / "share" / "text"
DEFAULT_TOKENS, KINDS = 128 * 2048, ["prose", "chat", "code", "other languages"]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"


def documents(prefix):
    """Of a chat only its turns' words, which even the plainest template keeps."""
    for path in sorted(FOLDER.glob(f"{prefix}-*")):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".txt":
            yield from text.split("\n\n\n\n")
            continue
        for line in text.rstrip("\n").split("\n"):
            yield "\n\n".join(turn["content"] for turn in json.loads(line)["messages"])


def phrases(document):
    """Runs of 12 words, or of characters in scripts without spaces."""
    words = re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\d]{2,}", document.lower())
    return {tuple(words[i : i + 12]) for i in range(len(words) - 11)}


def test_nothing_is_repeated_and_the_evaluation_text_is_apart():
    calibration, evaluation = ([*map(phrases, documents(p))] for p in ("calibration", "evaluation"))
    counts = Counter(phrase for each in calibration for phrase in each)
    assert sum(count > 1 for count in counts.values()) < len(counts) / 1000
    assert not [phrase for each in evaluation for phrase in each if phrase in counts]


@pytest.fixture
def model(synthetic_model, tmp_path):
    """model(template): a model with that chat template."""

    def make(template):
        folder = shutil.copytree(synthetic_model("llama"), tmp_path / "model", dirs_exist_ok=True)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


def test_the_default_is_filled(quench, smollm):
    plan = quench.json("plan", smollm)
    assert (plan["calibration_tokens"], plan["token_basis"]) == (DEFAULT_TOKENS, "counted")


@pytest.mark.long
@pytest.mark.parametrize("vocabulary", ["gemma-4", "qwen35", "llama-bpe"])
def test_the_largest_vocabularies_leave_enough_tokens(vocabulary, tmp_path):
    path = llama_cpp.source_tree() / "models" / f"ggml-vocab-{vocabulary}.gguf"
    for prefix, least in (("calibration", DEFAULT_TOKENS), ("evaluation", 32000)):
        (tmp_path / "text").write_text("\n\n".join(documents(prefix)), encoding="utf-8")
        assert len(llama_cpp.tokenize(path, tmp_path / "text")) >= least


@pytest.mark.parametrize(
    ("template", "warns"),
    [
        (None, False),
        ("{{ raise_exception('never') }}", True),
        ("{% include 'other' %}", True),
        ("{% for m in messages %}", True),
        ("{# nothing #}", True),
    ],
)
def test_chats_are_plain_text_without_a_usable_template(quench, model, tmp_path, template, warns):
    job = ["--method", "gptq", "--samples", 2, "--seq-len", 64]
    runs = [
        quench.convert(model(each), tmp_path / f"out-{i}", *job)
        for i, each in enumerate([None, template, TURNS])
    ]
    plain, tried, templated = (run["token_fingerprint"] for run in runs)
    assert plain == tried != templated
    assert any("plain text" in warning for warning in runs[1]["warnings"]) == warns


def test_scores_by_kind(quench, model, tmp_path):
    quench.convert(model(TURNS), tmp_path / "out", "--method", "rtn")
    short = ["--samples", 200, "--seq-len", 24]
    scores = quench.json("eval", 1, *short)
    kinds = {each["kind"]: each for each in scores["kinds"]}
    assert list(kinds) == KINDS and quench.json("show", 1)["evaluation"] == scores
    assert sum(each["tokens"] for each in kinds.values()) == scores["tokens"]
    total = sum(each["tokens"] * each["kl_mean"] for each in kinds.values())
    assert total / scores["tokens"] == pytest.approx(scores["kl_mean"])

    chats = quench.json("eval", 1, *short, "--text", FOLDER / "evaluation-chats.jsonl")
    assert chats["kinds"] == [] and chats["tokens"] == kinds["chat"]["tokens"]
    for key in ("kl_mean", "perplexity", "reference_perplexity"):
        assert kinds["chat"][key] == pytest.approx(chats[key], rel=1e-3)

    quench.convert(model(TURNS), tmp_path / "other", "--method", "rtn", "--bits", 8)
    for report in (quench("show", 1).stdout, quench("compare", 1, 2).stdout):
        assert all(re.search(rf"{kind} .*\d", report) for kind in KINDS)
    assert "no chat format" in quench("eval", 1, "--chat-format", "nonesuch", code=2).stderr
