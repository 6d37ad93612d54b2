"""Chats against transformers' apply_chat_template."""

import datetime
import json

import pytest

import support
from support import llama_cpp, needs, texts
from support.templates import LANGUAGE

DATE = datetime.date(2024, 7, 26)
PROPERTIES = {
    "x": {"type": "integer", "description": "The first <number>, Größe.", "default": 1.5},
    "unit": {"type": "string", "description": "It's a unit.", "enum": ["m", "km"]},
    "more": {"type": "array", "description": "Others.", "items": {"type": "number"}},
    "how": {"type": "object", "description": "Options.", "properties": {"up": {"type": "boolean"}}},
}
PROPERTIES["how"]["additionalProperties"] = {"type": "string"}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["x"]}
TOOL = {"name": "add", "description": "Adds 'numbers'.", "parameters": PARAMETERS}
ARGUMENTS = {"x": 1, "unit": "m", "more": [2.5, 3], "how": {"up": True}}
QUESTION = {"role": "user", "content": "1 + 0?"}


def with_tools(arguments=ARGUMENTS, count=1, ids=True, **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}] * count
    calls = [call | {"id": f"abcdefgh{i}"} if ids else call for i, call in enumerate(calls)]
    result = {"role": "tool", "name": "add", "content": "1"}
    return [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls, **more},
        *(result | {"tool_call_id": call["id"]} if ids else result for call in calls),
        {"role": "assistant", "content": "It is 1.", **more},
    ]


def rendered(template, messages, tools=None, **variables):
    utilities = needs.module("transformers.utils.chat_template_utils")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": DATE.strftime}
    chats, _ = utilities.render_jinja_template(
        [messages], tools=tools, chat_template=template, **settings, **variables
    )
    return chats[0]


@pytest.fixture
def chats(tmp_path):
    return texts.write_jsonl(tmp_path / "chats.jsonl", [{"messages": m} for m in texts.MESSAGES])


@pytest.fixture
def speaking(synthetic_model, tmp_path):
    """speaking(template): a model that has it."""
    return lambda template: texts.with_template(synthetic_model(), tmp_path / "model", template)


@pytest.mark.parametrize("part", LANGUAGE)
def test_the_template_language(quench, speaking, chats, part):
    found = texts.read(quench, speaking(LANGUAGE[part]), chats)
    assert found == [rendered(LANGUAGE[part], messages) for messages in texts.MESSAGES]


def assert_same_tokens(quench, folder, path, conversations):
    # AutoTokenizer would rebuild the pipeline; this class takes tokenizer.json as it is.
    tokenizer = needs.module("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    options = {"return_dict": False, "strftime_now": DATE.strftime}
    expected = [tokenizer.apply_chat_template(chat, **options) for chat in conversations]
    assert quench.json("tokenize", folder, path) == expected


@pytest.mark.parametrize("name", ["smollm", pytest.param("granite", marks=pytest.mark.long)])
def test_real_models_token_for_token(quench, request, chats, name):
    folder = request.getfixturevalue(name)
    assert_same_tokens(quench, folder, chats, texts.MESSAGES)
    path = support.SHARED / "data" / "kto_en_demo.json"
    if path.exists():
        rows = json.loads(path.read_text())
        assert_same_tokens(quench, folder, path, [row["messages"] for row in rows])


THOUGHTS = [
    *({name: "R", "content": "A"} for name in ("reasoning_content", "thinking", "reasoning")),
    {"thought": "R", "content": "A"},
    {"reasoning_details": [{"type": "reasoning.text", "text": "R"}], "content": "A"},
    {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
    {"content": [{"type": "reasoning", "text": "R"}, "A"]},
    {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, "A"]},
    {"content": [{"text": "R", "thought": True}, {"text": "A"}]},
]
IN_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.thinking ~ '|' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning", "parts", "none"])
def test_reasoning_reaches_the_template_in_any_form(quench, speaking, tmp_path, name):
    turn = IN_PARTS if name == "parts" else "{{ m.NAME ~ '|' if m.NAME }}{{ m.content }}"
    template = "{% for m in messages %}" + turn.replace("NAME", name) + "{% endfor %}"
    chats = [[QUESTION, {"role": "assistant", **thought}] for thought in THOUGHTS]
    path = texts.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    found, tagged = texts.read(quench, speaking(template), path), "<think>\nR\n</think>\n\nA"
    if name == "none":  # a template without reasoning ignores the fields, as in transformers
        assert found == [rendered(template, chat) for chat in chats[:3]] + ["1 + 0?" + tagged] * 6
        plain = texts.read(quench, speaking(template), path, "--chat-format", "plain")
        assert plain == ["<s>1 + 0?\n\n" + tagged] * len(chats)
    else:
        assert found == ["1 + 0?R|A"] * len(chats)


def test_all_that_a_row_gives_the_template(quench, synthetic_model, tmp_path):
    usual = (
        "{{ sep_token }}{{ enable_thinking }}{{ documents }}{% for m in messages %}"
        "{{ m.role == 'developer' }}{{ m.plan }}{% for p in m.content %}{{ p.text }}{% endfor %}"
        "{% endfor %}"
    )
    named = [{"name": "default", "template": usual}, {"name": "tool_use", "template": "tools"}]
    model = texts.with_template(synthetic_model(), tmp_path / "model", named, sep_token="#")
    row = {
        "messages": [{"role": "developer", "content": "a", "plan": "b"}],
        "documents": [{"t": 1}],
    }
    row["chat_template_kwargs"] = {"enable_thinking": False}
    path = texts.write_jsonl(tmp_path / "rows.jsonl", [row, row | {"tools": [TOOL]}])
    assert texts.read(quench, model, path) == ["#False[{'t': 1}]Trueba", "tools"]


@pytest.mark.parametrize(
    "lack", ["m.content | wordwrap", "m.content.zfill(3)", "'{:>4}'.format(1)", "'7' | int(0, 8)"]
)
def test_what_we_lack_stops_the_run_and_rewrites_no_chat(quench, speaking, tmp_path, lack):
    template = "{% for m in messages %}{{ LACK if m.role == 'system' }}{{ m.content }}{% endfor %}"
    template = template.replace("LACK", lack)
    assert rendered(template, texts.MESSAGES[1])
    path = texts.write_jsonl(tmp_path / "rows.jsonl", [{"messages": m} for m in texts.MESSAGES])
    options = ["--method", "gptq", "--calib", path]
    error = quench.convert(speaking(template), tmp_path / "out", *options, code=2)["error"]
    assert "line 2: " in error and "is not supported (line 1 of the template)" in error


@pytest.mark.long
def test_every_template_of_llama_cpp(quench, speaking, tmp_path):
    """Whatever transformers renders, quench renders the same."""
    tools = [{"type": "function", "function": TOOL}]
    thinking = [QUESTION, {"role": "assistant", "reasoning": "Hm.", "content": "1"}]
    cases = [(messages, None) for messages in [*texts.MESSAGES, thinking, thinking * 2]]
    calling = [with_tools(), with_tools(count=2), with_tools(json.dumps(ARGUMENTS))]
    calling += [with_tools(ids=False), with_tools(reasoning="Hm.")]
    files = sorted((llama_cpp.source_tree() / "models" / "templates").glob("*.jinja"))
    # Some templates take only a certain prompt, or need variables of their own.
    languages = {"type": "text", "text": "Hi", "source_lang_code": "en", "target_lang_code": "de"}
    own = {
        "translategemma": ([{"role": "user", "content": [languages]}], {}),
        "firefunction": (with_tools(), {"functions": "[]", "datetime": "today"}),
    }
    compared, unrendered, wrong = 0, [], []
    for file in files:
        template, rows, expected = file.read_text(), [], []
        # Where a template has no place for calls, quench keeps them as the assistant's words.
        chats = [*texts.MESSAGES[:2], *(calling if "tool_calls" in template else [])]
        chat, variables = next((own[key] for key in own if key in file.name), ([QUESTION], {}))
        for messages, offered in [*cases, (chat, None), *((each, tools) for each in chats)]:
            if "'thinking' %}" in template and "reasoning" in messages[-1]:
                continue  # it reads reasoning only as a part, which transformers would not make
            try:
                expected.append(rendered(template, messages, offered, **variables))
            except Exception:  # a template raises what it likes
                continue
            rows.append({"messages": messages, "tools": offered, "chat_template_kwargs": variables})
        if not rows:
            unrendered.append(file.name)
            continue
        path = texts.write_jsonl(tmp_path / "rows.jsonl", rows)
        found = quench.json("tokenize", speaking(template), path, code=None)
        compared += len(rows)
        if found != [list(text.encode()) for text in expected]:
            wrong.append((file.name, found.get("error") if isinstance(found, dict) else ""))
    print(f"{compared} chats of {len(files)} templates; transformers renders none of {unrendered}")
    assert files and not wrong
    assert all(name.endswith("-tts.jinja") for name in unrendered)  # they call llama.cpp itself
