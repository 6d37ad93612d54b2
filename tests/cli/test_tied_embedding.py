"""In GGUF, MLC and MLX a tied embedding is the head too, and is calibrated on the head's inputs."""

import shutil
import signal

import numpy as np
import pytest

from support import faults, llama_cpp, needs, plans, tokens
from support.checkpoint import Checkpoint

EMBEDDING = "model.embed_tokens"
GGUF = ["--format", "gguf", "--threads", 1]


def alone(scheme):
    return [*GGUF, "--scheme", "BF16", "--token-embedding-type", scheme]


@pytest.fixture(scope="module")
def model(synthetic_model, tmp_path_factory):
    """As in real models, a few of the head's inputs are large and nearly constant."""
    sizes = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    source = synthetic_model("llama", **sizes, tie_word_embeddings=True)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("tied") / "model")
    weights, mlp = Checkpoint(folder), "model.layers.1.mlp.{}_proj.weight".format
    weights[mlp("up")] = weights[mlp("gate")]  # so every product is positive
    large = np.arange(256)[:, None] % 32 == 0
    weights[mlp("down")] = np.where(large, 0.5, weights[mlp("down")])
    weights["model.norm.weight"] = np.full(256, 0.1, "f4")
    return folder


@pytest.fixture
def text(tmp_path):
    return tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(10, 64))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("imatrix", alone("Q4_0")),
        ("gptq", alone("Q4_0")),
        pytest.param("qqq", alone("IQ4_NL"), marks=pytest.mark.long),
        ("best", alone("Q3_K")),
        ("best", ["--format", "mlc", "--threads", 1]),
        pytest.param("best", ["--format", "mlx", "--threads", 1], marks=pytest.mark.long),
    ],
)
def test_every_method_lowers_the_divergence(quench, model, text, tmp_path, method, options):
    held_out = tokens.options(tmp_path / "held.jsonl", tokens.random_rows(4, 64, 1), "--text")
    quench.convert(model, tmp_path / "rounded", *options, "--method", "rtn")
    run = quench.convert(model, tmp_path / "calibrated", *options, *text, "--method", method)
    assert {each["name"]: each["tokens"] for each in run["modules"]}[EMBEDDING] == 640
    rounded, calibrated = (quench.json("eval", run, *held_out)["kl_mean"] for run in (1, 2))
    assert calibrated < 0.3 * rounded


def test_its_error_as_an_embedding_stays_small(quench, model, text, tmp_path):
    """Undamped, the sweep would move the large inputs' errors onto the small ones', magnified."""
    folder = shutil.copytree(model, tmp_path / "uneven")
    Checkpoint(folder)["model.norm.weight"] = np.where(np.arange(256) % 16, 0.01, 0.3).astype("f4")
    original, errors = Checkpoint(folder)[f"{EMBEDDING}.weight"], []
    for method in ("rtn", "gptq"):
        output = tmp_path / f"{method}.gguf"
        quench.convert(folder, output, *alone("Q4_0"), *text, "--method", method, "--damp", 0.0001)
        tensor = llama_cpp.File(output).tensors["token_embd.weight"]
        decoded = needs.module("gguf").dequantize(tensor.data, tensor.tensor_type)
        errors.append(np.square(decoded - original).sum())
    assert errors[1] < 2 * errors[0]


def test_an_embedding_model_is_not_calibrated_on_a_head(quench, model, text, tmp_path):
    folder = shutil.copytree(model, tmp_path / "pooled")
    (folder / "pooling").mkdir()
    (folder / "pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    module = '[{"path": "pooling", "type": "sentence_transformers.models.Pooling"}]'
    (folder / "modules.json").write_text(module)
    job = [*alone("Q4_0"), *text, "--set", "*.0.*.q_proj=Q8_0"]
    modules = quench.convert(folder, tmp_path / "out.gguf", *job)["modules"]
    assert [(each["name"] == EMBEDDING, each["tokens"]) for each in modules] == [
        (True, 0),
        (False, 640),
    ]


def test_it_depends_on_the_layers_and_they_do_not_on_it(quench, model, text, tmp_path):
    job = [*GGUF, *text, "--scheme", "Q4_0"]
    layers = quench.convert(model, tmp_path / "first.gguf", *job)["layer_count"]
    changes = {
        "embedding": (["--token-embedding-type", "Q5_1"], layers),
        "last": (["--set", f"*.{layers - 1}.mlp.down_proj=Q2_K"], layers - 1),
    }
    for name, (change, reused) in changes.items():
        paths = [tmp_path / name / way / "model.gguf" for way in ("reused", "fresh")]
        for path in paths:
            path.parent.mkdir(parents=True)
        assert quench.json("run", model, "-o", paths[0], *job, *change)["layers_reused"] == reused
        quench.convert(model, paths[1], *job, *change)
        assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.long
def test_a_run_that_is_killed_in_the_embedding_resumes(quench, model, text, tmp_path):
    job, log, writes = [*GGUF, *text], tmp_path / "writes.log", "write *.gguf"
    whole = quench.convert(model, tmp_path / "model.gguf", *job, env=faults.logged(writes, log))
    for number in range(len(log.read_text().splitlines()), 0, -1):  # norms and header come last
        output = tmp_path / str(number) / "model.gguf"
        kill = faults.signal_at(writes, number, signal.SIGKILL)
        quench("run", model, "-o", output, "--no-reuse", *job, env=kill, code=-signal.SIGKILL)
        run = max(each["id"] for each in quench.json("runs"))
        if EMBEDDING not in (
            done := [each["name"] for each in quench.json("show", run)["modules"]]
        ):
            break
    assert len(done) == len(whole["modules"]) - 1
    quench("resume", run, "--max-ram", quench.json("plan", model, *job)["min_ram_bytes"])
    assert output.read_bytes() == (tmp_path / "model.gguf").read_bytes()


def test_a_team_matches_one_worker(quench, model, text, tmp_path):
    job = [*alone("Q4_0"), *text, "--method", "gptq", "--device"]
    one, two = (quench.convert(model, tmp_path / name, *job, name) for name in ("cpu", "cpu,cpu"))
    assert two["modules"][0]["error"] == pytest.approx(one["modules"][0]["error"], rel=0.05)


def test_the_probe_knows(quench, model, text):
    quench("probe", model, *text, "--threads", 1)
    rounded, swept = (
        plans.make(quench, model, *alone("Q4_0"), *text, "--method", method)["predicted_kl"]
        for method in ("rtn", "gptq")
    )
    assert swept < 0.5 * rounded
