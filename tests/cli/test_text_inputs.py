"""The files that --calib, eval --text and tokenize take."""

import gzip
import json
import shutil

import pytest

from support import checkpoint, needs, texts

CHATML = ["--chat-format", "chatml"]
LINES = texts.sentences(5)
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }};{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[INST]{{ m.content }}{% endfor %}"
)


def zstd(data):
    return needs.module("pyarrow").compress(data, "zstd", asbytes=True)


ENCODINGS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-16-gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip-members": lambda text: b"".join(gzip.compress(t.encode()) for t in text.partition("\n")),
    "zstd": lambda text: zstd(text.encode()),
}


@pytest.fixture
def model(synthetic_model):
    return synthetic_model()


@pytest.fixture
def rows(tmp_path):
    return lambda *rows, name="rows.jsonl": texts.write_jsonl(tmp_path / name, rows)


def calibrate(quench, model, output, *options, **settings):
    return quench.convert(model, output, "--method", "gptq", "--threads", 1, *options, **settings)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_give_the_same_documents(quench, model, tmp_path, encoding):
    lines = [texts.sentences(1, 15_000)[0], *LINES]  # the first row outgrows every buffer
    rows = [{"id": i, "text": line} for i, line in enumerate(lines)]
    for name, text, expected in [
        ("Größe, 1.JSONL", "\n".join(lines), ["\n".join(lines)]),
        ("rows.txt", "\n" + texts.jsonl(rows).replace("}\n", "}\n \n"), lines),
        ("rows.parquet", json.dumps(rows, indent=1)[:-2] + ",]", lines),
    ]:
        (tmp_path / name).write_bytes(ENCODINGS[encoding](text))
        assert texts.read(quench, model, tmp_path / name) == expected


@pytest.mark.parametrize(
    "name, text",
    [("windows-1252", "“Größe” €"), ("GBK", "量化" * 9000), ("UTF-16BE", "😀 é")],
    ids=lambda v: v[:12],
)
def test_a_named_encoding(quench, model, tmp_path, name, text):
    files = {"a.txt": text, "a.csv": f"n,text\n1,{text}", "a.jsonl": texts.jsonl([{"text": text}])}
    for file, content in files.items():
        (tmp_path / file).write_bytes(content.encode(name))
        assert "--encoding NAME" in texts.refusal(quench, model, tmp_path / file)
    (tmp_path / "marked.txt").write_bytes(text.encode("utf-8-sig"))
    paths = [tmp_path / file for file in [*files, "marked.txt"]]
    assert texts.read(quench, model, *paths, "--encoding", name) == [text] * 4
    assert "no encoding 'x'" in texts.refusal(quench, model, paths[0], "--encoding", "x")


def test_every_command_takes_the_encoding(quench, model, tmp_path):
    path, output = tmp_path / "a.txt", tmp_path / "out"
    path.write_bytes("é".encode("latin1") * 20)
    options = ["--calib", path, "--encoding", "latin1"]
    assert calibrate(quench, model, output, *options)["calibration_tokens"] == 40
    quench("imatrix", model, "-o", tmp_path / "imatrix.gguf", *options)
    assert quench.json("probe", model, *options)["probed"]
    assert quench.json("probe", model, *options[:3], "KOI8-R")["probed"]
    assert quench.json("eval", output, "--reference", model, "--text", *options[1:])["tokens"] == 39


@pytest.mark.parametrize("encoding", ["mark", "crlf", "utf-16"])
def test_encodings_of_the_tokenizers_files(quench, model, rows, tmp_path, encoding):
    model = texts.with_template(model, tmp_path / "model", "the file wins")
    (model / "chat_template.jinja").write_text("{{ bos_token }}é\n" + TURNS + "\n")
    for path in [model / "chat_template.jinja", *model.glob("tokenizer*.json")]:
        path.write_bytes(ENCODINGS[encoding](path.read_text()))
    chat = rows({"messages": texts.MESSAGES[-1]})
    assert texts.read(quench, model, chat) == ["<s>é\n<|im_start|>user:No answer yet;"]


def test_templates_in_a_list_and_in_a_file_of_their_own(quench, model, rows, tmp_path):
    chat, expected = rows({"instruction": "Hi"}), ["<|im_start|>user:Hi;"]
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TURNS}]
    assert texts.read(quench, texts.with_template(model, tmp_path / "a", named), chat) == expected
    model = texts.with_template(model, tmp_path / "b", None)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    assert texts.read(quench, model, chat) == expected


def test_every_layout_of_a_chat(quench, model, rows, tmp_path):
    turns = [("system", "S"), ("user", "A\n\nB"), ("assistant", "C")]
    messages = [{"role": role, "content": text} for role, text in turns]
    shared = [{"from": " Human ", "value": "A\n\nB"}, {"from": "gpt", "value": "C"}]
    parts = [{"type": "text", "text": "A\n"}, {"type": "image"}, "\nB"]
    layouts = [
        {"input_ids": None, "text": "not this", "messages": messages},
        {"messages": json.dumps(messages)},
        {"messages": [messages[0], {"role": "user", "content": parts}, messages[2]]},
        {"conversations": shared, "system": "S", "tools": "[]"},
        {"Output": "C", "Instruction": "A", "Input": "B", "system": "S"},
        {"instruction": "A", "context": "B", "response": "C", "system": "S"},
    ]
    paths = [rows(row, name=f"{i}.jsonl") for i, row in enumerate(layouts)]
    paths.append(rows([messages], name="bare.json"))
    assert texts.read(quench, model, *paths, *CHATML) == [texts.chatml(messages)] * len(paths)


def test_other_columns_and_bare_arrays(quench, model, rows):
    first = rows({"text": "no", "body": "a"}, {"body": None}, {"body": "b"}, name="a.jsonl")
    second = rows({"chosen": texts.MESSAGES[0]}, name="b.jsonl")
    found = texts.read(quench, model, first, second, "--text-column", "body,chosen", *CHATML)
    assert found == ["a", "", "b", texts.chatml(texts.MESSAGES[0])]
    assert "one of text, body" in texts.refusal(quench, model, first, "--text-column", "bdy")
    assert texts.read(quench, model, rows(["a", "b"]), rows("c", "d", name="c.jsonl")) == [*"abcd"]
    assert texts.read(quench, model, rows([[97, 98], [99]])) == ["ab", "c"]
    assert texts.read(quench, model, rows(["a"], "b", name="notes.txt")) == ['["a"]\n"b"\n']


def test_tool_turns_suit_the_template(quench, model, rows, tmp_path):
    turns = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}')]
    turns += [("observation", "R"), ("gpt", "A")]
    path = rows({"conversations": [{"from": who, "value": text} for who, text in turns]})
    calling = (
        "{% for m in messages %}<|im_start|>{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    for template, expected in [
        (calling, '<|im_start|>Q<|im_start|>f{"x": 1}<|im_start|>R<|im_start|>A'),
        (STRICT, "".join(f"[INST]{text}" for _, text in turns)),
    ]:
        speaker = texts.with_template(model, tmp_path / "model", template)
        assert texts.read(quench, speaker, path) == [expected]


def test_the_built_in_formats(quench, model, rows):
    path = rows({"system": "S", "instruction": "U", "output": "A"})
    header = "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>".format
    granite = "<|start_of_role|>{}<|end_of_role|>{}<|end_of_text|>\n".format
    turns = ["system", "user", "assistant"], "SUA"
    for name, expected in {
        "llama-2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s>",
        "Llama-3": "<|begin_of_text|>" + "".join(map(header, *turns)),
        "mistral": "<s>[INST] S\n\nU[/INST] A</s>",
        "glm": "[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>\nA",
        "gemma": "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n"
        "<start_of_turn>model\nA<end_of_turn>\n",
        "phi-3": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|endoftext|>",
        "deepseek": "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜>A<｜end▁of▁sentence｜>",  # noqa: RUF001
        "granite": "".join(map(granite, *turns)),
    }.items():
        assert texts.read(quench, model, path, "--chat-format", name) == [expected]


@pytest.mark.parametrize(
    "template, words",
    [
        (None, "no chat template: give --chat-format one of chatml, llama-2"),
        ("[INST]\n{% include 'x' %}", "line 2: expected if, for, set or macro"),
        ("[INST]{{ messages | shuffle }}", "line 1: 'shuffle' is not supported"),
        ("[INST]{{ " + "(" * 300, "200 levels"),
        ("[INST]" + " " * 300_000, "over 256 KiB"),
        ("[INST]{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "over 400 deep"),
        ("[INST]{{ 'x' * 10000000000 }}", "it takes over"),
        ("[INST]{% for i in range(9999) %}{{ 'x' * 999 }}{% endfor %}", "it writes over 2 MiB"),
        ("[INST]" + "{% for i in range(999) %}" * 3 + "{% endfor %}" * 3, "4 million steps"),
    ],
    ids=lambda value: value and value[:30],
)
def test_templates_that_cannot_be_used(quench, model, rows, tmp_path, template, words):
    model = texts.with_template(model, tmp_path / "model", template)
    assert words in texts.refusal(quench, model, rows({"instruction": "Hi"}))


@pytest.mark.parametrize(
    "content, words",
    [
        (b"", "is empty"),
        (b'{"text": "a"}\n{"text": "\xe9"}', "line 2: not valid UTF-8"),
        (b'{"text": "a"}\n{"messages": [{}]}', "line 2: rows of text and of messages are mixed"),
        (b'{"text": "a"}\n{"txt": "b"}', 'line 2: the row has no "text"'),
        (b'{"messages": [{"role": "user", "words": "a"}]}', 'needs "role" and "content"'),
        (b"{}", "has no columns"),
        (b'{"messages": 3}', "a list of messages"),
        (b'{"instruction": "' + b"a" * (1 << 20) + b'"}', "over 1 MiB"),
        (b'{"messages": ' + b"[" * 100_000, "200 levels"),
        (gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "ends too soon"),
        ("text".encode("utf-16-le"), "--encoding NAME"),
        ("a\nb".encode("utf-16")[:-1], "from line 2 on"),
        (b'{"messages": [{"role": "user", "content": [{"type": "x"}]}]}', "neither text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xff\xff\xff\xff\x10\x01\0\0", "incomplete"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(quench, model, tmp_path, content, words):
    (tmp_path / "rows").write_bytes(content)
    assert words in texts.refusal(quench, model, tmp_path / "rows", *CHATML)


def test_chats_keep_their_lengths_and_refused_ones_are_counted(quench, model, rows, tmp_path):
    model = texts.with_template(model, tmp_path / "model", STRICT)
    twice = [{"role": "user", "content": "again"}] * 2
    path = rows(*({"messages": chat} for chat in [texts.MESSAGES[0], twice, texts.MESSAGES[1]]))
    report = calibrate(quench, model, tmp_path / "out", "--calib", path, "--samples", 2)
    kept = ["[INST]Hello there[INST]Hi! How can I help?"]
    kept += ["[INST]Be brief.\n\n Größe? 量化 😀\n[INST]\n It is 42. "]
    assert report["calibration_tokens"] == len("".join(kept).encode())
    assert {module["tokens"] for module in report["modules"]} == {report["calibration_tokens"]}
    assert any("left out (1)" in w and "line 2: Roles must" in w for w in report["warnings"])
    options = ["--calib", rows({"messages": twice})]
    assert "no chat" in calibrate(quench, model, tmp_path / "no", *options, code=2)["error"]


def test_several_files_as_options_and_in_a_recipe(quench, model, rows, tmp_path):
    (tmp_path / "data").mkdir()
    first = rows(*[{"text": "a" * 10}] * 9, name="data/a, é.jsonl")
    second = rows(*[{"input_ids": [1] * 100}] * 9, name="data/b.jsonl")
    options = ["--calib", first, "--calib", second, "--samples", 4]
    assert calibrate(quench, model, tmp_path / "one", *options)["calibration_tokens"] == 220
    quench("recipe", *options, "-o", tmp_path / "data" / "recipe.yaml")
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    assert "calib: ['a, é.jsonl', b.jsonl]" in (moved / "recipe.yaml").read_text()
    calibrate(quench, model, tmp_path / "two", "--recipe", moved / "recipe.yaml")
    assert checkpoint.digests(tmp_path / "one") == checkpoint.digests(tmp_path / "two")
    line = quench("recipe", "--recipe", moved / "recipe.yaml", "--arguments").stdout
    assert line.count("--calib") == 2


def test_eval_reads_chats_and_warns_of_overlap(quench, model, rows, tmp_path):
    def chats(name, seed):
        turns = [[{"role": "user", "content": text}] for text in texts.sentences(4, 30, seed)]
        return rows(*({"chosen": chat} for chat in turns), name=name)

    seen, unseen = chats("seen.jsonl", 0), chats("unseen.jsonl", 1)
    layout = ["--text-column", "chosen", "--chat-format", "plain"]
    calibrate(quench, model, tmp_path / "out", "--calib", seen, *layout)
    command = ["eval", tmp_path / "out", "--reference", model, "--json", *layout, "--text", unseen]
    assert "overlaps" not in quench(*command).stderr
    both = quench(*command, "--text", seen)
    assert "overlaps the calibration text" in both.stderr
    lengths = map(len, quench.json("tokenize", model, seen, unseen, *layout))
    assert sum(text["tokens"] for text in both.json) == sum(length - 1 for length in lengths)
