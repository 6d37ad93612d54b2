"""The reference data's files as plain text, and its chats as messages."""

import json

from support import SHARED

DATA = SHARED / "data"
SUFFIXES = (".raw", ".txt", ".json", ".jsonl")
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def is_chat(path):
    return path.suffix in (".json", ".jsonl")


def turns(path):
    """Of each chat, the pairs of speaker and words."""
    text = path.read_text()
    for row in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
        own = [(turn["role"], turn["content"]) for turn in row.get("messages", ())]
        yield own + [(turn["from"], turn["value"]) for turn in row.get("conversations", ())]


def conversations(path):
    return ("\n\n".join(f"{speaker}: {words}" for speaker, words in chat) for chat in turns(path))


def messages(path):
    for chat in turns(path):
        yield [{"role": ROLES.get(speaker, speaker), "content": words} for speaker, words in chat]


def read(path):
    return "\n\n".join(conversations(path)) if is_chat(path) else path.read_text()


def every_file():
    return sorted(path for path in DATA.iterdir() if path.suffix in SUFFIXES)


def mixed_chats():
    """Plain and tool-calling conversations in turn."""
    kinds = [conversations(DATA / f"{name}_en_demo.json") for name in ("kto", "glaive_toolcall")]
    return "\n\n".join(chat for pair in zip(*kinds, strict=True) for chat in pair)
