"""The workbench as a guest of the terminal: sizes, locales, foreign text and leaving it tidy."""

import os
import re
import signal
import termios
import time
import unicodedata
from pathlib import Path

import pytest
from terminal import PROMPT, wait_until

COLOUR = re.compile(r"\x1b\[([\d;]*;)?[34][0-8][;m]")


@pytest.fixture
def compared(quench, moe, tmp_path):
    """Two runs, so that every view has something to draw."""
    for bits in (3, 4):
        quench.convert(moe, tmp_path / f"w{bits}", "--bits", bits, "--samples", 4, "--seq-len", 32)


def tour(terminal):
    """Yields the screen of every view and page."""
    for keys, sign in (
        ("2", "everything else"),
        ("3", "method"),
        ("4", "To serve"),
        ("5", "Run 2"),
        ("6", "Status"),
        ("7", "Peak RAM"),
        ("l", "Mean output error"),
        ("l", "worse|better"),
        ("l", "Tokens per"),
        ("l", "KL against"),
        ("l?", "Keys"),
        ("q1", "Name"),
    ):
        terminal.type(keys)
        yield terminal.expect(sign)


def test_resizing_keeps_the_selection_and_the_typed_text(terminal, moe, compared):
    terminal.start(moe, "--samples", 4, "--seq-len", 32, until="e-0")
    terminal.type("Gka*.q_pr")
    before = terminal.expect(r"Rule: \*\.q_pr$")
    terminal.resize(40, 10)
    terminal.expect(r"Rule: \*\.q_pr$", "layer 2", "RAM .* out ", absent=["Disk"])
    terminal.resize(30, 6)
    terminal.expect("30×6 is too small", "40×10")
    terminal.resize(200, 60)
    terminal.expect(r"Rule: \*\.q_pr$", "Params .*Hessian .*Rule .*layer 2 ─")
    terminal.resize(80, 24)
    assert terminal.expect("^ RAM .* Disk").splitlines()[:17] == before.splitlines()[:17]

    terminal.press("Escape")
    terminal.expect("q Quit")
    terminal.resize(40, 10)
    terminal.expect("RAM .* out ")
    assert all(screen.splitlines()[-3].startswith("─ ✓ fits") for screen in tour(terminal))
    terminal.resize(12, 3)
    terminal.expect("12×3")
    terminal.type("q")
    terminal.expect("status=0")


def test_an_ascii_locale_and_no_color(terminal, moe, compared):
    terminal.start(moe)
    assert COLOUR.search(terminal.screen(styled=True))
    terminal.type("q")
    terminal.expect("status=0")
    terminal.start(moe, env={"LC_ALL": "C", "NO_COLOR": "1"})
    for screen in tour(terminal):
        assert screen.isascii() and screen.count("?") <= 1, screen  # the one in "? Help"
        assert not COLOUR.search(terminal.screen(styled=True))
    assert re.search(r"\x1b\[(\d;)*7m[^\n]*layer 0", terminal.screen(styled=True))


def cells(text):
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


def test_names_with_control_and_wide_characters(terminal, quench, synthetic_model):
    names = ["视觉塔.投影" * 4, "bell\a\x1b[2J\x1b]0;title\a\nend", "ab\u202ecd\u0085"]
    model = synthetic_model("llama", extra={f"{name}.weight": (128, 128) for name in names})
    terminal.start(model, "--method", "rtn")
    terminal.type("GlG")
    screen = terminal.expect("视觉塔.*…", "bell��\\[2J�", "ab�cd�", "layer 1")
    rows = [line for line in screen.splitlines() if "×128" in line]
    assert len(rows) > 4 and len({cells(row[: row.index("×128")]) for row in rows}) == 1
    assert terminal.tmux("display-message", "-p", "#{pane_title}").strip() != "title"

    terminal.enter("/视觉\r:mark\r:back\r/bell\r:mark\r:scheme W8A16\r:save odd.yaml")
    terminal.expect("Saved")
    plan = quench.json("plan", model, "--recipe", terminal.folder / "odd.yaml", "--modules")
    raised = {each["name"] for each in plan["modules"] if each["scheme"] == "W8A16-g128"}
    assert raised == set(names[:2])


def modes(terminal):
    tty = terminal.tmux("display-message", "-p", "#{pane_tty}").strip()
    with os.fdopen(os.open(tty, os.O_RDONLY | os.O_NOCTTY)) as file:
        settings = termios.tcgetattr(file)
    flags = ("alternate_on", "cursor_flag", "mouse_any_flag", "keypad_cursor_flag")
    return settings, [terminal.flag(name) for name in flags]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("q", 0), ("C-c", 0), (signal.SIGTERM, 0), (signal.SIGSEGV, 139), (signal.SIGABRT, 134)],
)
def test_the_terminal_is_restored(terminal, dense, ending, status):
    if ending == signal.SIGSEGV and os.environ.get("QUENCH_SANITIZED"):
        pytest.skip("a sanitizer would report this signal as a fault of the program")
    terminal.expect(PROMPT)
    before = modes(terminal)
    terminal.start(dense)
    assert modes(terminal) != before
    if isinstance(ending, str):
        terminal.press(ending)
    else:
        os.kill(terminal.pid, ending)
    terminal.expect(f"status={status}", absent=["Layers"])
    assert modes(terminal) == before


def test_suspending_gives_the_shell_back_and_fg_repaints_at_the_new_size(terminal, dense):
    terminal.expect(PROMPT)
    before = modes(terminal)
    terminal.start(dense)
    terminal.press("C-z")
    terminal.expect("Stopped", absent=["Layers"])
    assert modes(terminal) == before
    terminal.resize(160, 40)
    terminal.enter("fg")
    terminal.expect("^ RAM .* VRAM .* Hessians .* Disk")
    terminal.press("Down", "+")
    terminal.expect("attention → W8A16")


def test_an_idle_workbench_sleeps_until_something_happens(terminal, dense):
    terminal.start(dense, until="✓ fits")
    threads = Path(f"/proc/{terminal.pid}/task")

    def switches():
        return re.findall(
            r"ctxt_switches:\s+(\d+)", (threads / f"{terminal.pid}/status").read_text()
        )

    def stays_asleep():
        before = switches()
        time.sleep(0.7)  # the measurement: longer than any interval that the workbench polls at
        return switches() == before

    wait_until(stays_asleep, lambda: "it keeps waking")
