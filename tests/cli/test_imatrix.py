"""`quench imatrix`, the imatrix method and layer similarity."""

import shutil
import signal
import struct

import numpy as np
import pytest

from support import MIB, faults, imatrix, plans, tokens
from support.checkpoint import Checkpoint, digests

Q = "blk.0.attn_q.weight"
ENOUGH_TOKENS = 64


@pytest.fixture
def text(tmp_path):
    return tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(8, 64))


@pytest.fixture
def dense(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture
def moe(synthetic_model):
    return synthetic_model("glm4_moe", num_hidden_layers=3, n_routed_experts=4)


def gather(quench, model, path, *options, **keywords):
    return quench.json("imatrix", model, "-o", path, "--no-reuse", *options, **keywords)


def fallbacks(report):
    return {m["name"]: m["fallback"] for m in report["modules"] if m["fallback"]}


def test_both_forms_hold_the_same_means(quench, moe, text, tmp_path):
    report = gather(quench, moe, tmp_path / "i.gguf", *text)
    gather(quench, moe, tmp_path / "i.dat", *text)
    entries = imatrix.read_gguf(tmp_path / "i.gguf")
    means, samples, dataset = imatrix.read_legacy(tmp_path / "i.dat")
    assert (samples, dataset, means.keys()) == (8, "rows.jsonl", entries.keys())
    for name, entry in entries.items():
        assert entry.counts.sum() == 8 * 64 * (2 if "_exps" in name else 1)
        np.testing.assert_allclose(means[name], entry.means.ravel(), rtol=1e-6)
    assert report["output_bytes"] == sum(e.sums.nbytes + e.counts.nbytes for e in entries.values())
    assert len(entries) == 3 * 4 + 3 + 2 * 6


def test_a_file_gives_the_bytes_of_gathering_on_the_way(quench, moe, text, tmp_path):
    gather(quench, moe, tmp_path / "i.gguf", *text)
    direct = quench.convert(moe, tmp_path / "direct", "--method", "imatrix", *text)
    read = quench.convert(moe, tmp_path / "read", "--imatrix", tmp_path / "i.gguf")
    assert min(m["tokens"] for m in read["modules"]) >= ENOUGH_TOKENS
    assert (read["method"], read["calibration_tokens"]) == ("imatrix", 0)
    assert read["modules"] == direct["modules"]
    a, b = Checkpoint(tmp_path / "direct"), Checkpoint(tmp_path / "read")
    assert all(a.stored(name).tobytes() == b.stored(name).tobytes() for name in a)


def test_importance_lowers_the_weighted_error(quench, dense, tmp_path):
    importance = np.exp(2 * np.random.default_rng(0).standard_normal((1, 128)))
    name = "model.layers.0.self_attn.q_proj.weight"

    def error(label, *options):
        quench.convert(dense, tmp_path / label, "--format", "dense", *options)
        return (
            importance * (Checkpoint(tmp_path / label)[name] - Checkpoint(dense)[name]) ** 2
        ).sum()

    def by(label, write, values):
        path = write(tmp_path / f"{label}.bin", {Q: imatrix.Entry(values, np.array([512]))})
        return error(label, "--imatrix", path)

    weighted = by("gguf", imatrix.write_gguf, importance)
    assert by("legacy", imatrix.write_legacy, importance) == pytest.approx(weighted, rel=1e-2)
    assert weighted < 0.9 * by("flat", imatrix.write_gguf, np.ones((1, 128)))
    assert weighted < 0.8 * error("rtn", "--method", "rtn")
    assert by("zeroed", imatrix.write_gguf, np.zeros((1, 128))) == by(
        "ones", imatrix.write_legacy, np.ones((1, 128))
    )


def test_the_plan_has_no_hessians_and_a_file_needs_no_forward_pass(quench, dense, text, tmp_path):
    gathering, gptq = (quench.json("plan", dense, "--method", m) for m in ("imatrix", "gptq"))
    assert gathering["calibrated"] and gathering["hessian_peak_bytes"] == 0
    assert gathering["ram_peak_bytes"] < gptq["ram_peak_bytes"]
    gather(quench, dense, tmp_path / "i.dat", *text)
    unknown = plans.with_unknown_architecture(shutil.copytree(dense, tmp_path / "unknown"))
    report = quench.convert(
        unknown, tmp_path / "out", "--unverified", "--imatrix", tmp_path / "i.dat"
    )
    assert (report["status"], fallbacks(report), report["layer_similarity"]) == ("done", {}, [])


def test_starved_experts_fall_back_gradually(quench, synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model("glm4_moe"), tmp_path / "model")
    Checkpoint(model)["model.layers.1.mlp.gate.e_score_correction_bias"] = -9.0 * np.eye(8)[3]
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(2, 48))
    assert len(fallbacks(gather(quench, model, tmp_path / "i.gguf", *text))) == 3
    gather(quench, model, tmp_path / "i.dat", *text)
    assert imatrix.read_gguf(tmp_path / "i.gguf")["blk.1.ffn_up_exps.weight"].counts[3] == 0
    sources = {"direct": ["--method", "imatrix", *text]}
    sources |= {form: ["--imatrix", tmp_path / f"i.{form}"] for form in ("gguf", "dat")}
    for label, options in sources.items():
        found = fallbacks(quench.convert(model, tmp_path / label, *options))
        expert = "model.layers.1.mlp.experts.{}_proj".format
        assert found[expert("3.up")] == "no tokens: used the layer's statistics"
        assert found[expert("3.down")] == "no tokens: used equal importance"
        assert label == "dat" or found[expert("0.up")].startswith("few tokens")


def entries_with(value, width=128):
    sums = np.ones((1, width))
    sums[0, 5] = value
    return {Q: imatrix.Entry(sums, np.array([512]))}


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


BAD_FILES = {
    "nan for blk.0.attn_q": lambda path: imatrix.write_gguf(path, entries_with(np.nan)),
    "inf for blk.0.attn_q": lambda path: imatrix.write_legacy(path, entries_with(np.inf)),
    "holds -1 for": lambda path: imatrix.write_legacy(path, entries_with(-512)),
    "another model's": lambda path: imatrix.write_gguf(path, entries_with(1, 96)),
    "names none": lambda path: imatrix.write_legacy(path, {"x": entries_with(1)[Q]}),
    "cut short": lambda path: cut(imatrix.write_legacy(path, entries_with(1)), 200),
    "damaged at byte": lambda path: path.write_bytes(struct.pack("<ii", 1, -5)),
    "no importance matrix: --imatrix takes": lambda path: imatrix.write_gguf(path, {}),
    "--calib": lambda path: path.write_text("Some calibration text."),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "empty": lambda path: path.touch(),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused(quench, dense, cause, tmp_path):
    BAD_FILES[cause](tmp_path / "bad")
    result = quench("run", dense, "-o", tmp_path / "out", "--imatrix", tmp_path / "bad", code=2)
    assert cause in result.stderr and not list(tmp_path.glob("out*"))


def test_a_partial_file_warns_and_other_methods_refuse_it(quench, dense, tmp_path):
    path = imatrix.write_legacy(tmp_path / "i.dat", entries_with(2))
    report = quench.convert(dense, tmp_path / "out", "--imatrix", path)
    assert "lacks 13" in report["warnings"][0] and len(fallbacks(report)) == 13
    refusal = quench("plan", dense, "--imatrix", path, "--method", "gptq", code=2)
    assert "would not use" in refusal.stderr


def test_a_changed_file_is_not_resumed_or_reused(quench, dense, text, tmp_path):
    path, output = tmp_path / "i.gguf", tmp_path / "out"
    gather(quench, dense, path, *text)
    original = path.read_bytes()
    stop = faults.signal_at(faults.WEIGHT_WRITES, 25, signal.SIGINT)
    quench("run", dense, "-o", output, "--imatrix", path, env=stop, code=4)
    entries = imatrix.read_gguf(path)
    entries[Q].sums[0, 0] *= 2
    other = imatrix.write_gguf(tmp_path / "other.gguf", entries)
    shutil.copy(other, path)
    assert "importance matrix has changed" in quench("resume", code=2).stderr
    path.write_bytes(original)
    assert quench.json("resume")["status"] == "done"
    for label, source, reused in (("same", path, 2), ("changed", other, 0)):
        report = quench.json("run", dense, "-o", tmp_path / label, "--imatrix", source)
        assert report["layers_reused"] == reused


@pytest.mark.parametrize("places", [3, pytest.param(40, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("name", "stop", "code"), [("i.gguf", signal.SIGINT, 4), ("i.dat", signal.SIGKILL, -9)]
)
def test_gathering_resumes(quench, moe, text, name, stop, code, places, tmp_path):
    path, calls, log = tmp_path / name, f"write */{name}", tmp_path / "calls.log"
    whole = gather(quench, moe, path, *text, env=faults.logged(calls, log))
    expected = path.read_bytes()
    writes = len(log.read_text().splitlines())
    for number in np.linspace(writes - 45, writes - 8, places).astype(int):
        path.unlink()
        fault = faults.signal_at(calls, number, stop)
        quench("imatrix", moe, "-o", path, "--no-reuse", *text, env=fault, code=code)
        assert not path.exists()
        resumed = quench.json("resume")
        assert path.read_bytes() == expected
        assert resumed["layer_similarity"] == whole["layer_similarity"]


def test_gathering_keeps_to_the_least_budget(quench, moe, tmp_path):
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(48, 128))
    refusal = gather(quench, moe, tmp_path / "a.gguf", *text, "--max-ram", "1M", code=3)
    least = -(-refusal["min_ram_bytes"] // 1024) * 1024
    free = gather(quench, moe, tmp_path / "a.gguf", *text)
    lean, peak = quench.measure(
        "imatrix", moe, "-o", tmp_path / "b.gguf", "--no-reuse", *text, "--max-ram", least
    )
    assert peak <= lean["predicted_ram_bytes"] <= least < free["predicted_ram_bytes"] - MIB
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert lean["layer_similarity"] == free["layer_similarity"]


def test_the_first_non_finite_activation_is_named(quench, dense, tmp_path):
    model = shutil.copytree(dense, tmp_path / "model")
    rows = tokens.random_rows(4, 16, vocabulary=200)
    rows[2][7] = 255
    embedding = Checkpoint(model)["model.embed_tokens.weight"]
    embedding[255, 0] = np.inf
    Checkpoint(model)["model.embed_tokens.weight"] = embedding
    text = tokens.options(tmp_path / "rows.jsonl", rows)
    message = gather(quench, model, tmp_path / "i.gguf", *text, code=2)["error"]
    assert "layers.0.self_attn.q_proj" in message and "token 7 of sample 2" in message
    assert not (tmp_path / "i.gguf").exists()


@pytest.mark.parametrize("method", ["imatrix", "gptq", "best"])
def test_similarity_survives_resume_and_reuse(quench, moe, text, method, tmp_path):
    options, log = ["--method", method, *text], tmp_path / "calls.log"
    whole = quench.convert(
        moe, tmp_path / "a", *options, env=faults.logged(faults.WEIGHT_WRITES, log)
    )
    expected = whole["layer_similarity"]
    assert [layer["layer"] for layer in expected] == [0, 1, 2]

    among_experts = int(0.4 * len(log.read_text().splitlines()))
    kill = faults.signal_at(faults.WEIGHT_WRITES, among_experts, signal.SIGKILL)
    quench("run", moe, "-o", tmp_path / "b", "--no-reuse", *options, env=kill, code=-9)
    assert quench.json("resume")["layer_similarity"] == expected
    assert digests(tmp_path / "b") == digests(tmp_path / "a")

    again = quench.json("run", moe, "-o", tmp_path / "c", *options)
    assert (again["layers_reused"], again["layer_similarity"]) == (3, expected)
    assert "forward" not in again["timings"]


def test_similarity_covers_ignored_layers_and_is_printed(quench, dense, text, tmp_path):
    options = ["--method", "imatrix", "--ignore", "model.layers.1.*", *text]
    last = quench.convert(dense, tmp_path / "out", *options)["layer_similarity"][1]
    row = ["1", *(f"{last[key]:.4f}" for key in ("whole", "attention", "feed_forward"))]

    def shows(*arguments):
        return any(line.split()[:4] == row for line in quench(*arguments).stdout.splitlines())

    assert shows("show", 1)
    assert shows("imatrix", dense, "-o", tmp_path / "a.gguf", *text, "--layer-similarity")
    assert not shows("imatrix", dense, "-o", tmp_path / "b.gguf", *text)
