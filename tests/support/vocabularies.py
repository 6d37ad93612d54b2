"""Tokenizers in the files that stand in for tokenizer.json, trained on a few lines of text."""

import base64
import io
import json

from support import needs

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}%s]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}%s]"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def cased_words(but="", ending=""):
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", UPPER % but, LOWER % but
    return f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"


TEKKEN = cased_words() + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
KIMI = (
    r"[\p{Han}]+|"
    + cased_words(r"&&[^\p{Han}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    + SPACES
)
TEKKEN_SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]
TEKKEN_SPECIAL_COUNT = 8
KIMI_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 22: "<think>", 255: "[PAD]"}


def write_config(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def declared(tokens):
    entries = {id: {"content": text, "special": text != "<think>"} for id, text in tokens.items()}
    return {str(id): {**entry, "normalized": False} for id, entry in entries.items()}


def train_bytes(lines, size):
    """{bytes: rank}, as tiktoken takes them, and the same as tokenizers' BPE model."""
    library = needs.module("tokenizers")
    level = library.pre_tokenizers.ByteLevel
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = level(add_prefix_space=False, use_regex=False)
    trainer = library.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(lines, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    merged = [bytes(map(byte_of.get, text)) for text in model["vocab"] if len(text) > 1]
    tokens = [*(bytes([byte]) for byte in range(256)), *merged]
    return {token: rank for rank, token in enumerate(tokens)}, model


def write_vocab(folder, model, kind, **settings):
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    (folder / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")
    count = len(model["vocab"])
    added = declared({count: "<|endoftext|>", count + 1: "<|im_start|>"})
    write_config(folder, tokenizer_class=kind, added_tokens_decoder=added, **settings)


def write_tiktoken(folder, ranks):
    """Kimi's. Returns its special tokens' ids."""
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {len(ranks) + place: text for place, text in KIMI_SPECIALS.items()}
    write_config(
        folder,
        tokenizer_class="TikTokenTokenizer",
        added_tokens_decoder=declared(named),
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    return {text: id for id, text in named.items()}


def write_tekken(folder, ranks, left_out=0):
    config = {
        "pattern": TEKKEN,
        "num_vocab_tokens": len(ranks),
        "default_vocab_size": len(ranks) - left_out + TEKKEN_SPECIAL_COUNT,
        "default_num_special_tokens": TEKKEN_SPECIAL_COUNT,
        "version": "v13",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for token, rank in ranks.items()
    ]
    specials = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(TEKKEN_SPECIALS)
    ]
    whole = {"config": config, "vocab": vocab, "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(whole, indent=1))


def write_sentencepiece(folder, lines, size, **changes):
    """Trained as Llama's was. Returns the library's tokenizer."""
    library, model = needs.module("sentencepiece"), io.BytesIO()
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=size, **settings | changes
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return library.SentencePieceProcessor(model_proto=model.getvalue())
