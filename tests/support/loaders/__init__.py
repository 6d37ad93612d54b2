"""The loaders of vLLM, SGLang and transformers as judges.

Each is slow to import and has an environment of its own, so one process, which runs NAME_loader.py,
answers every request. No kernel of vLLM or SGLang runs.
"""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support import ROOT, gptq_peer, needs

ENVIRONMENTS = {"vllm": "vllm", "sglang": "sglang", "transformers": "gptqmodel"}


@dataclass
class Verdict:
    outcome: str  # "whole", "stops" with an error, or "wrong": it carries on with wrong weights
    detail: str


@contextlib.contextmanager
def running(name, scratch, environment=None):
    """Gives load(folder, **options) -> Verdict. SGLang remembers each folder's config."""
    python, log = needs.python_for(environment or ENVIRONMENTS[name]), scratch / f"{name}.log"
    settings = {
        **gptq_peer.SETTINGS,
        "PYTHONPATH": str(ROOT / "tests"),
        "OMP_NUM_THREADS": "1",
        **dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(scratch)),
    }
    with (
        open(log, "w") as errors,
        subprocess.Popen(
            [python, Path(__file__).with_name(f"{name}_loader.py")],
            cwd=scratch,
            env={**os.environ, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        def load(folder, **options):
            print(json.dumps({"folder": str(folder), **options}), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            assert reply, f"{name}'s loader ended: {log.read_text()[-2000:]}"
            return Verdict(**json.loads(reply))

        yield load
