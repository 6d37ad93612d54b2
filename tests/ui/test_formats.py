"""Edits in the workbench that depend on the format, or on a quantized source."""

import pytest

from support import plans, quantized, tokens


def saved_schemes(terminal, model):
    terminal.enter(":save saved.yaml")
    terminal.expect("Saved saved.yaml")
    recipe = terminal.folder / "saved.yaml"
    return plans.schemes(plans.make(terminal.quench, model, "--recipe", recipe))


@pytest.mark.long
def test_the_menu_knows_that_a_sources_codes_cost_nothing(terminal, quench, dense, tmp_path):
    source = quantized.write(dense, tmp_path / "source", "int4")
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(4, 64))
    quench("probe", source, *text)
    terminal.start(source, *text)
    terminal.type("s")
    terminal.expect(r"W4A16-g32 .* now +0 ", r"W8A16 .*B +0 ", r"W3A16 .*B +\d\S*[1-9]")
