"""Which of transformers' architectures load rightly once quench has rounded them.

    cd tests; python -m support.sweep [CLASS...]

rewrites share/architectures.jsonl, or the lines of those classes. quench takes transformers' names
for modules from that file, so if they changed, build it and run this again.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, needs

LIST = ROOT / "share" / "architectures.jsonl"
# The first builds the models. A judge is one process in that peer's environment.
JUDGES = {"newest": "transformers", "pinned": None, "gptqmodel": "gptqmodel"}


def shipped():
    return [json.loads(line) for line in LIST.read_text().splitlines()]


def ask(judge, folder, classes):
    """Leaves a verdict beside each model that the judge can read."""
    python = needs.python_for(JUDGES[judge]) if JUDGES[judge] else sys.executable
    switches = "HF_HUB_OFFLINE HF_DEACTIVATE_ASYNC_LOAD OMP_NUM_THREADS TORCHDYNAMO_DISABLE"
    switches += " GPTQMODEL_CPU_WORKERS GPTQMODEL_DISABLE_PACK_EXT"
    settings = {**dict.fromkeys(switches.split(), "1"), "PYTHONPATH": str(ROOT / "tests")}
    log = folder / f"{judge}.log"
    with open(log, "w") as stream:
        done = subprocess.run(
            [python, "-m", "support.sweep_judges", judge, folder, *classes],
            cwd=folder,
            env={**os.environ, **settings},
            stdout=stream,
            stderr=stream,
        )
    assert done.returncode == 0, log.read_text()[-3000:]


def lines_of(folder):
    """{model's folder: its line}. What several judges tried must have passed them all."""
    lines = {}
    for model in sorted(path.parent for path in folder.glob("*/line.json")):
        passed = {}
        for path in sorted(model.glob("verdict-*.json")):
            for storage, kinds in json.loads(path.read_text()).items():
                passed[storage] = passed.get(storage, set(kinds)) & set(kinds)
        verified = {
            kind: " ".join(sorted(storage for storage in passed if kind in passed[storage]))
            for kind in sorted(set().union(*passed.values()))
        }
        lines[model] = {**json.loads((model / "line.json").read_text()), "verified": verified}
    return lines


def sweep(folder, classes=()):
    for judge in JUDGES:
        ask(judge, folder, classes)
    return lines_of(folder)


def text_of(lines):
    return "".join(sorted({json.dumps(line, separators=(",", ":")) + "\n" for line in lines}))


if __name__ == "__main__":
    chosen, work = sys.argv[1:], Path(tempfile.mkdtemp(prefix="quench-sweep-"))
    print(f"the models and the judges' logs are in {work}")
    others = [line for line in shipped() if chosen and line["class"] not in chosen]
    LIST.write_text(text_of([*others, *sweep(work, chosen).values()]))
