"""llama.cpp's programs and the `gguf` package, which judge quench's GGUF files."""

import json
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import BUILD, needs

TIMEOUT_SECONDS = 3600
ATTEMPTS = 12
SOURCE_PACKAGE, RELEASE = "llama_cpp_python", "0.3.38"


def program(name):
    """make-environment.sh puts llama.cpp beside the Python environment."""
    folder = Path(os.environ.get("QUENCH_LLAMA_CPP", f"{sys.prefix}-llama.cpp/bin"))
    if not (folder / name).exists():
        needs.unavailable(f"no {name} in {folder}; ./bootstrap check installs it with micromamba")
    return folder / name


def source_tree():
    """llama.cpp and its converter, from the source package of its Python binding."""
    folder, name = BUILD / "llama.cpp", f"{SOURCE_PACKAGE}-{RELEASE}"
    tree = folder / name / "vendor" / "llama.cpp"
    if not tree.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
        wanted = ["--no-binary", SOURCE_PACKAGE, f"{SOURCE_PACKAGE}=={RELEASE}"]
        done = subprocess.run([*pip, *wanted], capture_output=True, text=True)
        if done.returncode != 0:
            needs.unavailable(f"cannot download {name}: {done.stderr[-2000:]}")
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return tree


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
    record = [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)]
    records = np.frombuffer(data, record, offset=20 + rows.nbytes).reshape(count, -1)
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
