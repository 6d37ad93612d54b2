"""The reference data's files as plain text. Chats get no template, whose date would vary."""

import json

from support import SHARED

DATA = SHARED / "data"
SUFFIXES = (".raw", ".txt", ".json", ".jsonl")


def conversations(path):
    text = path.read_text()
    rows = json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines())
    for row in rows:
        turns = [f"{turn['role']}: {turn['content']}" for turn in row.get("messages", ())]
        turns += [f"{turn['from']}: {turn['value']}" for turn in row.get("conversations", ())]
        yield "\n\n".join(turns)


def read(path):
    is_chat = path.suffix in (".json", ".jsonl")
    return "\n\n".join(conversations(path)) if is_chat else path.read_text()


def every_file():
    return sorted(path for path in DATA.iterdir() if path.suffix in SUFFIXES)


def mixed_chats():
    """Plain and tool-calling conversations in turn."""
    kinds = [conversations(DATA / f"{name}_en_demo.json") for name in ("kto", "glaive_toolcall")]
    return "\n\n".join(chat for pair in zip(*kinds, strict=True) for chat in pair)
