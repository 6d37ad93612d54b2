"""Whether `best`, calibrated on the bundled text, beats `rtn` on every text of the reference data.

transformers scores both outputs. The exit code is 1 if `rtn` is as good on any text.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import reference_texts

import support
from support import peer, tokens
from support.program import Quench

WINDOW, METHODS = 512, ("rtn", "best")


def convert(model, method, options, folder):
    output = folder / method
    Quench(folder / "runs.db").watch("run", model, "-o", output, "--method", method, *options)
    return peer.load(peer.write_unpacked(output, folder / f"{method}-decoded"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench run`.", allow_abbrev=False
    )
    parser.add_argument("--model", default=support.SMOLLM, help="a folder or hub id")
    parser.add_argument("--scheme", default="W4A16-g64")
    parser.add_argument("--windows", type=int, default=4, help="of each text to score")
    arguments, extra_options = parser.parse_known_args()
    paths, model = reference_texts.every_file(), support.model_folder(arguments.model)
    options, met = ["--scheme", arguments.scheme, *extra_options], True
    with tempfile.TemporaryDirectory(dir=support.BUILD) as folder:
        outputs = [convert(model, method, options, Path(folder)) for method in METHODS]
        original = peer.load(model)
        print("| KL on | `rtn` | `best` |\n|---|--:|--:|")
        for path in paths:
            rows = tokens.text_rows(model, reference_texts.read(path), arguments.windows, WINDOW)
            reference = peer.logits(original, rows).reshape(len(rows), WINDOW, -1)
            rounded, best = (peer.divergence(output, reference, rows) for output in outputs)
            print(f"| {path.name} | {rounded:.3f} | {best:.3f} |", flush=True)
            met &= best < rounded
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
