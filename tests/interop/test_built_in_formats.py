"""DeepSeek V3.2 to V4.1 and Kimi K3 come without a chat template, so quench brings its own."""

import copy
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from test_tokenizer import bundled_text, describe, trained  # noqa: F401 (`trained` is a fixture)

from interop.test_chat import QUESTION, TOOL, rendered, with_tools
from interop.test_gguf_models import convert
from interop.test_gguf_tokenizer import AWKWARD, added
from support import checkpoint, llama_cpp, needs, plans, released, texts, vocabularies

long = pytest.mark.long
FORMATS = {
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v4.1",
    "kimi_k3": "kimi-k3",
}
# Kimi's template sorts these keys, and llama.cpp's Jinja cannot.
TOOLS = json.loads(json.dumps(2 * [{"type": "function", "function": TOOL}], sort_keys=True))
THOUGHT = [QUESTION, {"role": "assistant", "reasoning_content": "Hm.", "content": "1"}]
SYSTEM = {"role": "system", "content": "Be brief."}
CALLING = [with_tools(count=count, reasoning_content="Hm.") for count in (1, 2)]
CHATS = [
    *((messages, None) for messages in (THOUGHT, [SYSTEM, *THOUGHT * 2], [*THOUGHT, QUESTION])),
    *((messages, TOOLS) for messages in (*CALLING, CALLING[1][:-1], [SYSTEM, *THOUGHT * 2])),
]


def assert_same_chats(quench, model, tmp_path, judge, *options):
    """judge(messages, tools, thinking) ends with an answer's opening unless an answer is last."""
    rows, wanted = [], []
    for thinking in (True, False):
        for messages, tools in CHATS:
            variables = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
            variables |= {} if thinking else {"enable_thinking": False}
            rows.append({"messages": messages, "tools": tools, "chat_template_kwargs": variables})
            wanted.append(judge(copy.deepcopy(messages), tools, thinking))
    path = texts.write_jsonl(tmp_path / "rows.jsonl", rows)
    for ours, theirs in zip(texts.read(quench, model, path, *options), wanted, strict=True):
        assert ours == theirs


def test_kimi_k3_is_as_in_llama_cpps_template(quench, synthetic_model, tmp_path):
    template = (llama_cpp.source_tree() / "models/templates/Kimi-K3.jinja").read_text()

    def judge(messages, tools, thinking):
        variables = {"thinking": thinking, "thinking_effort": None}
        variables["add_generation_prompt"] = messages[-1]["role"] != "assistant"
        return re.sub("(?<=# Tools\n).*\n", "", rendered(template, messages, tools, **variables))

    assert_same_chats(quench, synthetic_model(), tmp_path, judge, "--chat-format", "kimi-k3")


@long
@pytest.mark.parametrize("family", list(FORMATS)[:3])
def test_deepseek_is_as_in_vllms_encoders(quench, synthetic_model, tmp_path, family):
    """But for the instructions, which stand between the heading and the tools."""
    environment = Path(needs.python_for("vllm")).parents[1]
    (path,) = environment.glob(f"lib/*/site-packages/vllm/tokenizers/{family}_encoding.py")
    encode = runpy.run_path(path)["encode_messages"]

    def judge(messages, tools, thinking):
        if tools:
            first = messages.pop(0) if messages[0] == SYSTEM else {"role": "system", "content": ""}
            messages.insert(0, first | {"tools": tools})
        for message in messages:  # the older two read it by this name
            message["reasoning"] = message.get("reasoning_content")
        prompt = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        options = {} if family == "deepseek_v4" else prompt
        text = encode(messages, "thinking" if thinking else "chat", **options)
        text = re.sub("(?s)(?<=## Tools\n).*?(?=\n### Available|<functions>\n{)", "", text)
        if family == "deepseek_v32":  # as in llama.cpp's template, on which its parser counts
            text = re.sub("</think>$", "<think></think>", text)
        return re.sub("\nYou MUST strictly .*\n", "", text)

    assert_same_chats(quench, synthetic_model(), tmp_path, judge, "--chat-format", FORMATS[family])


def test_a_models_own_template_comes_first(quench, tmp_path):
    model, file = released.write(tmp_path / "model", "kimi_k3"), tmp_path / "model.gguf"
    chat = texts.write_jsonl(tmp_path / "rows.jsonl", [{"messages": THOUGHT}])
    options = ["--format", "gguf", "--scheme", "BF16"]
    assert quench.json("tokenize", model, chat) == quench.json(
        "tokenize", model, chat, "--chat-format", "kimi-k3"
    )
    assert "gets quench's kimi-k3" in str(plans.notes(plans.make(quench, model, *options), "note"))
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert texts.read(quench, model, chat) == ["1"]
    assert "template" not in str(plans.notes(plans.make(quench, model, *options), "note"))
    convert(quench, model, file, "BF16")
    assert llama_cpp.File(file).key("tokenizer.chat_template") == "{{ messages[-1].content }}"


@long
@pytest.mark.parametrize("family", FORMATS)
def test_llama_cpp_prompts_as_quench_calibrates(quench, published_model, tmp_path, family):
    model = published_model(family)
    file = convert(quench, model, tmp_path / "model.gguf", "BF16")
    options = ["--jinja", "-cnv", "-st", "-sys", SYSTEM["content"], "-p", QUESTION["content"]]
    options += ["-n", 1, "-c", 1024, "-t", 1, "--no-warmup", "-fit", "off", "--verbose-prompt"]
    done = llama_cpp.call("llama-completion", "-m", file, *options)
    theirs = [int(id) for id in re.findall(r"(\d+) -> '", done.stderr)]
    row = {"messages": [SYSTEM, QUESTION], "chat_template_kwargs": {"add_generation_prompt": True}}
    chat = texts.write_jsonl(tmp_path / "rows.jsonl", [row])
    assert quench.json("tokenize", model, chat) == [theirs]


def assert_same_ids(quench, model, text, wanted):
    """In the model, in llama.cpp from its GGUF file, and in that file as a model."""
    file = convert(quench, model, model.with_suffix(".gguf"), "BF16")
    (path := model.with_suffix(".txt")).write_text(text)
    assert llama_cpp.tokenize(file, path, "--no-bos") == wanted
    cache = {"XDG_CACHE_HOME": str(model.with_name("cache"))}
    assert all(quench.json("tokenize", each, path, env=cache) == [wanted] for each in (model, file))
    return llama_cpp.File(file)


@long
def test_kimi_k3s_tokenizer(quench, tmp_path):
    """The tokenizer's end token ends a document, and the config's a turn."""
    ranks = vocabularies.train_bytes(bundled_text().splitlines(keepends=True)[::9], 600)[0]
    model = released.write(tmp_path / "model", "kimi_k3", vocab_size=896)
    (model / "tokenizer.json").unlink()
    specials = vocabularies.write_tiktoken(model, ranks)
    turn_end = specials["<|im_end|>"]
    checkpoint.edit_config(model, eos_token_id=turn_end)
    encoding = needs.module("tiktoken").Encoding(
        "", pat_str=vocabularies.KIMI, mergeable_ranks=ranks, special_tokens=specials
    )
    text = bundled_text()[:3000] + "<|im_end|>" + AWKWARD
    file = assert_same_ids(quench, model, text, encoding.encode(text, allowed_special="all"))
    ends = [file.key(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")]
    assert ends == [specials["[EOS]"], turn_end]


@long
def test_deepseek_v41s_tokenizer(quench, trained, tmp_path):  # noqa: F811
    """Its n-gram tables merge the tokens as the converter's code does."""
    tokenizer = describe("deepseek", trained)
    count, marker = len(tokenizer["model"]["vocab"]), "<\uff5cUser\uff5c>"
    tokenizer |= {"post_processor": None, "added_tokens": [added(marker, count, False)]}
    tokenizer["decoder"] = tokenizer["pre_tokenizer"]["pretokenizers"][-1]

    def write(name, merged):
        sizes = {"vocab_size": count + 1, "engram_compressed_vocab_size": merged}
        model = released.write(tmp_path / name, "deepseek_v41", **sizes)
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        return model

    refusal = quench.json("inspect", first := write("first", 1), code=2)["error"]
    shutil.rmtree(first)
    model = write("model", int(re.search(r"has (\d+) tokens that read", refusal)[1]))
    text = bundled_text()[:3000] + marker + AWKWARD
    peer = needs.module("tokenizers").Tokenizer.from_file(str(model / "tokenizer.json"))
    ours = assert_same_ids(quench, model, text, peer.encode(text).ids)
    theirs = llama_cpp.File(llama_cpp.convert(model, tmp_path / "theirs.gguf"))
    for key in ("deepseek41.engram.token_map", "tokenizer.ggml.token_type"):
        assert ours.key(key) == theirs.key(key)
