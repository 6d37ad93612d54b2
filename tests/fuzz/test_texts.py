"""Calibration inputs, and what a model brings to read them."""

import gzip
import io
import json
import shutil

import pytest

from support import needs, texts, vocabularies
from support.templates import LANGUAGE

CALL = {"function": {"name": "f", "arguments": '{"x": 1.5}'}}
PARTS = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f"}, "b"]
CHAT = [*texts.MESSAGES[1], {"role": "assistant", "content": None, "tool_calls": [CALL]}]


def test_rows_in_json(fuzz):
    shared = [{"from": "function_call", "value": '{"name": "f"}'}, {"from": "gpt", "value": "a"}]
    rows = [
        {"text": "é\n😀", "n": [1.5, None]},
        {"input_ids": [1, 2], "attention_mask": [0, 1]},
        {"prompt": CHAT[:2], "chosen": [{"role": "assistant", "content": PARTS}]},
        {"question": "a", "answer": "b", "reasoning": "c", "history": [["d", "e"]]},
        {"messages": CHAT},
        {"conversations": shared, "system": "S", "tools": '[{"name": "f"}]'},
        {"instruction": "a", "input": "b", "output": "c"},
    ]
    seeds = [texts.jsonl([row, row]) for row in rows] + [json.dumps([row]) for row in rows]
    seeds += ['["a", "b"]', seeds[0].encode("utf-16"), gzip.compress(seeds[0].encode(), mtime=0)]
    fuzz("rows", seeds, 4000, words=["null", "\\ud83d", '"content"', '"text"'])


def test_rows_in_parquet(fuzz):
    arrow, seeds = needs.module("pyarrow"), []
    tables = [{"text": ["é" * 9, None, "b"]}, {"input_ids": [[1, 2] * 9, [], None]}]
    for columns in [*tables, {"messages": [CHAT[2:], None]}]:
        for codec, version in [("none", 1), ("none", 2), ("snappy", 1), ("gzip", 1), ("zstd", 2)]:
            stream = io.BytesIO()
            options = {"data_page_version": f"{version}.0", "use_dictionary": version == 1}
            options |= {"compression": codec, "store_schema": False, "write_statistics": False}
            needs.module("pyarrow.parquet").write_table(arrow.table(columns), stream, **options)
            seeds.append(stream.getvalue())
    fuzz("rows", seeds, 8000)


def test_deltas_and_lz4_in_parquet(fuzz):
    arrow, seeds = needs.module("pyarrow"), []
    text, ids = (
        {"text": ["é" * 9, None, "éb"]},
        {"input_ids": [[1, 20] * 9], "attention_mask": [[True] * 18]},
    )
    for columns, encoding in [
        *((text, name) for name in ("DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY")),
        *(
            (ids, {"input_ids.list.element": n})
            for n in ("DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT")
        ),
    ]:
        for codec in ("none", "lz4", "brotli"):
            stream = io.BytesIO()
            options = {"column_encoding": encoding, "use_dictionary": False, "compression": codec}
            options |= {"store_schema": False, "write_statistics": False}
            needs.module("pyarrow.parquet").write_table(arrow.table(columns), stream, **options)
            seeds.append(stream.getvalue())
    fuzz("rows", seeds, 4000)


@pytest.mark.parametrize("kind, target", [("arrow", "rows"), ("csv", "csv")])
def test_rows_in_tables(fuzz, kind, target):
    rows = [
        {"n": 1.5, "text": 'é, "a"\nb'},
        {"input_ids": [1, 2], "attention_mask": [False, True]},
        {"messages": CHAT[2:], "system": None},
    ]
    fuzz(target, [texts.table([row, row], kind) for row in rows], 4000, words=['"', "\t", "\r"])


def test_templates(fuzz):
    words = ["{{", "}}", "{%", "%}", "{% endfor %}", " | ", " is ", "messages", "ns.", "[::-1]"]
    fuzz("template", LANGUAGE.values(), 5000, words=words)


def test_tokenizers(fuzz, tmp_path):
    vocab = {piece: i for i, piece in enumerate(["a", "b", "ab", "▁", "<unk>", "<0x0A>", "Ġ"])}
    bpe = {"vocab": vocab, "merges": [["a", "b"]], "unk_token": "<unk>", "byte_fallback": True}
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}]}
    start["special_tokens"] = {"s": {"ids": [7]}}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizers = [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}, replace]
    split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    splits = [split, {"type": "Digits"}, {"type": "ByteLevel", "use_regex": False}]
    added = {"id": 7, "content": "<s>", "lstrip": True, "normalized": True, "single_word": False}
    common = {"model": bpe, "post_processor": start, "added_tokens": [added]}
    pipelines = [
        {"normalizer": {"type": "Sequence", "normalizers": normalizers}},
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}},
        {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}},
    ]
    seeds = [json.dumps(common | pipeline) for pipeline in pipelines]
    fuzz("tokenizer", seeds, 600, file=tmp_path / "tokenizer.json", path=tmp_path)


@pytest.mark.parametrize(
    "name", ["vocab.json", "merges.txt", "tiktoken.model", "tekken.json", "tokenizer.model"]
)
def test_other_files_of_tokenizers(fuzz, tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    ranks = {b"a": 0, b"b": 1, b"ab": 2, b" \xff": 3}
    if name == "tokenizer.model":
        vocabularies.write_sentencepiece(folder, ["ab abab"], 12, byte_fallback=False)
    elif name == "tekken.json":
        vocabularies.write_tekken(folder, ranks)
    elif name == "tiktoken.model":
        vocabularies.write_tiktoken(folder, ranks)
    else:
        bpe = {"vocab": {"a": 0, "b": 1, "ab": 2, "abab": 3}, "merges": [("a", "b"), ("ab", "ab")]}
        vocabularies.write_vocab(folder, bpe, "GPT2Tokenizer")
    fuzz("tokenizer", [(folder / name).read_bytes()], 400, file=folder / name, path=folder)


@pytest.fixture
def model(synthetic_model, tmp_path):
    return shutil.copytree(synthetic_model(), tmp_path / "model")


def test_tokenizers_going_into_gguf(fuzz, model):
    vocab = {piece: i for i, piece in enumerate(["a", "b", "ab", "▁", "<unk>", "<0x0A>"])}
    bpe = {"vocab": vocab, "merges": [["a", "b"]], "unk_token": "<unk>", "byte_fallback": True}
    added = [{"id": 255, "content": "<|s|>", "special": True}, {"id": 3, "content": "▁"}]
    splits = [
        {"type": "ByteLevel", "add_prefix_space": False},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    ]
    seeds = [json.dumps({"model": bpe, "added_tokens": added, "pre_tokenizer": s}) for s in splits]
    fuzz("gguf_tokens", seeds, 600, file=model / "tokenizer.json", model=model)


@pytest.mark.parametrize("target", ["chat", "gguf_tokens"])
def test_settings_of_tokenizers(fuzz, model, target):
    template = "{{ bos_token }}[INST]{{ messages[0].content + eos_token }}"
    named = [{"name": "tool use", "template": "a"}, {"name": "default", "template": template}]
    special = {"bos_token": "a", "eos_token": {"content": "b"}, "pad_token": None}
    seeds = [json.dumps({**special, "chat_template": each}) for each in (template, named)]
    fuzz(target, seeds, 300, file=model / "tokenizer_config.json", path=model, model=model)


def test_descriptions_of_data_sets(fuzz):
    siblings = [{"rfilename": name} for name in ["data/train-00000-of-00001.parquet", "x/dev.json"]]
    entries = [{"split": "train", "path": ["**/train-*"]}, "x/*"]
    cards = [None, {"configs": [{"data_files": entries}, {"config_name": "x", "data_dir": "x"}]}]
    fuzz("splits", [json.dumps({"cardData": card, "siblings": siblings}) for card in cards], 1500)
