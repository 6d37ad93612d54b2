"""Digests of every family x method x format, to show that a change alters no output.
Record them with one build, and compare another against the record. They hold on one machine only,
since kernel variants round differently. The exit code is 1 if any differs.
"""

import argparse
import hashlib
import itertools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from support import BUILD, adapters, teams, tiny
from support.checkpoint import file_digests
from support.program import Quench

METHODS = ["rtn", "hqq", "imatrix", "gptq", "qqq", "best"]
FORMATS = [
    "compressed-tensors",
    "gptq",
    "gptq_v2",
    "awq",
    "qqq",
    "gguf",
    "dense",
    "hqq",
    "mlc",
    "mlx",
    "imatrix",
]
# Each takes another path through the engine.
OTHERS = [
    "--method best --emit-adapter 4 --dora",
    "--method rtn --emit-adapter 4",
    "--method best --adapter ADAPTER",
    "--method rtn --format gguf --scheme BF16 --adapter ADAPTER",
    "--method best --scheme NVFP4A16",
    "--method gptq --scheme W8A8",
    "--method best --set lm_head=W8A16 --ignore *.o_proj --ignore *.1.down_proj",
    "--method imatrix --ignore *.down_proj",
    "--method hqq --format hqq --axis 0 --quant-scale --quant-zero",
    "--method hqq --format hqq --bits 2 --quant-zero",
    "--method best --device cpu,cpu",
    "--method imatrix --device cpu,cpu",
]
RECORDED = ("modules", "layer_similarity")


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def conversion(quench, model, folder, options):
    """Of the files, the recorded errors and, for `best`, the evaluation; or else "refused"."""
    output = folder / ("out.gguf" if {"gguf", "imatrix"} & set(options[2:4]) else "out")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    text = teams.uneven_rows(folder.parent / "rows.jsonl")
    for server in ([], ["--serve", "vllm"]):
        command = ["run", model, "-o", output, "--no-reuse", "--threads", 1, "--json"]
        done = quench(*command, *text, *options, *server, code=None)
        if done.code != 2:
            break
    else:
        return "refused"
    assert done.code == 0, done.stderr
    found = [file_digests(folder), *(done.json.get(key) for key in RECORDED)]
    if "best" in options:
        scored = ["eval", output, "--reference", model, "--text", *text[1:], "--json"]
        done = quench(*scored, "--threads", 1, code=None)
        found.append(done.code or (done.json["kl_mean"], done.json["perplexity"]))
    return digest(found)


def probe(quench, model, folder):
    text = teams.uneven_rows(folder / "rows.jsonl")
    done = quench("probe", model, *text, "--threads", 1, "--json", code=None)
    return "refused" if done.code else digest(done.json["modules"])


def cases(family, quench, folder, pattern):
    model = BUILD / "digest-models" / family
    if not model.exists():
        tiny.build(model, family)
    adapter = str(adapters.random(model, folder / "adapter"))
    plain = (f"--method {a} --format {b}" for a, b in itertools.product(METHODS, FORMATS))
    for options in (*plain, *OTHERS):
        if re.search(pattern, name := f"{family} {options}"):
            words = [adapter if word == "ADAPTER" else word for word in options.split()]
            yield name, conversion(quench, model, folder / "work", words)
    if re.search(pattern, name := f"{family} probe"):
        yield name, probe(quench, model, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="written if missing, else compared with")
    parser.add_argument("--program", default=BUILD / "quench")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    arguments = parser.parse_args()
    found = {}
    for family in tiny.FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            quench = Quench(Path(scratch) / "runs.db", arguments.program)
            found.update(cases(family, quench, Path(scratch), arguments.only))
    written = sum(value != "refused" for value in found.values())
    print(f"{written} digests; {len(found) - written} combinations are refused")
    if not arguments.record.exists():
        arguments.record.write_text(json.dumps(found, indent=1))
        return 0
    recorded = json.loads(arguments.record.read_text())
    changed = [name for name in found if found[name] != recorded.get(name, found[name])]
    print(*changed, f"{len(changed)} differ, {len(found.keys() - recorded)} are new", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
