"""`quench tokenize` gives the ids of tokenizers.Tokenizer.from_file."""

import json
import random
import shutil

import pytest

import support
from support import needs

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
MARK = "\u2581"
NFC = {"type": "NFC"}
TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
OLD_LLAMA = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARK}, TO_MARK]}
FALLBACK = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(*before, prefix=False):
    last = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
    return {"type": "Sequence", "pretokenizers": [*before, {**last, "use_regex": not before}]}


def metaspace(scheme, cut):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": cut}


# name: alphabet, normalizer, pre-tokenizer, model settings
STYLES = {
    "llama3": ("bytes", None, byte_level(split(LLAMA3)), {"ignore_merges": True}),
    "qwen": ("bytes", NFC, byte_level(split(LLAMA3.replace("{1,3}", ""))), {}),
    "olmoe": ("bytes", NFC, byte_level(), {}),
    "tekken": ("bytes", None, byte_level(split(TEKKEN)), {"ignore_merges": True}),
    "deepseek": (
        "bytes",
        {"type": "Sequence", "normalizers": []},
        byte_level(*map(split, DEEPSEEK)),
        {},
    ),
    "inverted": ("bytes", None, byte_level(split(r"\p{L}+| ?\d", "Removed", invert=True)), {}),
    "prefixed": (
        "bytes",
        None,
        byte_level({"type": "Digits", "individual_digits": False}, prefix=True),
        {},
    ),
    "llama2": ("characters", OLD_LLAMA, None, FALLBACK),
    "mistral": ("characters", None, metaspace("first", False), FALLBACK),
    "gemma3": ("characters", TO_MARK, split(" ", "MergedWithPrevious", kind="String"), FALLBACK),
    "unknowns": ("characters", None, metaspace("always", True), {"unk_token": "<unk>"}),
    "fused": ("characters", None, split(r"\s", "Removed"), {**FALLBACK, "byte_fallback": False}),
}
ADDED = {
    "<s>": {"special": True},
    "<|end|>": {"rstrip": True, "special": True},
    "<|end|>>": {},
    "<mask>": {"lstrip": True},
    "<both>": {"lstrip": True, "rstrip": True, "normalized": True},
    "cat": {"single_word": True},
    "cafe\u0301 noir": {"normalized": True},
    "    ": {"normalized": True},
}
FRAGMENTS = [
    *ADDED,
    *["<|im_start|>", "<|end_of_text|>", "<|end", "caf\u00e9 noir", "<unk>", "<0x41>", MARK],
    *[" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x1c", "\x85", "\x00", "\x04"],
    *"\u00a0\u1680\u180e\u2003\u2028\u200b\u200d\u3000\ufeff\ufffd\u00ad\U0010ffff\ue000",
    *["'s", "'LL", "'\u017f", "\u2019t", "the", "HTTPServer", "\u01c5", "\u0130", "\u00df", "_"],
    *["7", "12345", "\u0663\u0664", "\u00b2", "\u00bd", "\u2167", "\u24b6", "3.14", "...", "/"],
    *["e\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u1112\u1161\u11ab", "\u0958"],
    *["\u65e5\u672c\u8a9e", "\u304b\u3099", "\u0e19\u0e49\u0e33", "\u0645\u064e\u0646"],
    *["\U0001f469\u200d\U0001f52c", "\U0001f1ee\U0001f1f8", "\u2764\ufe0f", "\U00020000", '"\\'],
]


def bundled_text():
    """Every sixth document: 130 kB."""
    paths = sorted((support.ROOT / "share" / "text").glob("*.txt"))
    text = "\n\n\n".join(path.read_text(encoding="utf-8") for path in paths)
    return "\n\n".join(text.split("\n\n\n\n")[::6])


def awkward_rows():
    choose = random.Random(0)
    rows = ["".join(choose.choices(FRAGMENTS, k=choose.randrange(12))) for _ in range(1500)]
    return [*FRAGMENTS, *rows]


def long_rows():
    """Rows that outgrow quench's buffers, so that every kind of fragment meets a buffer's edge."""
    mixed = "".join(random.Random(1).choices(FRAGMENTS, k=60_000))
    unspaced = "".join(filter(str.isalpha, bundled_text().lower()))
    return [mixed, unspaced, "x" + "e" * 70_001 + " y", "a" + " " * 70_003 + "\nb"]


@pytest.fixture(scope="module")
def trained():
    """A vocabulary and merges for each alphabet."""
    library = needs.module("tokenizers")
    steps = library.pre_tokenizers
    settings = {
        "bytes": (steps.ByteLevel(use_regex=False), steps.ByteLevel.alphabet()),
        "characters": (steps.Metaspace(split=False), []),
    }
    models = {}
    for name, (step, alphabet) in settings.items():
        tokenizer = library.Tokenizer(library.models.BPE())
        tokenizer.pre_tokenizer = step
        trainer = library.trainers.BpeTrainer(
            vocab_size=2500, initial_alphabet=alphabet, limit_alphabet=300, show_progress=False
        )
        # Unsplit lines give merges across words, which show up any wrong split.
        lines = [*bundled_text().splitlines(keepends=True), *awkward_rows(), "e" * 999]
        tokenizer.train_from_iterator(lines, trainer)
        models[name] = json.loads(tokenizer.to_str())["model"]
    return models


def describe(style, trained):
    alphabet, normalizer, pre_tokenizer, settings = STYLES[style]
    vocab = dict(trained[alphabet]["vocab"])
    unmerged = ["<unk>", "HTTPServer", *(f"<0x{byte:02X}>" for byte in range(256))]
    for token in unmerged:
        vocab.setdefault(token, len(vocab))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    fresh = iter(range(len(vocab), len(vocab) + len(ADDED)))
    added = [
        {"id": vocab[text] if text in vocab else next(fresh), "content": text, **flags, **changes}
        for text, changes in ADDED.items()
    ]
    merges = trained[alphabet]["merges"]
    if style in ("qwen", "llama2"):
        merges = [" ".join(pair) for pair in merges]
    return {
        "added_tokens": added,
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "merges": merges, "vocab": vocab, **settings},
    }


def write_model(folder, description=None):
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 50_000,
    }
    (folder / "config.json").write_text(json.dumps(config))
    if description:
        (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


@pytest.fixture
def model(request, tmp_path, trained):
    """A folder with the tokenizer of a style, or of a model on the hub."""
    if request.param in STYLES:
        return write_model(tmp_path, describe(request.param, trained))
    hub = needs.module("huggingface_hub")
    try:
        shutil.copy(hub.hf_hub_download(request.param, "tokenizer.json"), tmp_path)
    except Exception as error:  # the hub client has no one class for its failures
        needs.unavailable(f"cannot download {request.param}: {error}")
    return write_model(tmp_path)


def assert_same_ids(quench, model, path, texts):
    reference = needs.module("tokenizers").Tokenizer.from_file(str(model / "tokenizer.json"))
    rows = quench.json("tokenize", model, path)
    for text, ours in zip(texts, rows, strict=True):
        theirs = reference.encode(text, add_special_tokens=False).ids
        pairs = enumerate(zip([*ours, None], [*theirs, None], strict=False))
        at = next((index for index, (a, b) in pairs if a != b), None)
        assert at is None, f"token {at} of {text[:80]!a}: {ours[at:][:5]} != {theirs[at:][:5]}"


REAL = [support.SMOLLM, support.GRANITE]


@pytest.mark.parametrize("model", [*REAL, *STYLES], indirect=True)
def test_awkward_unicode_and_long_rows(quench, model):
    texts = [*awkward_rows(), *long_rows()]
    path = model / "rows.jsonl"
    lines = (json.dumps({"text": text}, ensure_ascii=i % 2) for i, text in enumerate(texts))
    path.write_text("\n".join(lines), encoding="utf-8")
    assert_same_ids(quench, model, path, texts)


@pytest.mark.parametrize("model", [*REAL, "qwen", "llama2"], indirect=True)
def test_bundled_text(quench, model):
    text = bundled_text()
    (model / "text.txt").write_text(text, encoding="utf-8")
    assert_same_ids(quench, model, model / "text.txt", [text])


@pytest.mark.parametrize(
    "model",
    [support.SMOLLM, *(pytest.param(name, marks=pytest.mark.long) for name in [REAL[1], *STYLES])],
    indirect=True,
)
def test_reference_data(quench, model, shared):
    for name in ["calibration_data_v5_rc.txt", "wiki.test.raw", "wiki.valid.raw"]:
        path = shared / "data" / name
        assert_same_ids(quench, model, path, [path.read_text(encoding="utf-8")])


@pytest.mark.parametrize(
    ("section", "value", "named"),
    [
        ("normalizer", {"type": "Precompiled"}, "Precompiled"),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("pre_tokenizer", split("a", "Contiguous"), "Contiguous"),
        ("pre_tokenizer", split("(?<=a)b"), "(?<=a)b"),
        ("pre_tokenizer", split("(a"), "(a"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("model", {"type": "Unigram", "vocab": [["a", -1.5]]}, "Unigram"),
        ("model", {"vocab": {}, "merges": [], "dropout": 0.1}, "dropout"),
    ],
)
def test_other_tokenizers_are_refused_by_name(quench, tmp_path, section, value, named):
    model = write_model(tmp_path, {"model": {"vocab": {"a": 0}, "merges": []}, section: value})
    (model / "text.txt").write_text("a")
    message = quench.json("tokenize", model, model / "text.txt", code=2)["error"]
    assert named in message
    assert "input_ids" in message
    (model / "ids.jsonl").write_text('{"input_ids": [3, 1]}')
    assert quench.json("tokenize", model, model / "ids.jsonl") == [[3, 1]]
