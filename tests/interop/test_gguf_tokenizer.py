"""llama-tokenize, given quench's GGUF file, cuts text as quench does."""

import json

import pytest
from test_tokenizer import (  # noqa: F401 (`trained` is a fixture)
    LLAMA3,
    MARK,
    STYLES,
    bundled_text,
    byte_level,
    describe,
    split,
    trained,
)

from support import llama_cpp, synthetic

NAMES = {
    "llama3": "llama-bpe",
    "qwen": "qwen2",
    "olmoe": "gpt-2",
    "tekken": "tekken",
    "deepseek": "deepseek-v3",
    "llama2": "default",
    "mistral": "default",
    "gemma3": "default",
}
QUICK = ("llama3", "llama2")
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
AWKWARD = "It's 1234567 o'clock:\n\n    \tHTTPServer/v2 caf\u00e9 \u65e5\u672c\u8a9e \U0001f52c  x"


def added(content, id, special):
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"id": id, "content": content, "special": special, **flags}


def write_model(folder, tokenizer, **files):
    """Two tokens are added, and ten rows of the embedding have none."""
    count = len(tokenizer["model"]["vocab"])
    synthetic.write(folder, **TINY, vocab_size=count + 12)
    extra = [added("<|turn|>", count, True), added("<think>", count + 1, False)]
    files["tokenizer"] = {"post_processor": None, **tokenizer, "added_tokens": extra}
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def convert(quench, model):
    output = quench.database.with_name("model.gguf")
    quench("run", model, "-o", output, "--format", "gguf", "--scheme", "BF16")
    return output


def assert_same_ids(quench, model, output, markers=""):
    text = output.with_name("text.txt")
    text.write_text("\n".join(bundled_text().splitlines()[::12]) + markers + AWKWARD)
    (ours,) = quench.json("tokenize", model, text)
    assert llama_cpp.tokenize(output, text, "--no-bos") == ours


@pytest.mark.parametrize(
    "style", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in NAMES]
)
def test_every_style(quench, trained, tmp_path, style):  # noqa: F811
    model = write_model(tmp_path / "model", describe(style, trained))
    output = convert(quench, model)
    assert llama_cpp.File(output).key("tokenizer.ggml.pre") == NAMES[style]
    # After a marker llama.cpp always adds the space that Mistral's adds only at the start.
    assert_same_ids(quench, model, output, "" if style == "mistral" else "<|turn|>a<think>")


@pytest.mark.long
def test_lagunas_line_breaks_and_end_of_turn(quench, trained, tmp_path):  # noqa: F811
    tokenizer = json.loads(json.dumps(describe("qwen", trained)))
    breaks = {"Regex": r"(?:\r?\n)+(?!\r?\n)"}
    step = {"type": "Split", "pattern": breaks, "behavior": "MergedWithNext", "invert": False}
    tokenizer["pre_tokenizer"]["pretokenizers"].insert(0, step)
    model = write_model(tmp_path / "model", tokenizer)
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace("<think>", "</assistant>"))
    output = convert(quench, model)
    end = len(tokenizer["model"]["vocab"]) + 1
    assert llama_cpp.File(output).key("tokenizer.ggml.token_type")[end] == 3  # not printed
    assert llama_cpp.File(output).key("tokenizer.ggml.pre") == "laguna"
    assert_same_ids(quench, model, output)


@pytest.mark.long
@pytest.mark.parametrize("name", ["smollm", "granite"])
def test_real_tokenizers(quench, request, name):
    model = request.getfixturevalue(name)
    output = convert(quench, model)
    assert_same_ids(quench, model, output, "<|im_start|><|start_of_role|>user<|end_of_text|>")
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    assert llama_cpp.File(output).key("tokenizer.chat_template") == template


def test_special_tokens_and_templates(quench, trained, tmp_path):  # noqa: F811
    tokenizer = describe("llama3", trained)
    count = len(tokenizer["model"]["vocab"])
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"start": {"ids": [7]}},
    }
    templates = [{"name": "default", "template": "plain"}, {"name": "tool use", "template": "t"}]
    model = write_model(
        tmp_path / "model",
        tokenizer,
        tokenizer_config={"eos_token": {"content": "<|turn|>"}, "chat_template": templates},
        generation_config={"eos_token_id": [count, 5, 6]},
    )
    output = convert(quench, model)
    file = llama_cpp.File(output)
    ids = [file.key(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")]
    assert ids == [7, count, 5, 6]
    assert file.key("tokenizer.ggml.token_type")[count - 1 : count + 3] == [1, 3, 4, 5]
    assert file.key("tokenizer.chat_template") == "plain"
    assert file.key("tokenizer.chat_template.tool_use") == "t"
    (tmp_path / "word.txt").write_text("word")
    assert llama_cpp.tokenize(output, tmp_path / "word.txt")[0] == 7

    output.unlink()
    (model / "chat_template.jinja").write_text("{{ messages }}\u00e9\n")
    file = llama_cpp.File(convert(quench, model))
    assert file.key("tokenizer.chat_template") == "{{ messages }}\u00e9\n"
