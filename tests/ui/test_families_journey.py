"""Each newer family opens in the workbench, shows its modules and its map, and converts."""

import pytest

from support import released, tiny


@pytest.mark.long
@pytest.mark.parametrize("family", [*tiny.RECENT, *tiny.NEWEST, *released.FAMILIES])
def test_open_look_and_run(terminal, any_model, family):
    model = any_model(family)
    terminal.start(model, "--format", "dense", "--method", "rtn", "--unverified", "-o", "out")
    terminal.expect(f"quench +{family} .* → rtn", "layer 0")
    terminal.type("8")
    terminal.expect("^ Bits .*4 W4A16", r"^ \S+ +[·F ]*4 ")
    terminal.type("r")
    terminal.expect("Run 1 is done")
