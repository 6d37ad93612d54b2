"""Browsing a model and editing its recipe. Each edit is checked against `quench plan`."""

import os
import re
import shlex
import shutil
import signal

from terminal import wait_until


def saved(terminal, name="saved.yaml"):
    terminal.enter(f":save {name}")
    terminal.expect(f"Saved {name}")
    return terminal.folder / name


def schemes(quench, model, recipe):
    """The modules that do not have the base scheme."""
    plan = quench.json("plan", model, "--recipe", recipe, "--modules")
    found = {module["name"]: module["scheme"] for module in plan["modules"]}
    return {
        name.removeprefix("model.layers."): scheme
        for name, scheme in found.items()
        if scheme != "W4A16-g128" and ".layers." in name
    }


def test_the_picker_opens_typed_recent_and_cached_models(terminal, dense, tmp_path):
    cached = tmp_path / ".cache/huggingface/hub/models--org--tiny"
    shutil.copytree(dense, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    shutil.copytree(dense, tmp_path / "typed-model")

    terminal.start(until=r"org/tiny +hub cache")
    terminal.enter("./absent")
    terminal.expect("✗ .*absent", "No model is open")
    terminal.type("o./typ\t")
    terminal.expect(r"› \./typed-model/")
    terminal.press("Enter")
    terminal.expect("quench  typed-model", "q_proj")
    terminal.press("o")
    terminal.expect("typed-model +recent")
    terminal.enter("org/t")
    terminal.expect("quench  tiny ", "q_proj")


def test_a_model_that_cannot_be_opened_is_bad_input(terminal):
    terminal.start("./absent", until="status=2")
    terminal.expect("absent")


def test_bits_move_for_fused_modules_subtrees_and_marks(terminal, quench, dense):
    terminal.start(dense)
    terminal.type("jj+")
    terminal.expect(*(f"{role}_proj .*W8A16" for role in "qkv"), "o_proj .*W4A16", r"\+ 2 fused")
    terminal.expect(r"Edit +output \+16.0 KiB")
    terminal.type("u")
    terminal.expect(r"Edit +output -16.0 KiB +undid", absent=["q_proj .*W8A16"])
    terminal.type("Uz-")  # folding everything leaves the cursor on the layer
    terminal.expect("layer 0 .*W3A16 W4A16")
    terminal.type("j  i")
    terminal.expect("● *▸ layer 1 .*BF16", "● *▸ layer 2 .*BF16", "layer 3 .*W4A16")
    terminal.enter(":back")
    terminal.enter("/2.mlp.down")
    terminal.type("i")  # out of the ignore, which has to be cut down
    terminal.expect("down_proj → W4A16")

    changed = schemes(quench, dense, saved(terminal))
    assert {name for name, scheme in changed.items() if scheme == "W3A16-g128"} == {
        "0.self_attn.o_proj",
        *(f"0.mlp.{role}_proj" for role in ("gate", "up", "down")),
    }
    assert [name[0] for name, scheme in changed.items() if not scheme] == ["1"] * 7 + ["2"] * 6
    assert "2.mlp.down_proj" not in changed


def test_like_edits_become_one_rule_and_the_shown_command_plans_the_same(terminal, quench, dense):
    terminal.start(dense)
    terminal.type("z+j+j+-2")
    terminal.expect(r"1  model\.layers\.\{0-1\}\.\* +W8A16-g128 +14 +14", absent=[r"^ +2  "])
    terminal.resize(250, 24)
    screen = terminal.expect(r"\$ quench plan .*W8A16-g128'$")
    command = shlex.split(re.search(r"\$ quench (plan .*)", screen)[1])
    assert re.search(r"output (\S+ \S+)", screen)[1] in quench(*command).stdout
    assert quench.json(*command)["rules"][0]["matches"] == 14


def test_search_filter_sort_and_grouping_by_role(terminal, quench, moe):
    terminal.start(moe)
    terminal.enter("/experts.5.up")
    terminal.type("nd")
    terminal.expect(r"model\.layers\.2\.mlp\.experts\.5\.up_proj ─", r"sd 0\.08\d+ +kurtosis", "█")
    terminal.enter("d:back")
    terminal.type("v\\shared")
    terminal.expect("shared_expert down", absent=["attention"])
    terminal.enter("")
    terminal.type("*+")
    terminal.expect("6 marked → W8A16", "filter: shared")
    terminal.enter(":back")
    terminal.type(">>>>g")
    rows = terminal.expect("Size↓.*\n.*experts").splitlines()[3:7]
    sizes = [float(re.search(r"([\d.]+) KiB", row)[1]) for row in rows]
    assert sizes == sorted(sizes, reverse=True) and "experts" in rows[0]
    assert quench.json("plan", moe, "--recipe", saved(terminal))["rules"][0]["matches"] == 6


def test_an_illegal_scheme_is_greyed_with_its_reason(terminal, synthetic_model):
    terminal.start(synthetic_model("llama", hidden_size=192))
    terminal.type("s")
    terminal.expect(r"W4A16-g128 +4\.13 .* not for all")
    terminal.press("Escape")
    terminal.expect(absent=["Scheme for"])
    terminal.type("jjs")
    terminal.expect("W4A16-g128 +✗ .*192")
    terminal.enter("W4A16-g128")
    terminal.expect(
        "Scheme for layer 0", "use groups of 64", r"\A quench .*-g64 compressed-tensors *\n"
    )
    terminal.press("C-u")
    terminal.enter("W3A16-g32-asym")
    terminal.expect("q_proj .* → W3A16-g32")


def test_rules_are_previewed_reordered_and_deleted(terminal, dense):
    terminal.start(dense)
    terminal.type("a*.o_proj")
    terminal.expect("o_proj .*BF16", r"layer 1 \(1\)", "4 modules → ignored", "If added output \\+")
    terminal.type("=W2A16")
    terminal.expect("o_proj .*W2A16", "If added output -16.0 KiB")
    terminal.enter("")
    terminal.enter("2a*.self_attn.*=W8A16")
    terminal.expect(r"2  \*\.o_proj +W2A16 +4 +0 +! shadowed", "layer 3 › attention +4 modules")
    terminal.type("J")
    terminal.expect(r"1  \*\.o_proj +W2A16 +4 +4", r"2  \*\.self_attn\.\* +W8A16 +16 +12")
    terminal.enter("dare:(")
    terminal.expect(r"Rule: re:\(", "✗", "deleted", absent=["W8A16"])
    terminal.press("C-u")
    terminal.enter("typo")
    terminal.expect("✗ no match", "✗ cannot run")
    terminal.type("r")
    terminal.expect("'typo' matches no module", "cannot run", absent=["RAM by layer"])


def test_the_memory_view_names_a_budget_that_fits(terminal, dense):
    terminal.start(dense)
    terminal.enter("3/max-ram")
    terminal.enter("\rlots")
    terminal.expect("max-ram: lots", "✗")
    terminal.press("C-u")
    terminal.enter("8M")
    terminal.type("4")
    screen = terminal.expect("✗ does not fit", r"RAM .* > 8.00 MiB", "raise max-ram to")
    terminal.enter(f":set max-ram {re.search(r'raise max-ram to ([0-9]+M)', screen)[1]}")
    terminal.expect("✓ fits", "RAM by layer", "Hessians .*%", "Activations .*%", "Workspace .*%")


def test_comments_last_through_edits_the_editor_and_saving(terminal, quench, dense, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "# my ladder\nmethod: rtn  # quick\nrules:\n"
        "  - {match: 're:.*layers.0', scheme: W8A16}  # the first layer matters\n"
    )
    editor = tmp_path / "editor.sh"  # breaks the YAML the first time, and mends it the second
    editor.write_text(
        "if grep -q '^seed: .$' \"$1\"; then sed -i 's/^seed: .$/seed: 7/' \"$1\"\n"
        "else echo 'seed: [' >>\"$1\"; fi\n"
    )
    terminal.start(dense, "--recipe", recipe, env={"EDITOR": f"sh {editor}"})
    terminal.type("--E")
    terminal.expect("E reopens your text", r"mine.yaml \(edited\)")
    terminal.type("E")
    terminal.expect("changes made in the editor")
    terminal.enter("w")
    terminal.expect("Saved", absent=["edited"])
    text = recipe.read_text()
    assert all(part in text for part in ("# my ladder", "# quick", "seed: 7"))
    assert re.search(r"re:\.\*layers\.0.*W3A16.*# the first layer matters", text)

    terminal.enter(":load experts-only")
    terminal.enter(":save mine.yaml")
    terminal.expect("mine.yaml exists")
    terminal.type("n")
    terminal.expect(absent=["exists"])
    assert recipe.read_text() == text


def test_unsaved_edits_survive_a_kill(terminal, dense):
    terminal.start(dense)
    terminal.type("+")
    terminal.expect("layer 0 → W8A16")
    terminal.type("2")
    terminal.expect("everything else")
    os.kill(terminal.pid, signal.SIGKILL)
    terminal.expect("status=137")
    terminal.type("\nstty sane\n")
    terminal.start(dense, until="Unsaved edits")
    terminal.type("y")
    terminal.expect("layer 0 .*W8A16", "layer 1 .*W4A16")


def test_help_is_searchable_and_the_mouse_works(terminal, dense):
    terminal.start(dense)
    terminal.enter("?\\editor")
    terminal.expect(r"E +edit the recipe in \$EDITOR", absent=["more bits"])
    terminal.type("\x1b[2;9~")  # a key that no terminal description has
    terminal.enter(":log")
    terminal.expect("Nothing yet")
    terminal.type("q")
    terminal.expect("q_proj")
    terminal.click("3 Settings")
    terminal.expect("method")
    terminal.click("1 Layers")
    terminal.click("layer 2")
    terminal.type("d")
    terminal.expect("layer 2 ─")
    terminal.click("More bits")
    terminal.expect("layer 2 → W8A16")
    terminal.click("Size")
    terminal.expect("Size↓.*\n.*layer 2")
    terminal.type("M")
    wait_until(lambda: not terminal.flag("mouse_any_flag"), lambda: "the mouse is still taken")


def test_read_only_changes_nothing(terminal, quench, dense):
    terminal.start(dense, "--read-only", "-o", "out")
    terminal.type("+r")
    terminal.expect("The workbench is read-only", "layer 0 .*W8A16")
    assert quench.json("runs") == []


def test_an_imported_recipe_shows_its_losses_and_is_not_saved_over(terminal, dense):
    foreign = terminal.folder / "recipe.yaml"
    text = "a_stage: {a_modifiers: {QuIPModifier: {}, QuantizationModifier: {scheme: W8A16}}}"
    foreign.write_text(text)
    terminal.start(dense)
    terminal.enter(":load recipe.yaml")
    terminal.expect("q_proj .*W8A16", "not carried over: QuIP")
    terminal.enter(":save recipe.yaml")
    terminal.expect("is not a quench recipe", absent=["Saved", "Replace"])
    assert foreign.read_text() == text


def test_settings_are_grouped_and_follow_the_format(terminal, dense):
    terminal.resize(120, 60)
    terminal.start(dense, "--format", "gguf", "--method", "rtn")
    terminal.type("3")
    hidden = ["quant-zero", "conv-template", "group-size", "seq-len .*sample", r"^ .{33}default"]
    terminal.expect(
        "^ Weights +method", r"output-tensor-type +Q\d", " serve ", "^ Machine", absent=hidden
    )
    terminal.enter(":set format hqq")
    terminal.expect("quant-zero", absent=["output-tensor-type"])


def test_a_long_message_is_shown_whole(terminal, dense):
    terminal.start(dense)
    terminal.type("a*.self_atn.*=W8A16")
    terminal.expect(r"did\s+you\s+mean\s+'self_attn'\?")
    terminal.press("Escape")
    terminal.expect(absent=["Rule: "])
    terminal.enter(":open " + "long/" * 30 + "ending")
    assert "ending" in "".join(terminal.expect("✗").split())
