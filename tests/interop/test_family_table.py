"""The manual's table of families is made from the lists that the tests run over.

    cd tests; python -m interop.test_family_table

rewrites it.
"""

import re

import support
from interop import test_gguf_converter, test_mlx
from support import ROOT, released, tiny
from support.loaders import models

PAGE = ROOT / "share" / "doc" / "models.md"
TABLE = re.compile(r"^\| `model_type` \| Logits .*?\n(?!\|)", re.M | re.S)
HEADINGS = ("`model_type`", "Logits", "GGUF", "MLX", "Servers", "Real weights")
REAL_WEIGHTS = {"llama": support.SMOLLM, "granitemoe": support.GRANITE}


def type_of(family):
    return tiny.model_type(family).removesuffix("_text")


def by_type(*verdicts):
    """From pairs of families and a verdict. The last that has a family counts."""
    return {type_of(family): verdict for families, verdict in verdicts for family in families}


def columns():
    older, compared = [*tiny.DENSE, *tiny.MOE], test_gguf_converter.FAMILIES
    logits = by_type(
        ([*older, *tiny.RECENT, *tiny.NEWEST], "transformers"), (released.FAMILIES, "llama.cpp")
    )
    run = [*older, *(family for family, _ in test_gguf_converter.WITHOUT_CONVERTER)]
    gguf = by_type((run, "llama.cpp"), (compared, "llama.cpp, its converter"))
    servers = by_type(
        (models.NAMES, "all three"),
        (models.NOT_IN_VLLM, "SGLang, transformers"),
        (released.FAMILIES, "vLLM, SGLang"),
    )
    real = {family: name.partition("/")[2] for family, name in REAL_WEIGHTS.items()}
    return logits, gguf, by_type((test_mlx.CHECKED, "mlx-lm")), servers, real


def table():
    found = columns()
    rows = [(f"`{name}`", *(each.get(name, "") for each in found)) for name in sorted(found[0])]
    lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in (HEADINGS, *rows)]
    return "\n".join([lines[0], "|---" * len(HEADINGS) + "|", *lines[1:], ""])


def test_the_manual_is_current():
    assert TABLE.search(PAGE.read_text())[0] == table(), __doc__


def test_every_family_of_the_engine_has_a_judge():
    code = "".join(path.read_text() for path in (ROOT / "engine/model/families").glob("*.c"))
    types = {name.removesuffix("_text") for name in re.findall(r'\.type = "(\w+)"', code)}
    assert types == set(columns()[0])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
