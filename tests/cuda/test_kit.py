"""The kit for a first visit to a real card, rehearsed on the stand-in."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from support import BUILD, ROOT, needs, synthetic
from support.checkpoint import Checkpoint

long = pytest.mark.long
# 100 MiB before the run, and then 500.
NVIDIA_SMI = """#!/bin/sh
case "$*" in *-lms*) echo 500; exec sleep 600 ;; *) echo 100 ;; esac
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    subprocess.run([ROOT / "tests/cuda/bundle.sh", BUILD, folder / "kit.tar.gz"], check=True)
    assert (folder / "kit.tar.gz").stat().st_size < 64 << 20
    subprocess.run(["tar", "-xf", folder / "kit.tar.gz", "-C", folder], check=True)
    return folder / "quench-cards"


@pytest.fixture
def visit(cards, request, tmp_path):
    """visit(step, env): the verdict on each check, and the text. The machine has no toolkit."""
    script, programs = request.getfixturevalue("kit") / "try-cards.sh", tmp_path / "bin"
    programs.mkdir()
    (programs / "nvidia-smi").write_text(NVIDIA_SMI)
    (programs / "nvidia-smi").chmod(0o755)

    def attempt(step, env):
        env = {**os.environ, "PATH": f"{programs}:/usr/bin:/bin", **env}
        command = [script, "--quick", "--step", step, tmp_path / "results"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        rows = re.findall(r"^(ok|FAILED|skipped) +(\S+)", done.stdout, re.MULTILINE)
        verdicts = {name: verdict for verdict, name in rows}
        passed = "FAILED" not in verdicts.values()
        assert (done.returncode, "PASSED" in done.stdout) == (1 - passed, passed)
        assert not list(tmp_path.glob("results.work*"))
        return verdicts, done.stdout

    return attempt


def returned(tmp_path, name):
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        return archive.extractfile(f"results/{name}").read().decode()


def succeeded(verdicts):
    assert "FAILED" not in verdicts.values()
    return {name for name, verdict in verdicts.items() if verdict == "ok"}


@long
def test_first_contact(visit, cards, tmp_path):
    verdicts, _ = visit("first", {**cards("2G"), "OWN_LIBC": "1"})
    assert succeeded(verdicts) >= {"self-test", "benchmark", "gptq-cuda0", "llama2-best"}
    assert "polished sweep" in returned(tmp_path, "benchmark.txt")
    (card,) = json.loads(returned(tmp_path, "llama2-gptq.json"))["profile"]
    assert card["device"].startswith("cuda:0") and card["seconds"] > 0


@long
def test_the_whole_model(visit, cards):
    verdicts, text = visit("full", cards("2G", "2G"))
    wanted = {"gptq-same-bytes", "best", "vram", "ram", "gptq-in-1500M", "kill-and-resume"}
    assert succeeded(verdicts) >= {*wanted, "qwen2-best", "qwen2-in-1500M", "team-on-host"}
    assert "with gptq in 30 s on one H100" in text and "with best in 60 s" in text
    assert "400 MiB; planned" in text


@long
def test_it_goes_on_after_the_card_is_refused(visit, cards):
    verdicts, text = visit("again", {**cards("2G", wrong="round_inputs*"), "PYTHON": "false"})
    assert (verdicts["self-test"], verdicts["llama2-gptq"]) == ("FAILED", "ok")
    assert "'round_inputs' gives wrong results" in text and verdicts["llm-compressor"] == "skipped"


@long
def test_new_kernels_and_the_peer(visit, cards, tmp_path):
    needs.module("llmcompressor")
    nvcc = re.search(r"^NVCC = (.*)", (BUILD / "Makefile").read_text(), re.MULTILINE)[1]
    (tmp_path / "bin/nvcc").write_text(f'#!/bin/sh\nexec {shutil.which(nvcc)} "$@"\n')
    (tmp_path / "bin/nvcc").chmod(0o755)
    # PyTorch is to find no card, since the stand-in could not serve it.
    (tmp_path / "python").write_text(f'#!/bin/sh\nLD_LIBRARY_PATH= exec {sys.executable} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    verdicts, _ = visit("again", {**cards("2G"), "PYTHON": str(tmp_path / "python")})
    assert succeeded(verdicts) >= {"build-kernels", "self-test", "llm-compressor"}


def test_a_random_model_like_another(quench, synthetic_model, tmp_path):
    source, shapes = synthetic_model("qwen3_moe", **synthetic.SMALLEST), tmp_path / "shapes"
    shapes.mkdir()
    shutil.copy(source / "config.json", shapes)
    quench("sample-model", tmp_path / "like", "--like", shapes)
    ours, theirs = Checkpoint(tmp_path / "like"), Checkpoint(source)
    assert {name: ours[name].shape for name in ours} == {
        name: theirs[name].shape for name in theirs
    }
    table = ours["model.embed_tokens.weight"]
    assert table.std() == pytest.approx(table.shape[1] ** -0.5, rel=0.05)

    quench.convert(tmp_path / "like", tmp_path / "out", "--method", "rtn", "--group-size", 32)
    refusal = quench("sample-model", tmp_path / "no", "--like", tmp_path / "out", code=2)
    assert "not quantized" in refusal.stderr and not (tmp_path / "no").exists()
