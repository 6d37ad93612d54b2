"""What an output says about itself, `quench verify`, and `quench diff`."""

import json
import shutil

import numpy as np
import pytest

from support import MIB, adapters, checkpoint, llama_cpp, plans
from support.checkpoint import Checkpoint, digests
from support.program import Quench

RTN = ["--method", "rtn"]
UP = "model.layers.1.mlp.up_proj"
MANIFEST = "quench-manifest.json"
FORMATS = ["compressed-tensors", "dense", "gptq", "awq", "hqq", "mlc", "mlx", "gguf"]


@pytest.fixture(scope="module")
def model(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture(scope="module")
def converted(model, tmp_path_factory):
    """converted(format): an output and its report. Tests share it: read only."""
    folder, made = tmp_path_factory.mktemp("converted"), {}

    def get(form):
        if form not in made:
            by = Quench(folder / "runs.db")
            made[form] = folder / form, by.convert(model, folder / form, *RTN, "--format", form)
        return made[form]

    return get


@pytest.fixture
def output(converted, tmp_path):
    return shutil.copytree(converted("compressed-tensors")[0], tmp_path / "copy")


def faults_of(quench, *arguments):
    report = quench.json("verify", *arguments, code=1)
    assert not report["ok"]
    return "\n".join(report["faults"])


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def rewrite(folder, change):
    """Writes the weights again, after change({name: (dtype, stored values)})."""
    old = Checkpoint(folder)
    tensors = {name: (old.entries[name]["dtype"], np.array(old.stored(name))) for name in old}
    change(tensors)
    entries = {name: (dtype, values.shape) for name, (dtype, values) in tensors.items()}
    checkpoint.write(folder, entries, lambda name: tensors[name][1])


# ---- The papers ----


def test_papers_hold_no_local_path_and_keep_the_readme(quench, model, calibration, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    (source / "README.md").write_text("The authors' own card.\n")
    (source / 'odd "name%41\udcff').write_text("kept")
    adapter = adapters.random(model, tmp_path / "<b>x|[y](z)")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"# from {tmp_path}\nignore: ['*.0.mlp.*']  # see {tmp_path}\n")
    output = tmp_path / "out"
    run = quench.convert(source, output, "--recipe", recipe, *calibration(), "--adapter", adapter)

    assert not (output / "README.md").exists()
    assert (output / "README-source.md").read_text() == "The authors' own card.\n"
    for name in ("QUENCH.md", "quench-recipe.yaml", MANIFEST):
        assert tmp_path.name not in (output / name).read_text()
    card = (output / "QUENCH.md").read_text()
    worst = max(run["modules"], key=lambda module: module["error"])
    assert f"| {worst['name']} | {worst['error']:.3g} |" in card
    assert r"| \<b\>x\|\[y\](z) |" in card
    assert quench.json("verify", output, "--reference", source)["warnings"] == []

    # Beside the files that it names, the recipe gives the same output again.
    again = shutil.copy(output / "quench-recipe.yaml", tmp_path)
    quench.convert(source, tmp_path / "again", "--recipe", again)
    assert digests(tmp_path / "again") == digests(output)


def test_gguf_carries_its_papers_in_keys(converted):
    path, run = converted("gguf")
    file = llama_cpp.File(path)
    assert "format: gguf" in file.key("quench.recipe")
    assert "# Quantized with quench" in file.key("quench.card")
    manifest = json.loads(file.key("quench.manifest"))
    assert list(manifest["modules"]) == [module["name"] for module in run["modules"]]


def test_manifest_accounts_for_what_is_dropped(quench, synthetic_model, tmp_path):
    model = synthetic_model("glm4_moe", num_nextn_predict_layers=1)
    quench.convert(model, tmp_path / "out", *RTN, "--set", "model.layers.2.*=drop")
    fates = json.loads((tmp_path / "out" / MANIFEST).read_text())["source_tensors"]
    assert set(fates) == set(Checkpoint(model))
    dropped = {name for name, fate in fates.items() if fate == "dropped"}
    assert dropped == {name for name in fates if name.startswith("model.layers.2.")}
    assert quench.json("verify", tmp_path / "out")["dropped_count"] == len(dropped)
    assert quench.json("diff", model, tmp_path / "out")["removed"] == len(dropped)


# ---- verify ----


@pytest.mark.parametrize("form", FORMATS)
def test_verify_names_a_damaged_module(quench, converted, model, tmp_path, form):
    path = converted(form)[0]
    copy = (shutil.copytree if path.is_dir() else shutil.copyfile)(path, tmp_path / "renamed")
    report = quench.json("verify", copy, "--reference", model)
    assert (report["ok"], report["source_tensor_count"]) == (True, len(Checkpoint(model).entries))
    assert not quench.database.exists()

    bare = form == "gguf"
    text = llama_cpp.File(copy).key("quench.manifest") if bare else (copy / MANIFEST).read_text()
    module = json.loads(text)["modules"][UP]
    flip(copy if bare else copy / module["file"], module["pieces"][0][0] + 20)
    found = faults_of(quench, copy).splitlines()
    assert len(found) == 2
    assert found[1].startswith(f"{UP} is damaged")


def test_verify_names_every_fault(quench, output):
    def spoil(tensors):
        del tensors["model.norm.weight"]
        tensors["stray"] = ("F32", np.zeros(2, "<f4"))
        tensors[f"{UP}.weight_scale"][1][0, 0] = 0x7FC0

    rewrite(output, spoil)
    (output / "tokenizer.json").unlink()
    flip(output / "config.json", 10)
    (output / "notes.txt").write_text("mine")
    found = faults_of(quench, output)
    for fault in (
        "tokenizer.json is missing",
        "config.json does not match",
        "the tensor model.norm.weight is missing",
        "the source's model.norm.weight",
        "stray is not in the manifest",
        f"{UP}.weight_scale is NaN or infinite in 1 of",
    ):
        assert fault in found
    assert "notes.txt" not in found
    assert "notes.txt was added later" in quench("verify", output, code=1).stdout


def test_verify_trusts_no_damaged_manifest(quench, output, model, synthetic_model, tmp_path):
    other = shutil.copytree(synthetic_model("llama", num_hidden_layers=3), tmp_path / "other")
    (other / "LICENSE").write_text("terms")
    found = faults_of(quench, output, "--reference", other)
    assert "tensor model.layers.2.mlp.up_proj.weight is not accounted" in found
    assert "file LICENSE is not accounted" in found

    manifest = output / MANIFEST
    manifest.write_text(manifest.read_text().replace('"rtn"', '"best"'))
    assert "damaged or was edited" in faults_of(quench, output)
    assert "no manifest" in faults_of(quench, model)
    quench("verify", tmp_path / "nothing", code=2)


def test_verify_split_gguf(quench, model, tmp_path):
    job = [*RTN, "--format", "gguf", "--split-max-size", "100K", "--emit-adapter", 2]
    quench.convert(model, tmp_path / "m.gguf", *job)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert quench.json("verify", tmp_path / "m.gguf")["file_count"] == len(parts) + 2 > 3
    flip(parts[1], -100)
    flip(tmp_path / "m.gguf.adapter" / adapters.WEIGHTS, -1)
    found = faults_of(quench, parts[0])
    assert f"{parts[1].name} does not match" in found
    assert f"{adapters.WEIGHTS} does not match" in found
    parts[-1].unlink()
    assert parts[-1].name in faults_of(quench, parts[0])


# ---- diff ----


def changes(quench, *arguments):
    return {tensor["name"]: tensor for tensor in quench.json("diff", *arguments)["tensors"]}


@pytest.mark.parametrize("form", FORMATS)
def test_diff_finds_the_errors_that_the_run_measured(quench, converted, model, form):
    path, run = converted(form)
    found = changes(quench, model, path)
    for module in run["modules"]:
        assert found.pop(f"{module['name']}.weight")["error"] == pytest.approx(
            module["error"], rel=0.02
        )
    assert all(tensor["error"] < 1e-6 for tensor in found.values())
    assert quench.json("diff", path, path)["identical"]


def test_diff_between_quantized_formats(quench, converted, model, tmp_path):
    packed, gguf, mlc = (converted(form)[0] for form in ("compressed-tensors", "gguf", "mlc"))
    assert 0.005 < changes(quench, gguf, packed)[f"{UP}.weight"]["error"] < 0.05
    assert 0.005 < changes(quench, gguf, mlc)[f"{UP}.weight"]["error"] < 0.05
    mlx = tmp_path / "mlx"  # neither it nor MLC can stand for the model
    quench.convert(model, mlx, *RTN, "--format", "mlx")
    assert "--reference" in quench("diff", mlx, mlc, code=2).stderr
    assert 0.005 < changes(quench, mlx, mlc, "--reference", model)[f"{UP}.weight"]["error"] < 0.05


def test_diff_of_two_ggufs_agrees_with_their_own_reader(quench, converted, model, tmp_path):
    paths = converted("gguf")[0], tmp_path / "q8.gguf"
    quench.convert(model, paths[1], *RTN, "--format", "gguf", "--scheme", "Q8_0")
    name = "blk.1.ffn_down.weight"
    a, b = (llama_cpp.File(path).values(name) for path in paths)
    found = changes(quench, *paths)[name]
    assert found["error"] == pytest.approx(np.sum((a - b) ** 2) / np.sum(a**2), rel=1e-4)
    assert found["type_b"] == "Q8_0"


def test_diff_of_edited_tensors(quench, model, tmp_path):
    def edit(tensors):
        tensors["new"] = tensors.pop("model.norm.weight")
        tensors["lm_head.weight"] = ("BF16", tensors["lm_head.weight"][1][:9])
        tensors[f"{UP}.weight"][1][3, :2] = 0

    edited = shutil.copytree(model, tmp_path / "edited")
    rewrite(edited, edit)
    found = changes(quench, model, edited)
    assert {name: tensor["status"] for name, tensor in found.items()} == {
        "new": "added",
        "model.norm.weight": "removed",
        "lm_head.weight": "incomparable",
        f"{UP}.weight": "changed",
    }
    weights, up = Checkpoint(model)[f"{UP}.weight"].astype(float), found[f"{UP}.weight"]
    assert (up["changed"], up["largest"]) == (2, pytest.approx(np.abs(weights[3, :2]).max()))
    assert up["error"] == pytest.approx(np.sum(weights[3, :2] ** 2) / np.sum(weights**2))
    assert f"{UP}.weight" in quench("diff", model, edited).stdout
    quench("diff", model, tmp_path / "nothing", code=2)


def test_diff_decodes_an_unknown_architecture(quench, output, tmp_path):
    other = shutil.copytree(plans.with_unknown_architecture(output), tmp_path / "other")
    Checkpoint(other).stored(f"{UP}.weight_packed", "r+")[0, 0] ^= 1
    (found,) = changes(quench, output, other).values()
    assert (found["name"], found["changed"]) == (f"{UP}.weight", 1) and found["error"] > 0


def test_memory_does_not_grow_with_a_tensor(quench, synthetic_model, tmp_path):
    model = synthetic_model("llama", vocab_size=200_000)
    quench.convert(model, tmp_path / "out", *RTN)
    for command in (["diff", model, tmp_path / "out"], ["verify", tmp_path / "out"]):
        assert quench.measure(*command)[1] < 32 * MIB
