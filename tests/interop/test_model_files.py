"""What a model says outside its weights reaches every format."""

import json
import shutil

import numpy as np
import pytest

from support import adapters, checkpoint, llama_cpp, needs, peer

RTN = ["--method", "rtn"]
GGUF = [*RTN, "--format", "gguf", "--scheme", "F32"]
MLC = [*RTN, "--format", "mlc"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "Bye"},
]
TEMPLATE = (
    "{% for m in messages %}## {{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}## assistant\n{% endif %}"
)
TEXT = "<|turn|>Hi <|stop|>ab<extra>"


def save(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def load(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def edit_tokenizer(folder, **changes):
    save(folder, tokenizer=load(folder, "tokenizer") | changes)


def tokenizer_of(folder):
    return needs.module("transformers").AutoTokenizer.from_pretrained(folder)


def added(text, number, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": True, **plain, **flags}


@pytest.fixture
def model(synthetic_model, tmp_path):
    """With spare rows in the embedding, and the one merge that llama.cpp insists on."""
    folder = shutil.copytree(synthetic_model(vocab_size=272, eos_token_id=2), tmp_path / "model")
    tokenizer = load(folder, "tokenizer")
    tokenizer["model"]["vocab"]["ab"] = 256
    tokenizer["model"]["merges"] = ["a b"]
    save(folder, tokenizer=tokenizer)
    return folder


def gguf_of(quench, model, *options):
    output = model.parent / "out.gguf"
    output.unlink(missing_ok=True)
    quench.convert(model, output, *GGUF, *options)
    return output


def mlc_prompt(conversation, turns):
    """As MLC's runtime puts a chat together."""
    has_system = turns[0]["role"] == "system"
    system = turns[0]["content"] if has_system else conversation["system_message"]
    text = conversation["system_template"].replace("{system_message}", system)
    assert conversation["add_role_after_system_message"]
    for turn in turns[has_system:]:
        role = turn["role"]
        text += conversation["roles"][role] + conversation["role_content_sep"]
        text += conversation["role_templates"][role].replace(f"{{{role}_message}}", turn["content"])
        text += conversation["seps"][-(role == "assistant")]
    return text + conversation["roles"]["assistant"] + conversation["role_empty_sep"]


# ---- Added tokens ----

DECLARED = {"258": {"content": "<|stop|>", "lstrip": True, "special": True}}
DECLARED["257"] = {"content": "<|turn|>", "special": True}
ADDED = {
    "declared": {"tokenizer_config": {"added_tokens_decoder": DECLARED}},
    "older": {"added_tokens": {"<|stop|>": 258, "<|turn|>": 257}},
    "named": {
        "tokenizer_config": {"additional_special_tokens": ["<extra>", "ab"]},
        "special_tokens_map": {"pad_token": {"content": "<|turn|>"}},
    },
}


@pytest.mark.parametrize("kind", ADDED)
def test_tokens_added_outside_tokenizer_json(quench, model, tmp_path, kind):
    settings = load(model, "tokenizer_config") | {"eos_token": "<|stop|>"}
    save(model, **ADDED[kind])
    save(model, tokenizer_config=settings | ADDED[kind].get("tokenizer_config", {}))
    reference, file = tokenizer_of(model), tmp_path / "text.txt"
    assert reference.eos_token_id > 256
    file.write_text(TEXT)
    assert quench.json("tokenize", model, file) == [reference.encode(TEXT)]

    file.write_text(TEXT.replace(" ", ""))  # a GGUF file has no lstrip
    output = gguf_of(quench, model)
    assert llama_cpp.tokenize(output, file) == reference.encode(file.read_text())
    assert llama_cpp.File(output).key("tokenizer.ggml.eos_token_id") == reference.eos_token_id

    quench.convert(model, tmp_path / "mlc", *MLC)
    alone = needs.module("tokenizers").Tokenizer.from_file(str(tmp_path / "mlc/tokenizer.json"))
    assert alone.encode(TEXT).ids == reference.encode(TEXT)
    config = load(tmp_path / "mlc", "mlc-chat-config")
    assert config["active_vocab_size"] == len(reference)
    assert reference.eos_token_id in config["conv_template"]["stop_token_ids"]


def test_an_id_that_transformers_would_change_is_refused(quench, model, tmp_path):
    save(model, added_tokens={"<|turn|>": 265})
    assert tokenizer_of(model).encode("<|turn|>") == [257]
    message = quench.convert(model, tmp_path / "out", *GGUF, code=2)["error"]
    assert "265" in message and "257" in message


# ---- An adapter's tokenizer ----


@pytest.fixture
def adapter(model, tmp_path):
    """It brought an end token and a template, and the base's files would override both."""
    folder = adapters.random(model, tmp_path / "adapter")
    shutil.copy(model / "tokenizer.json", folder)
    edit_tokenizer(folder, added_tokens=[added("<|done|>", 257)])
    own = {"eos_token": "<|done|>", "chat_template": TEMPLATE}
    save(folder, tokenizer_config=load(model, "tokenizer_config") | own)
    save(model, special_tokens_map={"eos_token": "ab"}, generation_config={"eos_token_id": 2})
    (model / "chat_template.jinja").write_text("the base's")
    return folder


def test_an_adapters_tokenizer_in_a_folder(quench, model, adapter, tmp_path):
    output = tmp_path / "out"
    quench.convert(model, output, *RTN, "--adapter", adapter)
    tokenizer = tokenizer_of(output)
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (257, TEMPLATE)
    assert load(output, "generation_config")["eos_token_id"] == [257, 2]
    assert load(output, "config")["eos_token_id"] == 257

    save(adapter, generation_config={"eos_token_id": 257, "top_k": 3})
    save(adapter, tokenizer_config=load(model, "tokenizer_config"))
    (model / "chat_template.jinja").unlink()
    save(model, tokenizer_config={"chat_template": "the base's"})
    quench.convert(model, tmp_path / "plain", *RTN, "--adapter", adapter)
    assert tokenizer_of(tmp_path / "plain").chat_template == "the base's"
    assert load(tmp_path / "plain", "generation_config")["top_k"] == 3


def test_an_adapters_tokenizer_in_gguf_and_mlc(quench, model, adapter, tmp_path):
    file = llama_cpp.File(gguf_of(quench, model, "--adapter", adapter))
    assert [file.key(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot")] == [257, 2]
    assert file.key("tokenizer.ggml.tokens")[257] == "<|done|>"
    assert file.key("tokenizer.chat_template") == TEMPLATE

    quench.convert(model, tmp_path / "mlc", *MLC, "--adapter", adapter)
    conversation = load(tmp_path / "mlc", "mlc-chat-config")["conv_template"]
    assert conversation["stop_token_ids"] == [257, 2]
    assert mlc_prompt(conversation, CHAT) == tokenizer_of(adapter).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )


def test_an_adapters_tokenizer_calibrates(quench, model, adapter, tmp_path):
    ids = tokenizer_of(adapter).apply_chat_template(CHAT, return_dict=False)
    options = ["--method", "gptq", "--adapter", adapter, "--samples", 1, "--seq-len", len(ids)]
    for name, row in (("chat", {"messages": CHAT}), ("ids", {"input_ids": ids})):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row) + "\n")
        calib = ["--calib", tmp_path / f"{name}.jsonl", "--chat-format", "template"]
        quench.convert(model, tmp_path / name, *options, *calib)
    weights = [checkpoint.digests(tmp_path / name)["model.safetensors"] for name in ("chat", "ids")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("options", [RTN, GGUF, MLC])
def test_an_end_token_without_a_row_is_refused(quench, model, adapter, tmp_path, options):
    edit_tokenizer(adapter, added_tokens=[added("<|done|>", 272)])
    report = quench.convert(model, tmp_path / "out", *options, "--adapter", adapter, code=2)
    assert "beyond the embedding" in report["error"]


# ---- MLC's chat format ----

TURNS = {
    "no system": "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}</s>"
    "{% endif %}{% endfor %}",
    "own system": "{% if messages[0].role != 'system' %}\u300asystem\u300bObey.{% endif %}"
    "{% for m in messages %}\u300a{{ m.role }}\u300b{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}\u300aassistant\u300c{% endif %}",
}


@pytest.mark.parametrize("kind", TURNS)
def test_mlc_follows_the_template(quench, model, tmp_path, kind):
    (model / "chat_template.jinja").write_text(TURNS[kind])
    quench.convert(model, tmp_path / "out", *MLC)
    conversation = load(tmp_path / "out", "mlc-chat-config")["conv_template"]
    for turns in [CHAT[1:], CHAT[1:2]] + [CHAT] * (kind == "own system"):
        assert mlc_prompt(conversation, turns) == tokenizer_of(model).apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )


def test_mlc_refuses_a_template_that_it_cannot_follow(quench, model, tmp_path):
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert "--conv-template" in quench.convert(model, tmp_path / "out", *MLC, code=2)["error"]
    quench.convert(model, tmp_path / "out", *MLC, "--conv-template", "chatml")


# ---- GGUF's keys ----


def write_modules(model, pooling, *others):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", **{f"2_{kind}": kind for kind in others}}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (model / "1_Pooling").mkdir(exist_ok=True)
    save(model, modules=modules)
    save(model / "1_Pooling", config=pooling)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}, lambda x: x[-1]),
        ({"pooling_mode": "mean"}, lambda x: x.mean(0)),
    ],
)
def test_an_embedding_model_gives_its_vector(quench, model, pooling, pool):
    text = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<e>", "type_id": 0}}]
    special = {"<e>": {"id": "<e>", "ids": [257], "tokens": ["<e>"]}}
    step = {"type": "TemplateProcessing", "single": text, "pair": text, "special_tokens": special}
    edit_tokenizer(model, added_tokens=[added("<e>", 257)], post_processor=step)
    write_modules(model, pooling, "Normalize")
    ids = tokenizer_of(model)("a table", return_tensors="pt").input_ids
    wanted = pool(peer.load(model, "float32").model(ids).last_hidden_state[0].detach().numpy())

    options = ["-p", "a table", "-t", 1, "-c", 512, "--embd-output-format", "array"]
    file = gguf_of(quench, model)
    (vector,) = json.loads(
        llama_cpp.search(r"(\[\[.*\]\])", "llama-embedding", "-m", file, *options)
    )
    assert np.abs(vector - wanted / np.linalg.norm(wanted)).max() < 1e-3


def test_what_a_format_cannot_pool_is_refused(quench, model):
    mean = {"pooling_mode_mean_tokens": True}
    for words, options, *modules in (
        ("cannot pool", GGUF, {"pooling_mode_max_tokens": True}),
        ("cannot pool", GGUF, mean | {"pooling_mode_cls_token": True}),
        ("cannot pool", GGUF, mean | {"include_prompt": False}),
        ("Dense", GGUF, mean, "Dense"),
        ("pooling", MLC, mean),
    ):
        write_modules(model, *modules)
        assert words in quench("plan", model, *options, code=2).stdout


def test_attention_in_both_directions_is_not_run_as_causal(quench, model):
    checkpoint.edit_config(model, is_causal=False)
    for options in (GGUF, MLC, ["--method", "gptq"]):
        assert "is_causal" in quench("plan", model, *options, code=2).stdout


def test_the_context_ends_where_an_ignored_window_would_matter(quench, model):
    checkpoint.edit_config(model, model_type="mistral", sliding_window=300)
    assert llama_cpp.File(gguf_of(quench, model)).key("llama.context_length") == 300


def test_sampling_defaults_and_the_name(quench, model, tmp_path):
    snapshot = tmp_path / "models--owner--Tiny-1M" / "snapshots" / ("0f" * 20)
    model = shutil.copytree(model, snapshot)
    sampling = {"temperature": 0.25, "top_k": 7, "top_p": 0.5, "min_p": 0.125}
    sampling |= {"repetition_penalty": 1.5, "eos_token_id": [2, 3, 4, 5], "suppress_tokens": [9]}
    save(model, generation_config=sampling)
    (model / "chat_template.jinja").write_text("plain")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    output = gguf_of(quench, model)

    file = llama_cpp.File(output)
    assert file.key("general.name") == "Tiny-1M"
    assert file.key("tokenizer.ggml.clean_spaces") is False
    assert file.key("tokenizer.ggml.suppress_tokens") == [9]
    assert [file.key(f"tokenizer.chat_template{n}") for n in ("", ".tool_use")] == [
        "plain",
        "tools",
    ]
    options = ["-p", "a", "-n", 1, "-t", 1, "-c", 64, "-no-cnv", "-v"]
    log = llama_cpp.search(r"(?s)(.*sampler chain)", "llama-completion", "-m", output, *options)
    for words in ("temp = 0.250", "top_k = 7", "top_p = 0.500", "min_p = 0.125", "penalty = 1.500"):
        assert words in log
    for end in sampling["eos_token_id"]:
        assert f"EOG token             = {end} " in log

    for words, wrong in (("end tokens", {"eos_token_id": [*range(5)]}), ("top_k", {"top_k": "7"})):
        save(model, generation_config=wrong)
        assert words in quench.convert(model, tmp_path / "out", *GGUF, code=2)["error"]
