"""Without a tokenizer.json, the ids are those of transformers, sentencepiece and tiktoken."""

import json
import subprocess

import pytest
from test_tokenizer import MARK, awkward_rows, bundled_text, write_model

from support import llama_cpp, needs, synthetic, vocabularies

HAN = ["漢字Abc漢、。々かナー", "a漢'S ー、x", "<think>a<|im_end|>[INST]"]
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 2000}
SIZE = 1500
QUICK = ("gpt2", "kimi", "tekken", "sentencepiece")


@pytest.fixture(scope="module")
def texts():
    return [*awkward_rows()[:600], *HAN, *bundled_text().split("\n\n")[::8], "e" * 20_000]


@pytest.fixture(scope="module")
def trained():
    lines = [*bundled_text().splitlines(keepends=True)[::3], *awkward_rows(), *HAN[:2] * 99]
    lines = [line for line in lines if "<" not in line]  # lest a special token be learnt
    return vocabularies.train_bytes(lines, SIZE)


def write_gpt2(folder, trained):
    settings = {"add_bos_token": True, "bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}
    vocabularies.write_vocab(folder, trained[1], "GPT2Tokenizer", **settings)
    return by_transformers(folder, "GPT2Tokenizer")


def write_qwen(folder, trained):
    vocabularies.write_vocab(folder, trained[1], "Qwen2Tokenizer")
    return by_transformers(folder, "Qwen2Tokenizer")


def by_transformers(folder, kind):
    def encode(texts):
        tokenizer = getattr(needs.module("transformers"), kind).from_pretrained(folder)
        return tokenizer(texts, add_special_tokens=False).input_ids

    return encode


def by_tiktoken(pattern, ranks, specials):
    encoding = needs.module("tiktoken").Encoding(
        "", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
    )
    return lambda texts: [encoding.encode(text, allowed_special="all") for text in texts]


def write_kimi(folder, trained):
    specials = vocabularies.write_tiktoken(folder, trained[0])
    return by_tiktoken(vocabularies.KIMI, trained[0], specials)


def write_tekken(folder, trained):
    vocabularies.write_tekken(folder, trained[0], left_out=100)
    shift = vocabularies.TEKKEN_SPECIAL_COUNT
    ranks = {token: rank + shift for token, rank in list(trained[0].items())[:-100]}
    specials = {text: id for id, text in enumerate(vocabularies.TEKKEN_SPECIALS)}
    return by_tiktoken(vocabularies.TEKKEN, ranks, specials)


def write_sentencepiece(folder, trained):
    lines = bundled_text().splitlines()[::3]
    return vocabularies.write_sentencepiece(folder, lines, SIZE).encode


def write_unprefixed(folder, trained):
    """As Gemma's."""
    settings = {"add_dummy_prefix": False, "user_defined_symbols": ["<mask>", "\n", "\n\n"]}
    lines = bundled_text().splitlines()[::3]
    return vocabularies.write_sentencepiece(folder, lines, SIZE, **settings).encode


KINDS = {
    "gpt2": (write_gpt2, "gpt-2", SIZE + 1),
    "qwen": (write_qwen, "qwen2", None),
    "kimi": (write_kimi, "kimi-k2", None),
    "tekken": (write_tekken, "tekken", 1),
    "sentencepiece": (write_sentencepiece, "default", 1),
    "unprefixed": (write_unprefixed, "default", 1),
}


def comparable(texts, sentencepiece):
    """transformers finds control tokens in a text, and adds no space before one that is there."""
    if not sentencepiece:
        return texts
    plain = (text for text in texts if "<s>" not in text and "<unk>" not in text)
    return [text for text in plain if not text.startswith((" ", MARK))]


def tokenize(quench, model, texts):
    path = model.with_name("rows.jsonl")
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return quench.json("tokenize", model, path)


def assert_same(ours, theirs, texts):
    for text, own, other in zip(texts, ours, theirs, strict=True):
        assert own == other, ascii(text[:200])


@pytest.fixture
def model(tmp_path):
    folder = synthetic.write(tmp_path / "model", **TINY)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


@pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in KINDS]
)
def test_ids_and_outputs(quench, model, trained, texts, tmp_path, kind):
    write, splitter, start = KINDS[kind]
    encode = write(model, trained)
    texts = comparable(texts, splitter == "default")
    ours = tokenize(quench, model, texts)
    assert_same(ours, encode(texts), texts)

    quench.convert(model, tmp_path / "mlc", "--format", "mlc", "--method", "rtn")
    converted = needs.module("tokenizers").Tokenizer.from_file(str(tmp_path / "mlc/tokenizer.json"))
    assert_same(ours, [each.ids for each in converted.encode_batch(texts, False, False)], texts)
    assert converted.encode("").ids == ([] if start is None else [start])
    assert converted.decode(converted.encode("a b\n c").ids) == "a b\n c"

    file, text = tmp_path / "model.gguf", tmp_path / "text.txt"
    quench.convert(model, file, "--format", "gguf", "--scheme", "BF16")
    assert llama_cpp.File(file).key("tokenizer.ggml.pre") == splitter
    text.write_text("\n".join(bundled_text().splitlines()[::30]))
    starts = [] if start is None else [start]
    assert llama_cpp.tokenize(file, text) == starts + encode([text.read_text()])[0]


def test_calibration_and_evaluation(quench, model, trained, tmp_path):
    write_sentencepiece(model, trained)
    small = ["--samples", 2, "--seq-len", 32]
    quench.convert(model, tmp_path / "out", "--method", "gptq", *small)
    assert (tmp_path / "out" / "tokenizer.model").exists()
    assert quench.json("eval", 1, *small)["kl_mean"] > 0


def unigram(model, trained):
    vocabularies.write_sentencepiece(model, ["a b c d"], 300, model_type="unigram")


def normalizing(model, trained):
    vocabularies.write_sentencepiece(model, ["a b c d"], 300, normalization_rule_name="nmt_nfkc")


def cut_short(model, trained):
    write_sentencepiece(model, trained)
    (model / "tokenizer.model").write_bytes((model / "tokenizer.model").read_bytes()[:999])


def other_class(model, trained):
    vocabularies.write_vocab(model, trained[1], "CLIPTokenizer")


def other_merges(model, trained):
    write_qwen(model, trained)
    (model / "merges.txt").write_text("#version: 0.2\na b\nno-such token\n")


def missing_rank(model, trained):
    vocabularies.write_tiktoken(model, {b"a": 0, b"b": 2})


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (unigram, "Unigram"),
        (normalizing, "normalization"),
        (cut_short, "damaged"),
        (other_class, "tokenizer_class"),
        (other_merges, "merges.txt, line 3"),
        (missing_rank, "rank 1"),
    ],
)
def test_refusals(quench, model, trained, spoil, named):
    spoil(model, trained)
    (model / "text.txt").write_text("a")
    assert named in quench.json("tokenize", model, model / "text.txt", code=2)["error"]


MISTRAL = """
import json, pathlib, shutil, sys
import mistral_common
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
file = pathlib.Path(mistral_common.__file__).parent / "data" / sys.argv[1]
shutil.copy(file, sys.argv[2])
tokenizer = MistralTokenizer.from_file(str(file)).instruct_tokenizer.tokenizer
json.dump([tokenizer.encode(text, False, False) for text in json.load(sys.stdin)], sys.stdout)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "name"),
    [("tekken_240911.json", "tekken.json"), ("tokenizer.model.v1", "tokenizer.model")],
)
def test_mistrals_own_files(quench, texts, tmp_path, file, name):
    (model := tmp_path / "model").mkdir()
    config = json.loads((write_model(model) / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": 131072}))
    texts = [text for text in comparable([*texts, bundled_text()], True) if "[INST]" not in text]
    command = [needs.python_for("publishers"), "-c", MISTRAL, file, model / name]
    done = subprocess.run(command, input=json.dumps(texts).encode(), stdout=-1, check=True)
    assert_same(tokenize(quench, model, texts), json.loads(done.stdout), texts)
