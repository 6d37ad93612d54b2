"""Data sets as they are saved: the same rows in every format, folders, and what is no text."""

import bz2
import csv
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from support import checkpoint, needs, texts

CHATML = ["--chat-format", "chatml"]
LINES = [*texts.sentences(6), ' "Starts" with a quote; and\tmore ']
FORMATS = ["jsonl", "parquet", "arrow", "csv"]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture
def model(synthetic_model):
    return synthetic_model()


@pytest.fixture
def speaker(model, tmp_path):
    return texts.with_template(model, tmp_path / "speaker", TURNS)


@pytest.fixture
def table(tmp_path):
    """table(rows, format): a new file each time."""

    def write(rows, kind="jsonl"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{kind}"
        path.write_bytes(texts.table(rows, kind))
        return path

    return write


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


@pytest.mark.parametrize("kind", FORMATS)
def test_padding_is_left_out(quench, model, table, kind):
    ids, masks = (
        [[2, 2, 7, 8], [7, 8, -100, 999], [7, 2, 8]],
        [[0, 0, 1, 1], [1, 1, 0, 0], [1, 0, 1]],
    )
    paths = [
        table(
            [{"input_ids": i, "attention_mask": m} for i, m in zip(ids, masks, strict=True)], kind
        ),
        table([{"Attention_Mask": [0.0, 1.0, 1.0], "input_ids": [2, 7, 8]}], kind),
        table([{"input_ids": [7, 8, 7, 8, 2], "attention_mask": [1, 1, 2, 2, 0]}], kind),
        table([{"input_ids": [7, 8], "attention_mask": None}], kind),
        table([{"input_ids": [7, 8, 2], "attention_mask": [True, True, False]}], kind),
    ]
    assert quench.json("tokenize", model, *paths) == [[7, 8]] * 8
    pair = {"chosen_input_ids": [2, 7], "attention_mask": [1, 1], "chosen_attention_mask": [0, 1]}
    named = [table([pair], kind), "--text-column", "chosen_input_ids"]
    assert quench.json("tokenize", model, *named) == [[7]]
    short = table([{"input_ids": [7, 8], "attention_mask": [1]}], kind)
    assert "2 ids, but 1 in its attention mask" in texts.refusal(quench, model, short)


def test_padded_rows_calibrate_and_score_as_bare_ones(quench, model, table, tmp_path):
    bare = [list(range(start, start + 24)) for start in (10, 90)]
    padded = [{"input_ids": [2] * 64 + ids, "attention_mask": [0] * 64 + [1] * 24} for ids in bare]
    files = {"bare": table([{"input_ids": ids} for ids in bare]), "padded": table(padded)}
    found = []
    for name, path in files.items():
        options = ["--method", "gptq", "--calib", path, "--seq-len", 32, "--no-reuse"]
        quench.convert(model, tmp_path / name, *options)
        score = quench.json("eval", tmp_path / name, "--reference", model, "--text", path)
        found.append((checkpoint.digests(tmp_path / name)["model.safetensors"], score["tokens"]))
    assert found[0] == found[1] and found[0][1] == 46


def test_rows_of_ids_too_long_to_wait_for_their_mask(quench, model, table):
    ids = [i % 251 for i in range(2**18 + 5)]
    path = table([{"input_ids": ids, "attention_mask": [1] * len(ids)}])
    assert quench.json("tokenize", model, path) == [ids]
    path = table([{"input_ids": ids, "attention_mask": [0] + [1] * (len(ids) - 1)}])
    assert "remove the padding" in texts.refusal(quench, model, path)


@pytest.mark.parametrize("kind", FORMATS)
def test_text_and_chats_in_every_format(quench, model, table, kind):
    lines = [*LINES, None, texts.sentences(1, 15_000)[0]]
    path = table([{"id": i, "tags": ["a"], "text": line} for i, line in enumerate(lines)], kind)
    assert texts.read(quench, model, path) == [line or "" for line in lines]
    path = table([{"messages": chat} for chat in texts.MESSAGES], kind)
    assert texts.read(quench, model, path, *CHATML) == list(map(texts.chatml, texts.MESSAGES))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_column_of_a_rows_text_is_read(quench, speaker, table, kind):
    question, answer = turns(("user", "Q")), turns(("assistant", "A"))
    chat, other = question + answer, turns(("assistant", "no"))
    earlier = turns(("user", "q"), ("assistant", "a"))
    layouts = [
        ({"question": "Q", "answer": "A", "id": "7"}, chat),
        ({"input": "Q", "output": "A"}, chat),
        ({"instruction": "Q", "completion": "A"}, chat),
        ({"prompt": question, "completion": answer}, chat),
        ({"prompt": question, "chosen": answer, "rejected": other}, chat),
        ({"prompt": "Q", "chosen": chat, "rejected": question + other}, chat),
        ({"chosen": chat, "rejected": question + other}, chat),
        ({"conversations": question, "chosen": answer[0], "rejected": other[0]}, chat),
        ({"messages": chat, "prompt": "no", "answer": "no"}, chat),
        ({"instruction": "Q", "output": "A", "prompt": "### Q ### A"}, chat),
        ({"question": "Q", "answers": {"text": ["A", "no"], "start": [1, 2]}}, chat),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, turns(("system", "S")) + chat),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, earlier + chat),
        (
            {"instruction": "Q", "input": "I", "context": "C", "solution": "S", "answer": "A"},
            turns(("user", "Q\n\nI\n\nC"), ("assistant", "S\n\nA")),
        ),
        (
            {"problem": "Q", "reasoning": "R", "answer": "A"},
            question + turns(("assistant", "<think>\nR\n</think>\n\nA")),
        ),
    ]
    if kind == "csv":  # whose cells are strings, and so need no one type
        layouts = [layout for layout in layouts if "answers" not in layout[0]]
    found = texts.read(quench, speaker, *(table([row], kind) for row, _ in layouts))
    assert found == [texts.chatml(expected) for _, expected in layouts]


def test_two_columns_as_one_text(quench, model, speaker, table):
    cut = table([{"prompt": "The sky is", "completion": " blue."}])
    whole = table([{"prompt": "The sky is", "chosen": "The sky is blue.", "rejected": "no"}])
    alone = table([{"chosen": "The sky is blue.", "rejected": "no"}])
    assert texts.read(quench, speaker, cut, whole, alone) == ["The sky is blue."] * 3
    for names in ("prompt,completion", "prompt+completion"):
        assert texts.read(quench, speaker, cut, "--text-column", names)[0].endswith(" blue.")
    assert texts.read(quench, speaker, cut, "--text-column", "prompt") == ["The sky is"]
    chat = texts.chatml(turns(("user", "The sky is"), ("assistant", " blue.")))
    assert texts.read(quench, speaker, cut, "--chat-format", "template") == [chat]
    assert texts.read(quench, model, table([{"question": "Q", "answer": "A"}])) == ["Q\n\nA"]
    answered, labelled = ({"text": "Q", name: "A"} for name in ("response", "target"))
    assert texts.read(quench, speaker, table([answered]), table([labelled])) == ["Q\n\nA", "Q"]
    own = table([{"reply": "A", "instruction": "Q"}])
    assert "--text-column instruction+reply" in texts.refusal(quench, speaker, own)
    assert texts.read(quench, speaker, own, "--text-column", "instruction+reply") == ["Q\n\nA"]
    assert "no column" in texts.refusal(quench, speaker, own, "--text-column", "reply+x")


def spreadsheet(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


def test_tables_as_spreadsheets_save_them(quench, model, tmp_path):
    rows = [("id", " Text ", "note"), *((i, line, "a, b") for i, line in enumerate(LINES))]
    plain = spreadsheet(rows)
    savings = {
        "marked.csv": plain.encode("utf-8-sig"),
        "semicolons.CSV": ("sep=;\r\n" + spreadsheet(rows, delimiter=";")).encode(),
        "titled.csv": f"Export of 3 May,,\r\n,,\r\n{plain},,\r\n \r\n".encode(),
        "unicode text.txt": spreadsheet(rows, delimiter="\t").encode("utf-16"),
        "mac.csv": spreadsheet(rows, lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
        "joined.csv.gz": gzip.compress(
            (spreadsheet(rows[:3]) + spreadsheet(rows[:1] + rows[3:])).encode()
        ),
        "one column.csv": spreadsheet([row[1:2] for row in rows], delimiter=";").encode(),
        "nameless": plain.rstrip().encode(),
    }
    for name, content in savings.items():
        (tmp_path / name).write_bytes(content)
        assert texts.read(quench, model, tmp_path / name) == LINES, name
    (tmp_path / "raw.tsv").write_text('id\ttext\n1\ta 5" nail\n')
    assert texts.read(quench, model, tmp_path / "raw.tsv") == ['a 5" nail']
    (tmp_path / "typed.csv").write_text('id, text\n1, a\n2, "b, c"\n')
    assert texts.read(quench, model, tmp_path / "typed.csv") == ["a", "b, c"]
    (tmp_path / "prose").write_text("Yes, text\nis, as you see, prose.\n")
    assert texts.read(quench, model, tmp_path / "prose") == [(tmp_path / "prose").read_text()]


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("a.csv", "id,body\n1,a\n", "--text-column one of id, body"),
        ("a.txt", "id\tbody\n1\ta b\n", "--text-column one of id, body"),
        ("a.txt", "id,text\n1,a, b\n", "line 2: the row has 3 cells"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: the row has 3 cells, and the header 2"),
        ("a.tsv", "id\ttext\n1\ta\nb\n", "line 3: the row has 1 cells"),
        ("a.csv", 'id,text\n1,a\n\n2,"b\n3,c\n', "line 4: a quote is out of place"),
        ("a.tsv", 'id\ttext\n1\t"Go," he said\n', "line 2: a quote is out of place"),
        ("a.csv", 'text\n"' + "a\n" * 2**21, "over 4 MiB"),
        ("a.csv", 'input_ids\n"[1 2 ... 9]"\n', "a whole list of numbers"),
        ("a.csv", "messages\n\"[{'role': 'user', 'content': 'a'}]\"\n", "messages in JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_tables_that_cannot_be_read(quench, model, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    assert words in texts.refusal(quench, model, tmp_path / name, *CHATML)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["csv", "arrow"])
def test_the_largest_rows_stay_within_the_plan(quench, model, table, tmp_path, kind):
    path = table([{"text": "word " * 800_000}] * 3, kind)
    recipe = ["--method", "gptq", "--calib", path, "--samples", 2, "--seq-len", 16, "--threads", 1]
    predicted = quench.json("plan", model, *recipe)["ram_peak_bytes"]
    peak = quench.measure("run", model, "-o", tmp_path / "out", *recipe)[1]
    assert peak <= predicted <= 1.1 * peak + (32 << 20)


def test_folders_that_datasets_saves(quench, model, tmp_path):
    datasets = needs.module("datasets")
    train = datasets.Dataset.from_dict({"text": LINES, "n": range(len(LINES))})
    test = datasets.Dataset.from_dict({"text": ["held out"], "n": [0]})
    train.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "cached"})
    datasets.DatasetDict(test=test, train=train).save_to_disk(tmp_path / "both")
    assert texts.read(quench, model, tmp_path / "one", tmp_path / "both") == LINES * 2
    assert texts.read(quench, model, tmp_path / "both" / "test") == ["held out"]


def test_folders_of_shards(quench, model, tmp_path):
    def folder(name, files):
        for file, line in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            kind = file.rpartition(".")[2]
            content = texts.table([{"text": line}], kind) if kind in FORMATS else line.encode()
            (tmp_path / name / file).write_bytes(content)
        return tmp_path / name

    shards = {f"data/train-0000{i}-of-00002.parquet": line for i, line in enumerate("ab")}
    others = ["data/test-00000-of-00001.parquet", "README.md", ".cache/train.jsonl", "_SUCCESS"]
    assert texts.read(quench, model, folder("a", shards | dict.fromkeys(others, "no"))) == [
        "a",
        "b",
    ]
    notes = folder("b", {"1.txt": "a", "2 dev notes.txt": "b", "3.txt": "", "x/4.csv": "c"})
    assert texts.read(quench, model, notes) == ["a", "b", "c"]
    report = quench.convert(model, tmp_path / "out", "--method", "gptq", "--calib", notes)
    assert report["calibration_tokens"] == 3
    unclear = folder("c", dict.fromkeys(["train.jsonl", "test.jsonl", "more.jsonl"], "a"))
    assert "more.jsonl is one" in texts.refusal(quench, model, unclear)
    assert "has no Parquet" in texts.refusal(quench, model, folder("d", {"a.pdf": "%PDF-"}))


def test_a_folders_probe_is_kept_by_its_contents(quench, model, tmp_path):
    (tmp_path / "data").mkdir()
    options = ["--calib", tmp_path / "data", "--samples", 2, "--seq-len", 32, "--threads", 1]
    probed = []
    for line in (LINES[0], LINES[0], LINES[1]):
        (tmp_path / "data" / "a.txt").write_text(line)
        probed.append(quench.json("probe", model, *options)["probed"])
    assert probed == [True, False, True]


def test_arrow_that_cannot_be_read(quench, model, table, tmp_path):
    arrow, path = needs.module("pyarrow"), table([{"text": line} for line in LINES], "arrow")
    path.write_bytes(path.read_bytes()[:-30])
    assert "incomplete" in texts.refusal(quench, model, path)
    write = needs.module("pyarrow.feather").write_feather
    coded = arrow.array(["a"]).dictionary_encode()
    write(arrow.table({"kind": coded, "text": ["b"]}), path, compression="uncompressed")
    assert texts.read(quench, model, path) == ["b"]
    assert "as a dictionary" in texts.refusal(quench, model, path, "--text-column", "kind")
    write(arrow.table({"text": ["b"]}), path)
    assert "Feather" in texts.refusal(quench, model, path)


def archive(opener, add):
    stream = io.BytesIO()
    with opener(stream) as opened:
        add(opened)
    return stream.getvalue()


PROSE = "\n".join(LINES).encode()
TAR = archive(
    lambda stream: tarfile.open(fileobj=stream, mode="w"),  # noqa: SIM115
    lambda tar: tar.addfile(tarfile.TarInfo("empty.txt")),
)
PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in to go on</body></html>"
NOT_PROSE = [
    (TAR, "a tar archive"),
    (gzip.compress(TAR), "a tar archive"),
    (archive(lambda s: zipfile.ZipFile(s, "w"), lambda z: z.writestr("a", PROSE)), "a zip archive"),
    (bz2.compress(PROSE), "bzip2"),
    (lzma.compress(PROSE), "xz"),
    (gzip.compress(gzip.compress(PROSE)), "gzip"),
    (b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "a PDF"),
    (rb"{\rtf1\ansi Some words}", "RTF"),
    (PAGE.encode(), "a web page"),
    (PAGE.encode("utf-16"), "a web page"),
    (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "a web page or XML"),
    (b"404: Not Found", "error message"),
    (b"Entry not found", "error message"),
    (b'{\n "error": "Invalid credentials"\n}', "one of error"),
    (b'{"text": "cut sho', "bad JSON"),
    (b"{'text': 'a'}\n{'text': 'b'}\n", "json.dumps"),
    (gzip.compress(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    (b"/annex/objects/SHA256E-s5--ab.txt\n", "git annex get"),
    (b"\x08\0\0\0\0\0\0\0{}      ", "zero bytes"),
]


def test_what_is_not_prose_is_refused(quench, model, tmp_path):
    path = tmp_path / "text"
    for content, words in NOT_PROSE:
        path.write_bytes(content)
        assert words in texts.refusal(quench, model, path)
    score = quench.json("eval", model, "--reference", model, "--text", path, code=2)
    assert "zero bytes" in score["error"]
    path = tmp_path / "rows.jsonl"
    path.write_text("Your quota is used up.")
    assert "failed download" in texts.refusal(quench, model, path)


def test_prose_that_only_looks_like_something_else(quench, model, tmp_path):
    samples = ["<s>Hello", "<|im_start|>user", "GGUF is a format.", "PK is a name.", "[1] A note."]
    samples += ["Not found in any book, " + "and so on " * 50, "x" * 256 + "mustard"]
    paths = [tmp_path / f"{i}.txt" for i in range(len(samples))]
    for path, text in zip(paths, samples, strict=True):
        path.write_text(text)
    assert texts.read(quench, model, *paths) == samples
