"""What runs without --calib give, beside those of release 0.1.0, whose program --release names.

transformers scores W4A16, and llama-perplexity the GGUF files, over the second half of each window.
The exit code is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf_job
import numpy as np
import reference_texts

import support
from support import needs, peer, tokens
from support.program import Quench

WINDOW = 512
GGUF = ["--format", "gguf"]
EMBEDDING_ALONE = [*GGUF, "--scheme", "BF16", "--token-embedding-type", "Q4_0"]


class Bench:
    """Outputs and figures stay in `folder`, where a later call finds them."""

    def __init__(self, arguments, extra_options, folder):
        self.windows, self.folder, self.options = arguments.windows, folder, extra_options
        self.programs = {
            "release": Quench(folder / "release.db", arguments.release.resolve()),
            "now": Quench(folder / "now.db"),
        }

    def convert(self, side, model, name, *options):
        output = self.folder / f"{side}-{name}"
        if not output.exists():
            self.programs[side].watch("run", model, "-o", output, *options, *self.options)
        return output

    def remembered(self, name, work):
        path = self.folder / f"{name}-{self.windows}.json"
        if not path.exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def score_gguf(self, model, path):
        original = self.convert(
            "now", model, f"{model.name}.gguf", *GGUF, "--method", "rtn", "--scheme", "F16"
        )
        wiki = (reference_texts.DATA / "wiki.test.raw").read_text()

        def divergence(name, text):
            source, base = self.folder / "text", original.with_suffix(f".{name}-{self.windows}")
            source.write_text(text[: 16 * (2 * self.windows + 2) * WINDOW])
            return gguf_job.divergence(path, original, base, source, 2 * self.windows)

        texts = {"WikiText-2": wiki, "chats": reference_texts.mixed_chats()}
        return self.remembered(path.name, lambda: {k: divergence(k, v) for k, v in texts.items()})

    def score_checkpoints(self, model, outputs):
        """{text: its KL divergence for each output}"""

        def work():
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                decoded = [peer.write_unpacked(each, Path(folder) / each.name) for each in outputs]
                original, *quantized = map(peer.load, (model, *decoded))
                return {
                    name: divergences(original, quantized, rows)
                    for name, rows in held_out_rows(model, self.windows)
                }

        return self.remembered("checkpoints", work)


def divergences(original, models, rows):
    torch, sums = needs.module("torch"), np.zeros(len(models))
    for row in rows:
        theirs, *ours = (
            torch.from_numpy(peer.logits(each, [row])).log_softmax(-1)
            for each in (original, *models)
        )
        sums += [(theirs.exp() * (theirs - each)).sum().item() for each in ours]
    return (sums / sum(map(len, rows))).tolist()


def held_out_rows(model, windows):
    """Each file's first windows as plain text, then its first chats in the model's template."""
    tokenizer = needs.module("transformers").AutoTokenizer.from_pretrained(model)
    for path in reference_texts.every_file():
        yield path.name, tokens.text_rows(model, reference_texts.read(path), windows, WINDOW)
    for path in filter(reference_texts.is_chat, reference_texts.every_file()):
        chats = [*reference_texts.messages(path)][:windows]
        texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
        rows = tokenizer(texts, add_special_tokens=False, truncation=True, max_length=WINDOW)
        yield f"{path.name}, in the template", rows["input_ids"]


def report(title, release, now, targets):
    """`targets` are the least shares by which some of the figures must be lower."""
    print(f"\n| {title} | 0.1.0 | Now | Less by | Target |\n|---|--:|--:|--:|---|")
    missed = [name for name, least in targets.items() if 1 - now[name] / release[name] < least]
    for name, before in release.items():
        target = f"{targets[name]:.0%}{', MISSED' * (name in missed)}" if name in targets else ""
        print(
            f"| {name} | {before:.4f} | {now[name]:.4f} | {1 - now[name] / before:.0%} | {target} |"
        )
    return not missed


def w4a16(bench):
    model = support.model_folder(support.SMOLLM)
    files = reference_texts.every_file()
    chats = [path.name for path in files if reference_texts.is_chat(path)]
    means = {
        "mean of the files": [path.name for path in files],
        "mean of the chats, as plain text": chats,
        "mean of the chats, in the template": [f"{name}, in the template" for name in chats],
    }
    outputs = [bench.convert(side, model, "W4A16", "--scheme", "W4A16") for side in bench.programs]
    scores = bench.score_checkpoints(model, outputs)
    scores |= {name: np.mean([scores[key] for key in keys], 0) for name, keys in means.items()}
    sides = [{name: pair[i] for name, pair in scores.items()} for i in range(2)]
    return report("SmolLM2, W4A16", *sides, dict(zip(means, (0.2, 0.35, 0.35), strict=True)))


def both_ggufs(bench, source, name, options_for):
    model = support.model_folder(source)
    return [
        bench.score_gguf(model, bench.convert(side, model, f"{name}.gguf", *options_for(side)))
        for side in bench.programs
    ]


def embedding(bench):
    release, now = both_ggufs(bench, support.SMOLLM, "embedding", lambda _: EMBEDDING_ALONE)
    report("SmolLM2, a Q4_0 embedding alone", release, now, {})
    met = max(now.values()) <= 0.045
    print(f"the target of 0.045 is {'met' if met else 'MISSED'}")
    return met


def fit(bench):
    def fitted(side):
        recipe = bench.folder / f"{side}-fit.yaml"
        job = ["fit", support.model_folder(support.SMOLLM), *GGUF, "--bpw", 5.5, "-o", recipe]
        if not recipe.exists():
            bench.programs[side].watch(*job, *bench.options)
        return ["--recipe", recipe]

    release, now = both_ggufs(bench, support.SMOLLM, "fit", fitted)
    return report("SmolLM2, fitted to 5.5 bits", release, now, dict.fromkeys(now, 0.15))


def q4_k_m(bench):
    options = [*GGUF, "--scheme", "Q4_K_M"]
    release, now = both_ggufs(bench, support.GRANITE, "Q4_K_M", lambda _: options)
    return report("Granite, Q4_K_M", release, now, dict.fromkeys(now, 0.15))


PARTS = {"W4A16": w4a16, "embedding": embedding, "fit": fit, "Q4_K_M": q4_k_m}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to quench.", allow_abbrev=False
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--release", type=Path, required=True, metavar="PROGRAM")
    parser.add_argument("--windows", type=int, default=4, help="of each text; twice that for GGUF")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep results here, or reuse them")
    arguments, extra_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=support.BUILD) as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(arguments, extra_options, folder)
        results = [PARTS[part](bench) for part in arguments.parts or PARTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
