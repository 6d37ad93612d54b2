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


@pytest.mark.parametrize(
    ("name", "tied"), [("mlx", True), pytest.param("gguf", False, marks=pytest.mark.long)]
)
def test_a_head_that_the_base_scheme_covers_can_be_ignored(terminal, synthetic_model, name, tied):
    model = synthetic_model("llama", tie_word_embeddings=tied)
    terminal.start(model, "--format", name, "--method", "rtn")
    for keys, stored in (("Gi", "BF16"), ("i", "(W4A16|Q8_0)"), ("i", "BF16")):
        terminal.type(keys)
        terminal.expect(rf"^ +(lm_head|output) +256.* {stored}")
    schemes = saved_schemes(terminal, model)
    assert "lm_head" not in schemes and ("model.embed_tokens" in schemes) != tied


def test_mlx_fuses_nothing(terminal, dense):
    terminal.start(dense, "--format", "mlx", "--method", "rtn")
    terminal.enter("/0.self_attn.k_proj")
    terminal.type("+")
    terminal.expect("k_proj .* W5A16", "q_proj .* W4A16")
