"""Texts and chats for the readers' tests. With the generated models, ids are UTF-8 bytes."""

import csv
import io
import json
import random
import shutil

from support import needs

WORDS = [
    "the",
    "of",
    "and",
    "quench",
    "scale",
    "round",
    "matrix",
    "naïve",
    "Größe",
    "量化",
    "😀",
    "x=1;",
    "zero",
    "group",
    "layer",
]
WORDS += ['"quoted"', "back\\slash", "line\nbreak", "tab\t"]

CHATS = [
    [("user", "Hello there"), ("assistant", "Hi! How can I help?")],
    [("system", "Be brief."), ("user", " Größe? 量化 😀\n"), ("assistant", "\n It is 42. ")],
    [("user", "One"), ("assistant", "1"), ("user", "Two, 'then' \"3\""), ("assistant", "2\n\n3")],
    [("user", "Why?"), ("assistant", "<think>\nHm.\n</think>\n\nBecause.")],
    [("user", "No answer yet")],
]
MESSAGES = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]


def sentences(count, words=20, seed=0):
    choose = random.Random(seed)
    return [f"{i} " + " ".join(choose.choices(WORDS, k=words)) for i in range(count)]


def chatml(messages):
    return "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_jsonl(path, rows):
    path.write_text(jsonl(rows))
    return path


def table(rows, kind):
    """The rows as the bytes of a jsonl, csv, parquet or arrow file."""
    if kind == "jsonl":
        return jsonl(rows).encode()
    if kind == "csv":
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(
                json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()
            )
        return text.getvalue().encode()
    arrow, stream = needs.module("pyarrow"), io.BytesIO()
    whole = arrow.Table.from_pylist(rows)
    if kind == "parquet":
        needs.module("pyarrow.parquet").write_table(whole, stream, row_group_size=3)
    else:
        with arrow.ipc.new_stream(stream, whole.schema) as writer:
            writer.write_table(whole, max_chunksize=3)
    return stream.getvalue()


def with_template(model, folder, template, **settings):
    """A copy of a model with this chat template in tokenizer_config.json."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return folder


def read(quench, model, *arguments, **options):
    """The documents that quench finds, as text."""
    return [bytes(ids).decode() for ids in quench.json("tokenize", model, *arguments, **options)]


def refusal(quench, model, *arguments, **options):
    return quench.json("tokenize", model, *arguments, code=2, **options)["error"]
