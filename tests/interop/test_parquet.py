"""Parquet files as pyarrow writes them."""

import itertools
import json
import random

import pytest

from support import needs, texts

CHATML = ["--chat-format", "chatml"]
CONTENT = "messages.list.element.content"
LAYOUTS = [
    {"compression": codec, "use_dictionary": dictionary, "data_page_version": version}
    for codec, dictionary, version in itertools.product(
        ["none", "snappy", "gzip", "zstd"], [False, True], ["1.0", "2.0"]
    )
]
LAYOUTS += [
    {"compression": codec, "use_dictionary": False, "data_page_version": version}
    | {"column_encoding": {"input_ids.list.element": numbers, "text": strings, CONTENT: strings}}
    for codec, version, numbers, strings in [
        ("lz4", "1.0", "DELTA_BINARY_PACKED", "DELTA_BYTE_ARRAY"),
        ("lz4", "2.0", "BYTE_STREAM_SPLIT", "DELTA_LENGTH_BYTE_ARRAY"),
        ("brotli", "1.0", "BYTE_STREAM_SPLIT", "DELTA_LENGTH_BYTE_ARRAY"),
        ("brotli", "2.0", "DELTA_BINARY_PACKED", "DELTA_BYTE_ARRAY"),
    ]
]
UNPACKED = {"compression": "none", "use_dictionary": False, "write_statistics": False}
SMALL_PARTS = {"row_group_size": 37, "data_page_size": 300, "write_batch_size": 5}


@pytest.fixture
def model(synthetic_model):
    return synthetic_model()


@pytest.fixture
def arrow():
    return needs.module("pyarrow")


@pytest.fixture
def write(arrow, tmp_path):
    def write(columns, schema=None, **options):
        path = tmp_path / "rows.parquet"
        table = arrow.table(columns, schema=schema)
        needs.module("pyarrow.parquet").write_table(table, path, **options)
        return path

    return write


@pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda layout: "-".join(map(str, [*layout.values()][:3]))
)
def test_every_layout_gives_the_rows_back(quench, model, write, layout):
    choose, lines = random.Random(0), texts.sentences(40)
    text = [choose.choice([None, "", *lines]) for _ in range(100)] + [None] * 20
    ids = [choose.choice([None, [], [7] * 50, choose.sample(range(256), 30)]) for _ in text]
    chats = [choose.choice([None, [], *texts.MESSAGES]) for _ in text]
    columns = {"n": range(len(text)), "text": text, "messages": chats, "input_ids": ids}
    # So small a dictionary overflows, and the column goes on in plain pages.
    path = write(columns, **layout, **SMALL_PARTS, dictionary_pagesize_limit=1000)
    assert quench.json("tokenize", model, path) == [row or [] for row in ids]
    assert texts.read(quench, model, path, "--text-column", "text") == [t or "" for t in text]
    found = texts.read(quench, model, path, "--text-column", "messages", *CHATML)
    assert found == [texts.chatml(chat or []) for chat in chats]


@pytest.mark.parametrize("codec", ["snappy", "gzip", "zstd", "lz4", "brotli"])
def test_strings_and_pages_larger_than_any_buffer(quench, model, write, codec):
    noise = random.Random(1).randbytes(70_000).hex()  # long literals, for snappy
    text = [texts.sentences(1, 30_000)[0], noise, "end"]
    for dictionary in (False, True):
        path = write({"text": text}, compression=codec, use_dictionary=dictionary)
        assert texts.read(quench, model, path) == text


def test_deltas_over_many_blocks(quench, model, write):
    text = sorted(texts.sentences(1000, 3) + ["same " * 20_000 + end for end in "ab"])
    path = write({"text": text}, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert texts.read(quench, model, path) == text
    ids = [random.Random(0).choices(range(256), k=3000)]
    path = write({"input_ids": ids}, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")
    assert quench.json("tokenize", model, path) == ids


def test_lz4_in_hadoops_frames(quench, model, write, arrow):
    """pyarrow writes no frames, so they replace a bare block, in the room of an unpacked page."""

    def frame(*parts):
        blocks = [arrow.compress(part, "lz4_raw", asbytes=True) for part in parts]
        sized = b"".join(len(block).to_bytes(4, "big") + block for block in blocks)
        return sum(map(len, parts)).to_bytes(4, "big") + sized

    for text in ("a" * length for length in range(100, 108)):
        page = len(text).to_bytes(4, "little") + text.encode()
        frames = frame(page[:30], page[30:60]) + frame(page[60:])
        if (len(page) - len(frames)) % 8 == 0:  # the rest is empty frames
            break
    frames, schema = frames.ljust(len(page), b"\0"), arrow.schema([("text", "string", False)])
    path = write({"text": [text]}, schema, data_page_version="1.0", **UNPACKED)
    content = path.read_bytes()
    codec = b"\x04text\x15"  # in the footer, it follows the column's path
    path.write_bytes(content.replace(page, frames).replace(codec + b"\0", codec + b"\x0a"))
    assert len(frames) == len(page) and texts.read(quench, model, path) == [text]


def test_other_types_of_the_same_data(quench, model, write, arrow):
    def required(name, kind):
        return arrow.schema([arrow.field(name, kind, nullable=False)])

    for kind in (arrow.large_string(), arrow.binary(), arrow.dictionary("int8", "string")):
        path = write({"Text": arrow.array(["é", "b"], kind)}, required("Text", kind))
        assert texts.read(quench, model, path) == ["é", "b"]
    item = arrow.field("item", arrow.int32(), nullable=False)
    for kind in (arrow.list_(item), arrow.large_list(arrow.uint8()), arrow.list_(arrow.int16(), 2)):
        columns, schema = {"tokens": [[1, 2], [255, 0]]}, required("tokens", kind)
        path = write(columns, schema, use_compliant_nested_type=False)
        assert quench.json("tokenize", model, path, "--text-column", "tokens") == columns["tokens"]


def test_nested_chats_equal_the_same_rows_in_json(quench, model, write, tmp_path):
    template = "<|im_start|>{# tool_calls #}{{ tools | tojson }}{{ messages | tojson }}"
    model = texts.with_template(model, tmp_path / "model", template)
    call = {"id": "a", "function": {"name": "add", "arguments": {"x": 1, "y": 2.5}}}
    parts = [{"type": "image", "text": None}, {"type": "text", "text": "What is it?"}]
    first = [
        {"role": "user", "content": parts, "toxic": False},
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "content": [{"type": "text", "text": "3.5"}]},
    ]
    rows = [
        {"messages": first, "system": "Calculate.", "tools": '[{"name": "add"}]'},
        {"messages": first[:1], "system": None, "tools": None},
    ]
    expected = texts.read(quench, model, texts.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert all(word in expected[0] for word in ("Calculate.", "What is it?", '"y": 2.5', "3.5"))
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    assert texts.read(quench, model, write(columns)) == expected
    columns["messages"] = [[json.dumps(turn) for turn in row["messages"]] for row in rows]
    assert texts.read(quench, model, write(columns)) == expected
    alpaca = write({"output": ["C", "F"], "input": ["B", ""], "instruction": ["A", "D"]})
    assert texts.read(quench, model, alpaca, "--chat-format", "plain") == [
        "<s>A\n\nB\n\nC",
        "<s>D\n\nF",
    ]


@pytest.mark.parametrize(
    "columns, options, words",
    [
        ({"body": ["a"], "n": [1]}, {}, "--text-column one of body, n"),
        ({"text": [1]}, {}, "no strings in 'text'"),
        ({"input_ids": [[1], [256]]}, {}, "row 2: id 256 is beyond"),
        ({"input_ids": [[-100]]}, {}, "-100 is not a token id"),
        ({"input_ids": [[1, None]]}, {}, "null is not a token id"),
        ({"text": [b"a", b"\xff"]}, {}, "not UTF-8 in 'text' of row 2"),
        ({f"c{i}": [i] for i in range(10_001)}, {}, "over 10000 columns"),
    ],
)
def test_refusals(quench, model, write, columns, options, words):
    assert words in texts.refusal(quench, model, write(columns, **options))


def test_a_file_that_was_cut_short(quench, model, write):
    path = write({"text": texts.sentences(50)})
    path.write_bytes(path.read_bytes()[:-100])
    assert "incomplete" in texts.refusal(quench, model, path)


@pytest.mark.parametrize("codec, dictionary", [("snappy", True), ("zstd", False), ("lz4", False)])
def test_a_page_of_100_mib_stays_within_the_plan(quench, model, write, tmp_path, codec, dictionary):
    chats = [[{"role": "user", "content": f"{i} " + "word " * 20_000}] for i in range(1000)]
    options = {"data_page_size": 1 << 30, "dictionary_pagesize_limit": 1 << 30}
    path = write({"messages": chats}, compression=codec, use_dictionary=dictionary, **options)
    recipe = ["--method", "gptq", "--calib", path, "--samples", 2, "--seq-len", 16, *CHATML]
    predicted = quench.json("plan", model, *recipe, "--threads", 1)["ram_peak_bytes"]
    report, peak = quench.measure("run", model, "-o", tmp_path / "out", *recipe, "--threads", 1)
    assert report["calibration_tokens"] == 32
    assert peak <= predicted <= 1.1 * peak + (32 << 20)
