"""GGUF in the workbench: types in the table, and outputs that are files."""

import re

import pytest

from support import llama_cpp, plans


def test_step_a_type_and_run_twice(terminal, synthetic_model, tmp_path):
    model = synthetic_model("llama", hidden_size=256, head_dim=64)
    terminal.start(model, "--format", "gguf", "--method", "rtn", "-o", "out.gguf")
    terminal.expect("Q4_K")
    terminal.type("r")
    terminal.expect("Run 1 is done")
    terminal.type("1")
    terminal.type("G+r")
    terminal.expect("Run 2 is done")
    heads = [llama_cpp.File(tmp_path / name).types for name in ("out.gguf", "out-2.gguf")]
    assert [types["output.weight"] for types in heads] == ["Q6_K", "Q8_0"]


def test_tensors_are_shown_searched_and_ruled_by_their_names(terminal, synthetic_model, tmp_path):
    model = synthetic_model("glm4_moe", hidden_size=256, moe_intermediate_size=256)
    (tmp_path / "mine.txt").write_text("# experts\nblk\\..*\\.ffn_down_exps\\.weight=q3_K\n")
    terminal.start(model, "--format", "gguf", "--method", "rtn", "--scheme", "Q8_0")
    terminal.expect("token_embd .* Q8_0", "attn_q ")
    terminal.enter("/down_exps")
    terminal.expect(r"ffn_down_exps ×\d+ .* Q8_0", "mlp .* F32")
    terminal.enter("Omine.txt")
    terminal.expect("ffn_down_exps .* Q3_K", "ffn_up_exps .* Q8_0", "→ rtn mixed")
    terminal.enter(":add-rule ffn_up_exps=Q5_K")
    terminal.type("8")
    terminal.expect(r"^ ffn_up_exps +· +5", r"^ ffn_down_exps +· +3")
    terminal.type("jjjjjjjjl--")
    terminal.expect("layer 1 › ffn_up_exps → Q3_K")
    terminal.type("+++")  # llama.cpp fuses nothing, so the tensor moves alone
    terminal.expect(
        "layer 1 › ffn_up_exps → Q6_K", r"^ ffn_gate_exps +· +8", r"^ ffn_down_exps +· +3"
    )


@pytest.mark.long
def test_the_picker_tells_what_each_type_would_do(terminal, quench, synthetic_model):
    model = synthetic_model("llama", hidden_size=256, head_dim=64, intermediate_size=288)
    options = ("--format", "gguf", "--scheme", "Q8_0", "--samples", 10, "--seq-len", 64)
    quench("probe", model, *options)
    terminal.start(model, *options)
    terminal.type("s")
    screen = terminal.expect("bits +size +change +KL", r"Q8_0 +8\.50 .* now", absent=["W4A16"])
    terminal.type("Q4_")
    screen = terminal.expect(r"Q4_K +4\.50 .* not for all")
    size, unit, kl = re.search(r"Q4_0 +4\.50 +(\S+) (\S+) +-\S+ \S+ +(\S+)", screen).groups()
    plan = plans.make(quench, model, *options, "--set", "model.layers.0.*=Q4_0")
    layer = sum(module["bytes"] for module in plan["modules"] if ".0." in module["name"])
    assert (float(size), unit) == (pytest.approx(layer / 1024, abs=0.1), "KiB")
    assert float(kl) == pytest.approx(plan["predicted_kl"], rel=0.05)
    terminal.enter("K")
    terminal.expect("ffn_up .* Q4_K", "ffn_down .* Q8_0")
