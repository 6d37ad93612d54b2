"""What the workbench shows is true of the recipe, the text and the machine in hand."""

import re
import shutil
import time

import pytest

from support import needs, plans, synthetic, texts

SHORT = ("--samples", 4, "--seq-len", 64)
WEIGHTS = "model.safetensors"
HAS_ERROR = r"{} .*\de-0\d"


@pytest.fixture(scope="module")
def tied(synthetic_model):
    return synthetic_model("llama", hidden_size=256, head_dim=64, tie_word_embeddings=True)


def test_a_small_disk_neither_fits_nor_hides_a_refusal(terminal, tmp_path):
    giant = plans.too_large_for_the_disk(tmp_path)
    terminal.start(giant, "--method", "rtn", until="disk too small")
    terminal.expect(r"Disk .* > ", absent=["fits"])
    terminal.enter(":add-rule *.nowhere=W8A16")
    terminal.expect("cannot run", "nowhere' matches", absent=[" disk", "Disk", "output"])


def test_the_plan_follows_the_text(terminal, quench, dense, tmp_path):
    chats = texts.write_jsonl(tmp_path / "chats.jsonl", [{"messages": m} for m in texts.MESSAGES])
    terminal.resize(100, 50)
    terminal.start(dense, "--chat-format", "chatml")
    terminal.type("4")
    for options in ((), ("--calib", chats)):
        plan = quench.json("plan", dense, "--chat-format", "chatml", *options)
        terminal.expect(f"Tokens +{plan['calibration_tokens']} of the 262144", absent=["up to"])
        terminal.enter(":set calib chats.jsonl")
    terminal.enter(":set calib hf:a/b:train")
    terminal.expect("Tokens +at most 262144", "· up to ")


def test_the_tree_shows_only_errors_that_this_recipe_gives(terminal, quench, tied, tmp_path):
    job = ("--format", "gguf", "--method", "gptq", *SHORT)
    quench("run", tied, "-o", tmp_path / "first.gguf", *job)
    quench("run", tied, "-o", tmp_path / "second", "--method", "gptq", *SHORT, "--seed", 1)
    terminal.resize(120, 40)
    terminal.start(tied, *job)
    terminal.expect(
        HAS_ERROR.format("attn_q"), HAS_ERROR.format("attn_output"), " output .*Q6_K +tied"
    )
    terminal.enter(":add-rule *.o_proj=Q8_0")
    terminal.expect(
        "attn_output .*Q8_0", HAS_ERROR.format("attn_q"), absent=[HAS_ERROR.format("attn_output")]
    )
    terminal.enter("u:set format compressed-tensors")
    terminal.expect("q_proj .*W4A16", absent=[HAS_ERROR.format("q_proj")])
    terminal.enter(":set seed 1")
    terminal.expect(HAS_ERROR.format("q_proj"))


def test_nothing_is_shown_of_weights_that_were_replaced(terminal, quench, dense, tmp_path):
    model = shutil.copytree(dense, tmp_path / "model")
    quench("run", model, "-o", tmp_path / "first", *SHORT)
    time.sleep(1.1)  # a run's start is kept in whole seconds
    shutil.copy(
        synthetic.write(tmp_path / "retrained", num_hidden_layers=4, seed=1) / WEIGHTS, model
    )
    terminal.resize(120, 40)
    terminal.start(model, *SHORT)
    terminal.type("5")
    terminal.expect("error by layer")  # the results have loaded
    terminal.type("1")
    terminal.expect("q_proj", absent=[HAS_ERROR.format("q_proj"), "Cosine"])


def test_unlike_errors_have_no_ratio(terminal, quench, dense, tmp_path):
    quench("run", dense, "-o", tmp_path / "a", "--method", "gptq", *SHORT)
    quench("run", dense, "-o", tmp_path / "b", "--method", "rtn")
    terminal.start(dense)
    terminal.type("cl")
    terminal.expect("Mean output error by layer · 1 run of another kind left out")
    terminal.type("l")
    terminal.expect("q_proj +not comparable +output .* weight ", absent=["×"])


def test_runs_keep_to_the_least_budget_that_fits(terminal, quench, dense):
    needs.true_memory()
    terminal.start(dense, *SHORT, "--max-ram", "8M", "--no-reuse", "-o", "out")
    terminal.type("4")
    screen = terminal.expect("raise max-ram to", absent=["up to"])
    least = int(re.search(r"raise max-ram to (\d+)M", screen)[1])
    terminal.enter(f":set max-ram {least}M")
    for run in (1, 2, 3):
        terminal.type("1r")
        terminal.expect(f"Run {run} is done")
    assert max(run["ram_peak_bytes"] for run in quench.json("runs")) <= least << 20
