"""llama.cpp's programs and the `gguf` package, which judge quench's GGUF files."""

import functools
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import ROOT, needs

TIMEOUT_SECONDS = 3600
ATTEMPTS = 12


@functools.cache
def installed(*programs):
    """The folder of make-llama.cpp.sh, which builds these programs if they are missing: minutes."""
    command = [ROOT / "tests" / "make-llama.cpp.sh", sys.prefix, *programs]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        needs.unavailable(f"cannot build llama.cpp: {done.stderr[-2000:]}")
    return Path(done.stdout.strip())


def program(name):
    """QUENCH_LLAMA_CPP names a folder of programs from another build."""
    other = os.environ.get("QUENCH_LLAMA_CPP")
    return (Path(other) if other else installed(name) / "build" / "bin") / name


def library(name):
    """Such as "ggml-base"."""
    return program("llama-quantize").with_name(f"lib{name}.so")


def source_tree():
    return installed() / "source"


@functools.cache
def converter():
    script = [sys.executable, ROOT / "tests" / "tools" / "converter.py"]
    env = {**os.environ, "PYTHONPATH": f"{source_tree()}:{source_tree() / 'gguf-py'}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(script, env=env, text=True, **pipes)


def convert(model, output, *options, pre="gpt-2"):
    """convert_hf_to_gguf.py, to BF16. `pre` is the pre-tokenizer, if it does not know the hash."""
    log = output.with_suffix(".log")
    arguments = [str(word) for word in (model, "--outfile", output, "--outtype", "bf16", *options)]
    print(json.dumps([arguments, pre, str(log)]), file=converter().stdin, flush=True)
    assert converter().stdout.readline() == "0\n", log.read_text()[-3000:]
    return output


def call(name, *arguments):
    command = [str(word) for word in (program(name), *arguments)]
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stderr[-3000:]}"
    return done


def quantize(source, output, mix, *options):
    call("llama-quantize", *options, source, output, mix, 1)
    return output


def tokenize(model, text_file, *options):
    done = call(
        "llama-tokenize", "-m", model, "-f", text_file, "--ids", "--no-escape", "--log-disable",
        *options,
    )  # fmt: skip
    return json.loads(done.stdout)


def search(pattern, name, *arguments):
    """The pattern's group in what a program prints. They sometimes exit before that is out."""
    for _ in range(ATTEMPTS):
        done = call(name, *arguments)
        if found := re.search(pattern, done.stdout + done.stderr):
            return found[1]
    raise AssertionError(f"no {pattern} in:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")


def perplexity(model, *options, figure=r"Final estimate: PPL = (\S+)"):
    quick = ["-t", 1, "--no-warmup", "-fit", "off"]
    return float(search(figure, "llama-perplexity", "-m", model, *quick, *options))


@dataclass
class Scores:
    """llama-perplexity scores the tokens of each row from `score_from` on."""

    perplexity: float
    rows: list
    score_from: int
    log_probabilities: np.ndarray  # [rows, scored, vocabulary], within 16 of each maximum


def score(model, text_file, dump, samples, length):
    sizes = ["-c", length, "-b", length, "--chunks", samples]
    figure = perplexity(model, "-f", text_file, *sizes, "--kl-divergence-base", dump)
    data = dump.read_bytes()
    _, vocabulary, count = np.frombuffer(data, "<i4", 3, len("_logits_"))
    rows = np.frombuffer(data, "<i4", count * length, 20).reshape(count, length)
    if (file := File(model)).key("tokenizer.ggml.add_bos_token"):  # in place of each first token
        rows = np.column_stack(
            [np.full(count, file.key("tokenizer.ggml.bos_token_id")), rows[:, 1:]]
        )
    record = [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)]
    records = np.frombuffer(data, record, offset=20 + 4 * rows.size).reshape(count, -1)
    values = records["codes"] * records["step"][..., None] + records["least"][..., None]
    return Scores(figure, rows.tolist(), length // 2 + 1, values[..., :vocabulary])


class File:
    """One GGUF file as the `gguf` package reads it."""

    def __init__(self, path):
        reader = needs.module("gguf").GGUFReader(path)
        self.fields = reader.fields
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.types = {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}
        self.data_bytes = sum(int(tensor.n_bytes) for tensor in reader.tensors)

    def key(self, name):
        return self.fields[name].contents()

    def values(self, name):
        tensor = self.tensors[name]
        if self.types[name] == "I32":
            return tensor.data
        return needs.module("gguf").dequantize(tensor.data, tensor.tensor_type)

    def rewrite(self, path, tensors):
        """Saves the architecture's name with these {name: (data, type)}, as another tool would."""
        writer = needs.module("gguf").GGUFWriter(path, self.key("general.architecture"))
        for name, (data, tensor_type) in tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def decoded(self):
        """Every tensor in f32, as `rewrite` takes them."""
        return {name: (self.values(name), None) for name in self.tensors}
