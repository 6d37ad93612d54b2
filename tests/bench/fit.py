"""Whether `quench fit` beats the usual mixes at their size, and how well a probe ranks recipes.

W4A16 and the ranking are scored by transformers, and the GGUF mixes by llama-perplexity, all on
WikiText-2's test set. The probe and the methods see its validation set. Options that are not
listed here go to quench.
"""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

import gguf_job
import numpy as np
from figures import Outcome, Target, judge, print_table

import support
from support import SHARED, peer, tokens
from support.program import Quench

WINDOW = 512
PARTS = ["W4A16", "ranking", "IQ2_M", "Q3_K_M", "Q4_K_M"]
LEAST_GAIN, LEAST_CORRELATION, RECIPES = 1 / 0.85, 0.9, 20
HELD_OUT = SHARED / "data" / "wiki.test.raw"


class Subject:
    """One model, with the options that all its commands share."""

    def __init__(self, source, arguments, extra_options, folder):
        self.model = support.model_folder(source)
        self.arguments, self.folder = arguments, folder
        self.quench = Quench(arguments.db or folder / "runs.db")
        self.options = ["--calib", SHARED / "data" / "wiki.valid.raw", "--seq-len", WINDOW]
        self.options += ["--samples", arguments.samples, "--method", arguments.method]
        self.options += extra_options
        probe = self.quench.watch("probe", self.model, *self.options)
        print(f"the probe of {source} took {probe['seconds']:.0f} s, on {probe['tokens']} tokens")

    def measure(self, score, *options):
        """The recipe's plan, and the KL divergence of what it writes."""
        plan = self.quench.json("plan", self.model, *self.options, *options)
        output = self.folder / ("out.gguf" if plan["format"] == "gguf" else "out")
        self.quench.watch("run", self.model, "-o", output, "--no-reuse", *self.options, *options)
        divergence = score(output)
        (shutil.rmtree if output.is_dir() else Path.unlink)(output)
        print(f"predicted {plan['predicted_kl']:.4f}, measured {divergence:.4f}", flush=True)
        return plan, divergence

    def beats_mix(self, score, scheme, *options):
        mix, mix_kl = self.measure(score, "--scheme", scheme, *options)
        recipe = self.folder / "fitted.yaml"
        size = mix["output_bytes"]
        self.quench("fit", self.model, "--size", size, "-o", recipe, *self.options, *options)
        fitted, fitted_kl = self.measure(score, "--recipe", recipe)
        outcomes = {
            scheme: Outcome(data_bytes=size, kl_wiki=mix_kl),
            "fit": Outcome(data_bytes=fitted["output_bytes"], kl_wiki=fitted_kl),
        }
        print(f"\n{recipe.read_text()}")
        print_table(outcomes)
        lands = 0.99 * size <= fitted["output_bytes"] <= size
        print(f"the fit is {1 - fitted['output_bytes'] / size:.3%} under", flush=True)
        return judge(outcomes, [Target("fit", "kl_wiki", LEAST_GAIN, (scheme,))]) and lands


def transformers_scorer(subject):
    rows = tokens.text_rows(subject.model, HELD_OUT.read_text(), subject.arguments.windows, WINDOW)
    reference = peer.logits(peer.load(subject.model), rows).reshape(len(rows), WINDOW, -1)

    def score(output):
        with tempfile.TemporaryDirectory(dir=subject.folder) as folder:
            if "quantization_config" in (output / "config.json").read_text():
                output = peer.write_unpacked(output, Path(folder) / "model")
            return peer.divergence(peer.load(output), reference, rows)

    return score


def llama_cpp_scorer(subject):
    """It shares what it keeps with job B."""
    arguments = subject.arguments
    kept = (arguments.keep_peer or subject.folder).resolve()
    kept /= f"B-{Path(arguments.gguf_model).name}-{gguf_job.SAMPLES}"
    kept.mkdir(parents=True, exist_ok=True)
    tree = gguf_job.prepare_tree(arguments)
    bench = gguf_job.Bench(subject.model, tree, arguments, {}, subject.folder, kept)
    bench.convert()
    text = subject.folder / "kl_wiki.txt"
    text.write_text(HELD_OUT.read_text()[: 16 * (arguments.windows + 2) * WINDOW])
    return lambda output: bench.divergence(output, text, arguments.windows)


def varied_recipe(draw, layers):
    """Some roles in some stretches of layers get other widths, groups or zero points."""

    def scheme(widths):
        grouping = draw.choice(["g32", "g64", "channel"])
        return f"W{draw.choice(widths)}A16-{grouping}{draw.choice(['', '-asym'])}"

    options = ["--format", "dense", "--scheme", scheme([4])]
    for _ in range(draw.randint(2, 6)):
        first = draw.randrange(layers)
        stretch = "|".join(map(str, range(first, draw.randint(first + 1, layers))))
        roles = "|".join(draw.sample(["q", "k", "v", "o", "gate", "up", "down"], 3))
        options += ["--set", rf"re:.*\.({stretch})\..*\.({roles})_proj$={scheme([3, 8, 8])}"]
    return options


def rank_correlation(a, b):
    return np.corrcoef(np.argsort(np.argsort(a)), np.argsort(np.argsort(b)))[0, 1]


def ranks_well(subject, score):
    layers = subject.quench.json("inspect", subject.model)["layer_count"]
    draw = random.Random(0)
    results = [subject.measure(score, *varied_recipe(draw, layers)) for _ in range(RECIPES)]
    measured = np.array([divergence for _, divergence in results])
    predicted = np.array([plan["predicted_kl"] for plan, _ in results])
    correlation, ratios = rank_correlation(predicted, measured), measured / predicted
    print(
        f"\nOver {RECIPES} recipes with a KL of {measured.min():.3f} to {measured.max():.3f},"
        f" measured / predicted is {ratios.min():.2f} to {ratios.max():.2f}, and the rank"
        f" correlation {correlation:.3f}; the target of {LEAST_CORRELATION} is"
        f" {'met' if correlation >= LEAST_CORRELATION else 'MISSED'}"
    )
    return correlation >= LEAST_CORRELATION


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--model", default=support.SMOLLM, help="for W4A16 and the ranking")
    parser.add_argument("--gguf-model", default=support.GRANITE)
    parser.add_argument("--method", default="gptq")
    parser.add_argument("--samples", type=int, default=32, help="calibration windows")
    parser.add_argument("--windows", type=int, default=16, help="held-out windows")
    parser.add_argument("--db", type=Path, help="a database whose probes to use and keep")
    parser.add_argument("--keep-peer", type=Path, metavar="DIR", help="as in jobs.py")
    parser.add_argument("--llama-cpp", type=Path, metavar="TREE", help="as in jobs.py")
    return parser.parse_known_args()


def main():
    arguments, extra_options = parse_arguments()
    parts, met = arguments.parts or PARTS, True
    mixes = [part for part in parts if part.startswith(("Q", "IQ"))]
    with tempfile.TemporaryDirectory() as folder:
        if len(mixes) < len(parts):
            subject = Subject(arguments.model, arguments, extra_options, Path(folder))
            score = transformers_scorer(subject)
        for part in (part for part in parts if part not in mixes):
            met &= (
                ranks_well(subject, score) if part == "ranking" else subject.beats_mix(score, part)
            )
        if mixes:
            subject = Subject(arguments.gguf_model, arguments, extra_options, Path(folder))
            score = llama_cpp_scorer(subject)
        for mix in mixes:
            met &= subject.beats_mix(score, mix, "--format", "gguf")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
