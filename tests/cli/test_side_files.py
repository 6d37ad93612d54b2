"""An output holds only what belongs to a model, and no path of the machine that made it."""

import json
import shutil
import signal

import pytest

from support import MIB, adapters, checkpoint, faults, plans

RTN = ["--method", "rtn"]
SECRET = "hf_do_not_upload"
PRIVATE = [
    ".env",
    ".netrc",
    "wandb/run-1/config.yaml",
    "data/train.jsonl",
    "train.py",
    "notes.txt",
    "license_key.txt",
    "trainer_state.json",
    "adapter_config.json",
    "1_Pooling/cache.json",
    "additional_chat_templates/.netrc",
]
CODE = {
    "modeling_x.py": "import train\nfrom .layers import B\nif B:\n from . import (\n a,\n b)",
    "layers.py": "from .kernels.fast import run\nfrom .modeling_x import X\n",
    "a.py": "",
    "b.py": "",
    "kernels/__init__.py": "",
    "kernels/fast.py": "from ..shared import y",
    "shared.py": "",
    "tokenization_x.py": 'VOCAB_FILES_NAMES = {"vocab_file": "pieces.dat"}',
    "pieces.dat": "x",
    "processing_x.py": "",
}
OWN = {
    **CODE,
    "LICENSE": "x",
    "Notice.txt": "x",
    "USE_POLICY.md": "x",
    "merges.txt": "x",
    "additional_chat_templates/tool_use.jinja": "x",
    "generation_config.json": '{"top_k":  7}',
    "preprocessor_config.json": '{"auto_map": {"AutoProcessor": "processing_x.P"}}',
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_x.T", null]}}',
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "x",
}


@pytest.fixture
def model(synthetic_model, tmp_path):
    return shutil.copytree(synthetic_model(), tmp_path / "model")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(output):
    paths = [path for path in output.rglob("*") if path.is_file()] if output.is_dir() else [output]
    return {str(path.relative_to(output)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "hqq", "dense", "mlc"])
def test_only_the_models_files_are_copied(quench, model, tmp_path, format):
    own = {n: t for n, t in OWN.items() if format != "mlc" or not n.startswith(("mod", "1", "2"))}
    own |= CODE
    write(model, own | dict.fromkeys(PRIVATE, SECRET))
    checkpoint.edit_config(model, auto_map={"AutoModel": "modeling_x.X", "AutoConfig": "o/n--c.C"})
    options = [*RTN, "--format", format, *["--conv-template", "LM"] * (format == "mlc")]
    report = quench.convert(model, tmp_path / "out", *options)

    written = contents(tmp_path / "out")
    assert not [name for name, data in written.items() if SECRET.encode() in data]
    assert {name: written.get(name) for name in own} == {n: t.encode() for n, t in own.items()}
    (listed,) = [text for text in report["warnings"] if "--add-file" in text]
    assert all(name in listed for name in (".env", "wandb", "train.py", "adapter_config.json"))
    copied = sum(len(written[name]) for name in (*own, "tokenizer.json"))
    assert plans.make(quench, model, *options)["side_file_bytes"] == copied


def test_files_are_added_on_request(quench, model, tmp_path):
    write(model, {"docs/plot.svg": "x" * 10**6})
    write(tmp_path, {"notes.txt": "mine", "config.json": "{}"})
    options = [*RTN, "--add-file", model / "docs/plot.svg", "--add-file", "notes.txt"]
    quench.convert(model, tmp_path / "out", *options, cwd=tmp_path)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert (tmp_path / "out/docs/plot.svg").stat().st_size == 10**6
    assert quench.json("verify", tmp_path / "out", "--reference", model)["warnings"] == []
    sizes = [quench.json("plan", model, *o, cwd=tmp_path)["disk_bytes"] for o in (RTN, options)]
    assert sizes[1] - sizes[0] == 10**6 + 4

    for words, *wrong in (
        ("there is no file", "missing.txt"),
        ("would replace", "config.json"),
        ("no folder", "notes.txt", "--format", "gguf"),
    ):
        assert words in quench("plan", model, "--add-file", *wrong, cwd=tmp_path, code=2).stdout


@pytest.mark.parametrize("format", ["compressed-tensors", "gguf"])
def test_a_link_to_a_foreign_file_is_not_followed(quench, model, tmp_path, format):
    write(tmp_path, {".ssh/id_rsa": SECRET, f"store/{'0f' * 20}": "{{ messages }}"})
    (model / "LICENSE").symlink_to(tmp_path / ".ssh/id_rsa")
    (model / "chat_template.jinja").symlink_to(tmp_path / ".ssh/id_rsa")
    options = [*RTN, "--format", format]
    assert "id_rsa" in quench.convert(model, tmp_path / "out", *options, code=2)["error"]

    (model / "chat_template.jinja").unlink()
    (model / "chat_template.jinja").symlink_to(tmp_path / "store" / ("0f" * 20))
    quench.convert(model, tmp_path / "out", *options)
    data = b"".join(contents(tmp_path / "out").values())
    assert b"{{ messages }}" in data and SECRET.encode() not in data


@pytest.mark.parametrize("format", ["compressed-tensors", "mlc", "gguf"])
def test_no_local_path_is_written(quench, model, calibration, tmp_path, format):
    place = f"{tmp_path}/runs/base"
    tower = {"_name_or_path": "runs/base", "weights": f"{place}/clip"}
    checkpoint.edit_config(model, _name_or_path=place, vision=tower)
    settings = {"name_or_path": place, "tokenizer_file": f"{place}/t.json", "sep_token": "/a/b"}
    card = f"---\nbase_model: {place}\n---\n"
    write(model, {"tokenizer_config.json": json.dumps(settings), "README.md": card})
    adapter = adapters.random(model, tmp_path / "adapter")
    write(adapter, {"README.md": card})
    options = ["--format", format, "--adapter", adapter, "--emit-adapter", 2, *calibration(2, 16)]
    (tmp_path / "all").mkdir()
    quench.convert(model, tmp_path / "all/out", *options)

    written = contents(tmp_path / "all")
    for word in (tmp_path.name, "runs/base"):
        assert not [name for name, data in written.items() if word.encode() in data]
    if format != "gguf":
        assert json.loads(written["out/tokenizer_config.json"])["sep_token"] == "/a/b"


def test_an_adapter_in_the_models_folder_is_not_passed_over(quench, model, tmp_path):
    adapters.random(model, model)
    assert "--adapter" in quench.convert(model, tmp_path / "out", *RTN, code=2)["error"]
    quench.convert(model, tmp_path / "out", *RTN, "--adapter", ".", cwd=model)
    assert not list((tmp_path / "out").glob("adapter*"))


def test_a_resumed_output_loses_what_was_copied_before(quench, model, tmp_path):
    stop = faults.signal_at(faults.WEIGHT_WRITES, 6, signal.SIGINT)
    report = quench.convert(model, tmp_path / "out", *RTN, env=stop, code=None)
    write(tmp_path / "out.partial/data", {".env": SECRET, "wandb/log": SECRET})
    quench("resume", report["id"])
    assert not [
        name for name, data in contents(tmp_path / "out").items() if SECRET.encode() in data
    ]


@pytest.mark.parametrize("format", ["compressed-tensors", "mlc", "gguf"])
def test_many_added_tokens_fit_the_planned_memory(quench, synthetic_model, tmp_path, format):
    count = 30_000
    base = synthetic_model(vocab_size=256 + count, hidden_size=32)
    model = shutil.copytree(base, tmp_path / "model")
    flags = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word", "special"), False)
    tokens = {256 + i: {"content": f"<{i}>", **flags} for i in range(count)}
    write(model, {"tokenizer_config.json": json.dumps({"added_tokens_decoder": tokens})})
    job = [model, *RTN, "--format", format]
    _, peak = quench.measure("run", *job, "-o", tmp_path / "out")
    assert peak <= quench.json("plan", *job)["ram_peak_bytes"] <= 1.1 * peak + 32 * MIB
