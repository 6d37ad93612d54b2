"""Job B of jobs.py: one quench run beside llama.cpp's convert, imatrix and quantize."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from figures import Outcome, Target, judge, once, print_table

import support
from support import SHARED, limits, llama_cpp, tokens
from support.program import Quench

WINDOW, SAMPLES = 512, 32
METHODS = ["given", "imatrix", "gptq", "best"]  # "given" is imatrix, from llama.cpp's matrix
PROGRAMS = ("llama-imatrix", "llama-quantize", "llama-perplexity")
PURE = ("--pure", "--token-embedding-type", "bf16")
CODEBOOKS = ("IQ2_XS", "IQ3_XXS")
# Both tools take these options.
TYPES = {"Q4_K_M": (), **dict.fromkeys(("Q4_0", "Q3_K", *CODEBOOKS), PURE)}
THREADS = len(os.sched_getaffinity(0))


def targets(name):
    whole, alone = ("llama.cpp",), ("llama-quantize alone",)
    yield Target("quench gptq", "kl_wiki", 1, whole)
    yield Target("quench gptq", "data_bytes", 1, whole)
    yield Target("quench best", "kl_wiki", 1.5 if name == "Q4_K_M" else 2, whole)
    yield Target("quench best", "kl_chat", 1.5 if name in CODEBOOKS else 1.3, whole)
    if name in CODEBOOKS:
        yield Target("quench given", "kl_wiki", 1, whole)
        yield Target("quench given", "seconds", 3, alone)
    if name == "Q4_K_M":
        yield Target("quench imatrix", "seconds", 3, whole)
        yield Target("quench given", "seconds", 4, alone)


def add_options(parser):
    group = parser.add_argument_group("job B")
    group.add_argument("--types", type=lambda text: text.split(","), default=list(TYPES))
    group.add_argument(
        "--llama-cpp", type=Path, metavar="TREE", help="a source tree, built in TREE/build"
    )


def run(*command):
    subprocess.run([str(word) for word in command], stdout=sys.stderr, check=True)


def build_tree(tree):
    if all((tree / "build" / "bin" / name).exists() for name in PROGRAMS):
        return
    unused = ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_SERVER=OFF"]
    unused += ["-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF"]
    native = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    run("cmake", "-S", tree, "-B", tree / "build", *native, *unused)
    run("cmake", "--build", tree / "build", "-j", THREADS, "--target", *PROGRAMS)


def window_options(count):
    return ["-c", WINDOW, "-b", WINDOW, "--chunks", count, "-t", THREADS]


def divergence(path, original, base, text, windows):
    """The original's logits are saved as `base`, unless they are there."""
    options = ["-f", text, *window_options(windows), "--kl-divergence-base"]
    if not base.exists():
        llama_cpp.perplexity(original, *options, f"{base}.part")
        Path(f"{base}.part").rename(base)
    mean = r"Mean +KLD: +(\S+)"
    return llama_cpp.perplexity(path, *options, base, "--kl-divergence", figure=mean)


class Bench:
    """What llama.cpp makes goes to `kept`, and is reused if it is found there."""

    def __init__(self, model, tree, arguments, texts, folder, kept):
        self.model, self.tree, self.folder, self.kept = model, tree, folder, kept
        self.samples = arguments.samples or SAMPLES
        self.texts, self.quench = texts, Quench(folder / "runs.db")
        self.calibration = SHARED / "data" / "wiki.valid.raw"
        self.original, self.imatrix = kept / "bf16.gguf", kept / "imatrix.gguf"

    def step(self, name, *command):
        def work():
            with limits.measured() as cost:
                run(*cost.launcher, *command)
            return Outcome.of(cost)

        return once(self.kept / f"{name}.json", work)

    def convert(self):
        converter = [sys.executable, self.tree / "convert_hf_to_gguf.py", self.model]
        return self.step("convert", *converter, "--outtype", "bf16", "--outfile", self.original)

    def gather(self):
        command = [llama_cpp.program("llama-imatrix"), "-m", self.original, "-f", self.calibration]
        command += [*window_options(self.samples), "--no-ppl", "-o", self.imatrix]
        return self.step("imatrix", *command)

    def divergence(self, path, text, windows):
        base = self.kept / f"{text.stem}-{windows}.logits"
        return divergence(path, self.original, base, text, windows)

    def score(self, path, outcome):
        print(f"scoring {path.name}", file=sys.stderr)
        scores = {key: self.divergence(path, *text) for key, text in self.texts.items() if text[1]}
        return replace(outcome, data_bytes=llama_cpp.File(path).data_bytes, **scores)

    def run_peer(self, name):
        output = self.kept / f"{name}.gguf"
        quantize = [llama_cpp.program("llama-quantize"), "--imatrix", self.imatrix]
        quantize += [*TYPES.get(name, PURE), self.original, output, name, THREADS]
        steps = [self.convert(), self.gather(), self.step(name, *quantize)]
        figures = self.kept / f"{name}-{'-'.join(str(n) for _, n in self.texts.values())}.json"
        whole = once(figures, lambda: self.score(output, Outcome.of(*steps)))
        return {"llama.cpp": whole, "llama-quantize alone": steps[-1]}

    def run_quench(self, name, method, extra_options):
        output = self.folder / f"quench-{method}-{name}.gguf"
        options = ["--format", "gguf", "--scheme", name, *TYPES.get(name, PURE), *extra_options]
        if method == "given":
            self.gather()
            options += ["--method", "imatrix", "--imatrix", self.imatrix]
        else:
            rows = tokens.text_rows(self.model, self.calibration.read_text(), self.samples, WINDOW)
            options += ["--method", method, *tokens.options(self.folder / "rows.jsonl", rows)]
        with limits.measured() as cost:
            self.quench.watch(
                "run", self.model, "-o", output, "--no-reuse", *options, launcher=cost.launcher
            )
        outcome = self.score(output, Outcome.of(cost))
        output.unlink()
        return outcome


def prepare_tree(arguments):
    """The tests' own llama.cpp will not do: most of it is built without optimisation."""
    tree = (arguments.llama_cpp or llama_cpp.source_tree()).resolve()
    build_tree(tree)
    os.environ["QUENCH_LLAMA_CPP"] = str(tree / "build" / "bin")
    return tree


def run_job(arguments, extra_options, domains, folder):
    """`domains` is {figure: (text, windows)}. Whether no target was missed."""
    source, tree = arguments.model or support.GRANITE, prepare_tree(arguments)
    model = support.model_folder(source)
    samples = arguments.samples or SAMPLES
    kept = (arguments.keep_peer or folder).resolve() / f"B-{Path(source).name}-{samples}"
    kept.mkdir(parents=True, exist_ok=True)
    texts = {key: (kept / f"{key}.txt", windows) for key, (_, windows) in domains.items()}
    for key, (text, windows) in domains.items():
        texts[key][0].write_text(text[: 16 * (windows + 2) * WINDOW])
    bench = Bench(model, tree, arguments, texts, folder, kept)
    bench.convert()

    met = True
    for name in arguments.types:
        outcomes = {} if arguments.peers == [] else bench.run_peer(name)
        for method in METHODS if arguments.methods is None else arguments.methods:
            outcomes[f"quench {method}"] = bench.run_quench(name, method, extra_options)
        print(f"\nJob B: {source} to {name}, {samples} x {WINDOW} tokens, {THREADS} cores")
        print_table(outcomes)
        met &= judge(outcomes, targets(name))
    return met
