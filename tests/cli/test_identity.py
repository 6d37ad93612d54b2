"""Inputs and outputs are known by their contents, never by their paths, sizes and times."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest

from support import adapters, checkpoint, faults, imatrix, plans, synthetic, tokens
from support.checkpoint import Checkpoint, digests

RTN = ["--method", "rtn", "--threads", 1]
FIRST, LAST = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))


def reset_times(*folders):
    """As tar, Nix and Docker may."""
    for folder in folders:
        for path in folder.iterdir():
            os.utime(path, (1, 1))


def change(model, name=FIRST):
    """One weight, at the end of a tensor. A second call undoes it."""
    source = Checkpoint(model)
    values = np.array(source[name])
    values[-1, -1] *= -1
    source[name] = values
    reset_times(model)


@pytest.fixture
def model(synthetic_model, tmp_path):
    folder = shutil.copytree(synthetic_model(), tmp_path / "model")
    reset_times(folder)
    return folder


@pytest.fixture
def twin(model, tmp_path):
    """It differs in one weight, and in no size or time."""
    folder = shutil.copytree(model, tmp_path / "twin")
    change(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    return tokens.options(tmp_path / "held-out.jsonl", tokens.random_rows(2, 16), "--text")


def halfway(number):
    """Strikes a run of `model` once its first layer is committed, and before it reads LAST."""
    return faults.signal_at(faults.WEIGHT_WRITES, 24, number)


def interrupt(quench, model, output, *options):
    quench("run", model, "-o", output, *options, env=halfway(signal.SIGKILL), code=-signal.SIGKILL)
    assert quench.json("runs")[0]["layers_done"] == 1


@contextmanager
def stopped(quench, *command, fault):
    """The process stands still within, and has ended after."""
    with quench.start(*command, env=fault) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)


def assert_fresh(quench, output, model, *options):
    quench.convert(model, output.with_name("fresh"), *options)
    assert digests(output) == digests(output.with_name("fresh"))
    assert not output.with_suffix(".partial").exists()


# ---- Reuse ----


@pytest.mark.parametrize("calibrated", [False, True])
def test_another_model_is_not_reused(quench, model, twin, calibration, tmp_path, calibrated):
    options = calibration() if calibrated else RTN
    first = quench.json("run", model, "-o", tmp_path / "first", *options)
    second = quench.json("run", twin, "-o", tmp_path / "second", *options)
    assert second["layers_reused"] == 0
    assert not calibrated or second["layer_similarity"] != first["layer_similarity"]
    assert_fresh(quench, tmp_path / "second", twin, *options)
    change(model)
    assert quench.json("run", model, "-o", tmp_path / "third", *options)["layers_reused"] == 2
    assert digests(tmp_path / "third") == digests(tmp_path / "second")


def test_another_adapter_is_not_reused(quench, model, tmp_path):
    pair = [adapters.random(model, tmp_path / name) for name in ("a", "b")]
    change(pair[1], min(Checkpoint(pair[1])))
    reset_times(*pair)
    for number, adapter in enumerate(pair):
        run = quench.json("run", model, "-o", tmp_path / f"out{number}", *RTN, "--adapter", adapter)
        assert run["layers_reused"] == 0


def test_other_shards_are_the_same_model(quench, model, synthetic_model, tmp_path):
    quench.convert(model, tmp_path / "first", *RTN)
    again = quench.json("run", synthetic_model(shards=3), "-o", tmp_path / "again", *RTN)
    assert again["layers_reused"] == 2
    assert digests(tmp_path / "again") == digests(tmp_path / "first")


def test_hashing_takes_no_pass_of_its_own(quench, synthetic_model, tmp_path):
    """The shell's count takes in its child's."""
    model = synthetic_model(hidden_size=512, intermediate_size=2048)
    counting = ["sh", "-c", '"$@" >/dev/null && grep rchar /proc/$$/io', "sh"]
    job = [*RTN, "--no-reuse", "-o"]
    unknown, known = (
        int(quench("run", model, *job, tmp_path / name, launcher=counting).stdout.split()[1])
        for name in ("first", "second")
    )
    assert unknown - known < 0.1 * Checkpoint(model).data_bytes < 0.1 * known


# ---- Resuming ----


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_moved_project_resumes(quench, model, tmp_path, calibrated):
    old = tmp_path / "old"
    adapters.random(shutil.copytree(model, old / "model"), old / "lora")
    tokens.write_rows(old / "ids.jsonl", tokens.random_rows(4, 32))
    method = ["--method", "gptq", "--calib", "ids.jsonl", "--samples", 4, "--seq-len", 32]
    job = ["model", "--adapter", "lora", *(method if calibrated else RTN), "-o"]
    quench("run", *job, "out", cwd=old, env=halfway(signal.SIGKILL), code=-signal.SIGKILL)
    new = shutil.copytree(old, tmp_path / "new", copy_function=shutil.copy)
    assert "is a copy" in quench("run", *job, "out", cwd=new, code=2).stderr
    shutil.rmtree(old)
    assert "new -o" in quench("resume", code=2).stderr

    logs = [tmp_path / "resumed.log", tmp_path / "fresh.log"]
    watch = [faults.logged(faults.WEIGHT_WRITES, log) for log in logs]
    run = quench.json("run", *job, "out", cwd=new, env=watch[0])
    quench("run", *job, "fresh", "--no-reuse", cwd=new, env=watch[1])
    assert (run["id"], run["model"], run["output"]) == (1, str(new / "model"), str(new / "out"))
    assert digests(new / "out") == digests(new / "fresh") and not old.exists()
    assert len(logs[0].read_text().splitlines()) < len(logs[1].read_text().splitlines())


def test_a_renamed_partial_output_takes_its_new_name(quench, model, tmp_path):
    job = ["run", model, *RTN, "--format", "gguf", "-o"]
    kill = faults.signal_at("rename */data/a.gguf", 1, signal.SIGKILL)
    quench(*job, tmp_path / "a.gguf", env=kill, code=-signal.SIGKILL)
    (tmp_path / "a.gguf.partial").rename(tmp_path / "b.gguf.partial")
    quench(*job, tmp_path / "b.gguf")
    assert [path.name for path in tmp_path.glob("*.gguf*")] == ["b.gguf"]
    quench("verify", tmp_path / "b.gguf")


def test_a_queued_run_follows_its_folder_and_no_other_model(quench, model, twin, tmp_path):
    quench("run", model, "-o", tmp_path / "old/out", *RTN, "--queue")
    output = (tmp_path / "old").rename(tmp_path / "new") / "out"
    quench("run", twin, "-o", output, *RTN, code=2)
    quench("run", model.rename(tmp_path / "moved"), "-o", output, *RTN)
    assert_fresh(quench, output, tmp_path / "moved", *RTN)
    assert not (tmp_path / "old").exists()


def test_resuming_goes_by_what_was_read(quench, model, twin, tmp_path):
    output = tmp_path / "out"
    (model / "chat_template.jinja").write_text("withdrawn")
    interrupt(quench, model, output, *RTN)
    assert "changed" in quench("run", twin, "-o", output, *RTN, code=2).stderr
    assert quench.json("show", 1)["model"] == str(model)
    change(model)
    assert "changed" in quench("resume", code=2).stderr
    change(model)
    change(model, LAST)
    (model / "chat_template.jinja").unlink()
    quench("resume")
    assert_fresh(quench, output, model, *RTN)


def test_a_touch_does_not_end_a_run(quench, model, tmp_path):
    command = ["run", model, "-o", tmp_path / "out", *RTN]
    with stopped(quench, *command, fault=halfway(signal.SIGSTOP)) as process:
        (model / "model.safetensors").touch()
    assert process.returncode == 0
    assert_fresh(quench, tmp_path / "out", model, *RTN)


def test_a_change_under_a_run_keeps_no_mixed_module(quench, model, tmp_path):
    command = ["run", model, "-o", tmp_path / "out", *RTN]
    names = [name for name in Checkpoint(model) if name.endswith("_proj.weight")]
    with stopped(quench, *command, fault=halfway(signal.SIGSTOP)) as process:
        for name in names:
            change(model, name)
    assert process.returncode == 2 and not (tmp_path / "out").exists()
    for name in names:
        change(model, name)
    quench("resume")
    assert_fresh(quench, tmp_path / "out", model, *RTN)


def test_an_imatrix_that_changes_under_a_run_is_noticed(quench, model, tmp_path):
    def write(level):
        values = np.linspace(1, level, 128)[None]
        entries = {f"blk.{i}.ffn_up.weight": imatrix.Entry(values, np.ones(1)) for i in (0, 1)}
        return imatrix.write_legacy(tmp_path / "imatrix.dat", entries)

    command = ["run", model, "-o", tmp_path / "out", "--imatrix", write(2), "--threads", 1]
    with stopped(quench, *command, fault=halfway(signal.SIGSTOP)) as process:
        write(900)
    assert process.returncode == 2
    assert "importance matrix has changed" in quench.json("show", 1)["message"]


@pytest.mark.parametrize("way_out", ["resume", "cancel", "run"])
def test_a_kill_at_the_start_or_end_strands_nothing(quench, tmp_path, way_out):
    model, place = synthetic.write(tmp_path / "model", **synthetic.SMALLEST), tmp_path / "place"
    command, log = ["run", model, "-o", place / "out", *RTN], tmp_path / "calls.log"
    quench.database, syncs = place / "runs.db", "@(sync|rename) *"
    quench(*command, env=faults.logged(syncs, log))
    calls = log.read_text().splitlines()
    claimed = next(i for i, call in enumerate(calls, 1) if "owner" in call)
    for number in (*range(claimed - 2, claimed + 4), len(calls) - 3, len(calls) - 2):
        shutil.rmtree(place)
        quench(*command, env=faults.signal_at(syncs, number, signal.SIGKILL), code=None)
        runs = quench.json("runs")
        assert {run["status"] for run in runs} <= {"interrupted", "done"}
        if runs:
            quench(*(command if way_out == "run" else [way_out, 1]), code=None)
            ended = "cancelled" if way_out == "cancel" and runs[0]["status"] != "done" else "done"
            assert [run["status"] for run in quench.json("runs")] == [ended]
        assert not (place / "out.partial").exists()


def test_what_an_ended_run_left_is_not_taken_for_an_output(quench, model, tmp_path):
    output = tmp_path / "out"
    quench("run", model, "-o", output, *RTN, "--queue")
    left = shutil.copytree(tmp_path / "out.partial", tmp_path / "left")
    quench("resume")
    shutil.rmtree(output)
    left.rename(tmp_path / "out.partial")
    assert quench.json("run", model, "-o", output, *RTN)["id"] == 2
    assert_fresh(quench, output, model, *RTN)


# ---- eval and verify ----


@pytest.mark.parametrize("form", ["compressed-tensors", "mlc", "gguf"])
def test_eval_knows_a_runs_output(quench, model, twin, text, tmp_path, form):
    output = tmp_path / "out"
    for source in (model, twin):
        shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        quench.convert(source, output, *RTN, "--format", form)
    assert "replaced since run 1" in quench("eval", 1, *text, code=2).stderr
    measured = quench.json("eval", 2, *text)
    assert [run["evaluation"] for run in quench.json("runs")] == [measured, None]


def test_eval_knows_a_runs_source(quench, model, text, tmp_path):
    quench.convert(model, tmp_path / "out", *RTN)
    original = shutil.copytree(model, tmp_path / "original")
    change(model)
    assert "changed since run 1" in quench("eval", 1, *text, code=2).stderr
    assert "not kept" in quench("eval", tmp_path / "out", "--reference", model, *text).stderr
    assert quench.json("show", 1)["evaluation"] is None
    measured = quench.json("eval", 1, "--reference", original, *text)
    assert quench.json("show", 1)["evaluation"] == measured


def test_eval_knows_a_runs_adapter(quench, model, text, tmp_path):
    adapter = adapters.random(model, tmp_path / "lora")
    quench.convert(model, tmp_path / "out", *RTN, "--adapter", adapter)
    moved = shutil.copytree(model, tmp_path / "moved")
    assert quench.json("eval", 1, "--reference", moved, *text) == quench.json("eval", 1, *text)
    adapters.random(model, adapter, seed=1)
    assert "adapter has changed" in quench("eval", 1, *text, code=2).stderr


def test_eval_notices_a_change_under_it(quench, model, text, tmp_path):
    quench.convert(model, tmp_path / "out", *RTN)
    for name in ("model", "out"):
        fault = faults.signal_at("read */held-out.jsonl", 1, signal.SIGSTOP)
        with stopped(quench, "eval", 1, *text, fault=fault) as process:
            change(tmp_path / name, "model.embed_tokens.weight")
        change(tmp_path / name, "model.embed_tokens.weight")
        assert process.returncode == 2 and quench.json("show", 1)["evaluation"] is None


@pytest.mark.parametrize("form", ["compressed-tensors", "gguf"])
def test_verify_knows_the_source(quench, model, twin, tmp_path, form):
    def fault():
        (found,) = quench.json("verify", tmp_path / "out", "--reference", twin, code=1)["faults"]
        return found

    quench.convert(model, tmp_path / "out", *RTN, "--format", form)
    assert "other weights" in fault()
    change(twin)
    settings = json.loads((twin / "tokenizer_config.json").read_text())
    resaved = json.dumps(settings, indent=4).replace("\n", "\r\n")
    (twin / "tokenizer_config.json").write_text(resaved, "utf-8-sig")
    quench("verify", tmp_path / "out", "--reference", twin)
    (twin / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": "x"}))
    assert "chat template" in fault()
    shutil.copy(model / "tokenizer_config.json", twin)
    checkpoint.edit_config(twin, rope_theta=123)
    assert "config.json" in fault()


def test_verify_minds_an_added_file_that_loaders_obey(quench, model, tmp_path):
    quench.convert(model, tmp_path / "out", *RTN)
    for name in ("adapter_config.json", "chat_template.jinja", "notes.txt"):
        (tmp_path / "out" / name).write_text("{}")
    verdict = quench.json("verify", tmp_path / "out", code=1)
    assert (len(verdict["faults"]), len(verdict["warnings"])) == (2, 1)


# ---- Probes ----


def test_a_probe_is_found_by_content(quench, tmp_path):
    model = synthetic.write(tmp_path / "model", **synthetic.SMALLEST)
    text = tmp_path / "text.txt"
    text.write_text("Pack my box with five dozen liquor jugs. " * 8)
    options = ["--calib", text, "--samples", 4, "--seq-len", 64, "--threads", 1]

    def probed(*more):
        reset_times(model, tmp_path)
        return quench.json("probe", model, *options, *more)["probed"]

    def predicted(*more):
        return plans.make(quench, model, *options, *more)["predicted_kl"]

    assert probed()
    plain = predicted()
    model = shutil.copytree(model, tmp_path / "copy")
    assert predicted() is None and not probed()
    assert predicted() == plain

    adapter = ["--adapter", adapters.random(model, tmp_path / "lora")]
    assert predicted(*adapter) is None and probed(*adapter)
    assert predicted(*adapter) != plain
    for edit in (
        lambda: change(model),
        lambda: text.write_text(text.read_text().replace("box", "bag")),
        lambda: (model / "chat_template.jinja").write_text("{{ messages }}"),
    ):
        edit()
        assert predicted() is None and probed()


# ---- The database ----


def test_a_remembered_hash_is_not_computed_again(quench, model, tmp_path):
    quench.convert(model, tmp_path / "first", *RTN)
    with closing(sqlite3.connect(quench.database)) as database, database:
        assert database.execute("UPDATE hashes SET hash = 1").rowcount == 1
    quench.convert(model, tmp_path / "second", *RTN)
    manifest = json.loads((tmp_path / "second/quench-manifest.json").read_text())
    assert int(manifest["source"]["weights"], 16) == 1
