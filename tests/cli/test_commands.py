"""The command line: usage, reports, exit codes, aliases and the handling of runs."""

import csv
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest

from support import ROOT, synthetic
from support.program import Quench

QUICK = ["--samples", 4, "--seq-len", 32]
# Some seconds of work, of which the tests that stop it wait for very little.
SLOW = ["--method", "gptq", "--samples", 128, "--seq-len", 512, "--threads", 1, "--no-reuse"]
RUN_KEYS = {
    "id",
    "status",
    "seconds",
    "ram_peak_bytes",
    "calibration_tokens",
    "layers_done",
    "layers_reused",
}
COMPLETION = ROOT / "share/completions/quench.bash"


@pytest.fixture(scope="module")
def model(synthetic_model):
    return synthetic_model("llama")


@pytest.fixture(scope="module")
def deep_model(synthetic_model):
    return synthetic_model("llama", num_hidden_layers=24)


@pytest.fixture(scope="module")
def history(model, tmp_path_factory):
    """The program with two evaluated runs, which tests only read."""
    folder = tmp_path_factory.mktemp("history")
    quench = Quench(folder / "runs.db")
    quench.convert(model, folder / "four", *QUICK, "--name", "four <bits>")
    quench.convert(model, folder / "three", *QUICK, "--bits", 3, "--ignore", "*.o_proj")
    quench("eval", 1, *QUICK)
    quench("eval", folder / "three", "--reference", model, *QUICK)
    return quench


def wait_for(quench, run, status):
    deadline = time.monotonic() + 120
    while (found := {r["id"]: r["status"] for r in quench.json("runs")}).get(run) != status:
        assert time.monotonic() < deadline, f"run {run} never became {status}: {found}"
        assert found.get(run) not in ("done", "failed"), found
        time.sleep(0.02)


def command_names(quench):
    listed = quench("--help").stdout.split("Commands\n")[1].split("\n\n")[0]
    return re.findall(r"^  ([a-z-]+)", listed, re.MULTILINE)


def test_every_command_and_option_is_documented(quench):
    manual = (ROOT / "share/man/quench.1").read_text().replace("\\-", "-")
    page = (ROOT / "share/doc/commands.md").read_text()
    names = command_names(quench)
    assert {"inspect", "plan", "run", "resume", "compare", "eval", "doctor"} <= set(names)
    for name in names:
        text = quench(name, "--help").stdout
        assert text.startswith(f"usage: quench {name} ")
        assert max(map(len, text.splitlines())) <= 80
        assert not re.search(r"\(default:[^)]*\)\s+\(default:", text)
        assert re.search(rf"^\.BI? {name}\b", manual, re.MULTILINE) and f"| `{name}" in page
        for option in re.findall(r"^  (?:-., )?(--[\w-]+)", text, re.MULTILINE):
            assert option in (page if "_" in option or option == "--dataset" else manual)
    assert re.fullmatch(r"quench \d+\.\d+\.\d+\n", quench("--version").stdout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plna M", "did you mean 'plan'"),
        ("frobnicate M", "no command"),
        ("plan", "quench plan MODEL"),
        ("plan M extra", "unexpected argument 'extra'"),
        ("plan M --max-rma 1G", "did you mean --max-ram"),
        ("plan M --detach", "does not take --detach"),
        ("plan M --bits", "needs a value"),
        ("plan M --max-ram lots", "--max-ram"),
        ("plan M --max-ram 0", "not a size"),
        ("plan M --threads 0", "whole number"),
        ("plan M --set nothing", "PATTERN=SCHEME"),
        ("plan M --ignore 're:('", "re:("),
        ("plan M --ignore model.layers.0.mlp.dwon_proj", "dwon_proj"),
        ("inspect M --stats nothing", "matches no module"),
        ("run M", "-o OUT"),
        ("run M -o O --queue --detach", "choose one"),
        ("resume", "no run to resume"),
        ("show 7", "no run 7"),
        ("show last", "not a run's number"),
        ("compare 1", "too few"),
        ("eval M", "--reference"),
        ("label 1", "--name"),
    ],
)
def test_bad_usage_names_its_cause(quench, model, tmp_path, line, words):
    arguments = [model if word == "M" else word for word in shlex.split(line)]
    result = quench(*arguments, "--json", code=2, cwd=tmp_path)
    assert words in result.json["error"]
    assert words in result.stderr


def test_the_workbench_needs_a_terminal(quench, model):
    result = quench(model, "--no-mouse", "--bits", 3, code=2)
    assert "needs a terminal" in result.stderr and not result.stdout


def test_inspect(quench, model):
    report = quench.json("inspect", model, "--tensors", "--stats", "lm_head")
    assert report["architecture"] == "llama"
    assert report["bytes"] == 2 * report["parameters"] == sum(t["bytes"] for t in report["tensors"])
    assert report["tensor_count"] == len(report["tensors"]) == 21
    assert sum(report["stats"][0]["histogram"]) == 256 * 128
    assert f"{report['parameters']:,}" in quench("inspect", model).stdout


def test_plan(quench, model):
    rules = ["--set=*.mlp.*=W8A16", "--ignore", "*.down_proj", "--optional-ignore", "absent"]
    report = quench.json("plan", model, *rules, "--modules", "--layers")
    assert report["fits"] and 0 < report["min_ram_bytes"] <= report["ram_peak_bytes"]
    assert report.keys() >= {"vram_peak_bytes", "hessian_peak_bytes", "scratch_bytes"}
    assert report.keys() >= {"output_bytes", "tensor_count", "bits_per_weight"}
    assert [(r["pattern"], r["matches"], r["wins"]) for r in report["rules"]] == [
        ("*.down_proj", 2, 2),
        ("absent", 0, 0),
        ("*.mlp.*", 6, 4),
    ]
    assert sum(module["bits"] == 8 for module in report["modules"]) == 4
    assert len(report["layers"]) == 2
    text = quench("plan", model, *rules, "--modules", "--layers").stdout
    for words in ("It fits", "one for each module", "activations", "To serve", "*.mlp.*"):
        assert words in text


def test_what_does_not_fit_exits_with_3(quench, model, tmp_path):
    plan = quench.json("plan", model, "--max-ram", "1M", code=3)
    assert plan["fits"] is False and "error" not in plan
    assert "It does not fit" in quench("plan", model, "--max-ram", "1M", code=3).stdout
    refusal = quench.json("run", model, "-o", tmp_path / "out", "--max-ram", "1M", code=3)
    assert refusal["error"] and refusal["min_ram_bytes"] > 1 << 20
    assert not list(tmp_path.glob("out*")) and quench.json("runs") == []


def test_options_override_the_recipe_and_round_trip(quench, tmp_path):
    source = tmp_path / "in.yaml"
    source.write_text("# mine\nasym: true\nrules:\n  - {match: old, scheme: W8A16}\n")
    saved = tmp_path / "out.yaml"
    changes = ["--no-asym", "--set", "re:(?=a)=W2A16", "--set", "it's=W3A16"]
    quench("recipe", "--recipe", source, *changes, "-o", saved)
    assert "# mine" in saved.read_text()
    arguments = shlex.split(quench("recipe", "--recipe", saved, "--arguments").stdout)
    assert arguments == [*changes[1:], "--set", "old=W8A16"]


def test_reports_of_runs(history):
    report = history.json("show", 1)
    assert report.keys() >= RUN_KEYS and report["status"] == "done"
    assert report["calibration_tokens"] == 128 and len(report["modules"]) == 14
    assert report["modules"][0].keys() >= {"name", "scheme", "error", "error_kind", "tokens"}
    assert report["modules"][0]["fallback"] is None
    assert report["evaluation"].keys() >= {"perplexity", "reference_perplexity", "top1_agreement"}
    assert report["evaluation"]["tokens"] == 4 * 31
    listed = history.json("runs")
    assert [run["id"] for run in listed] == [2, 1]
    assert listed[1].keys() >= RUN_KEYS and listed[1].items() < report.items()
    assert history.json("resume", 1) == report
    assert [run["id"] for run in history.json("resume", 1, 2)] == [1, 2]
    assert history("show", 1, "--modules").stdout.count("_proj") == 14
    assert "four <bits>" in history("runs").stdout
    assert "--bits 3" in history("recipe", 2, "--arguments").stdout


def test_compare_and_its_exports(history, tmp_path):
    exports = [f"--export={tmp_path}/c.{kind}" for kind in ("csv", "json", "svg")]
    report = history.json("compare", 1, 2, *exports)
    assert json.loads((tmp_path / "c.json").read_text()) == report
    assert report["warnings"] == []
    assert {"scheme", "rule *.o_proj"} <= {row["key"] for row in report["differences"]}
    for module in report["modules"]:
        four, three = module["errors"]
        assert three is None if "o_proj" in module["name"] else three > four

    with (tmp_path / "c.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["kind"] == "module"]
    assert [(row["name"], float(row["run 1"])) for row in rows] == [
        (module["name"], module["errors"][0]) for module in report["modules"]
    ]
    picture = " ".join(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert "four <bits>" in picture and "output size (MiB)" in picture
    assert not re.search(r"\bnan\b", history("compare", 1, 2, "--layers", "--modules").stdout)
    assert "svg" in history("compare", 1, 2, "--export", tmp_path / "c.png", code=2).stderr


def test_tokenize(quench, model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "ab"}\n{"text": "c"}\n')
    assert quench.json("tokenize", model, rows) == [[97, 98], [99]]
    assert quench("tokenize", model, rows).stdout == "97 98\n99\n"
    rows.write_text('{"text": "ab"}\n{"text": \n')
    assert quench.json("tokenize", model, rows, code=2).keys() == {"error"}


def test_doctor_and_the_sample_model(quench, tmp_path):
    report = quench.json("doctor", env={"QUENCH_KERNELS": "portable"})
    assert report["kernels"] == "portable" and report["database"] == str(quench.database)
    quench("sample-model", tmp_path / "sample")
    text = quench("run", tmp_path / "sample", "-o", tmp_path / "out", *QUICK).stdout
    assert text.startswith("Run 1: done")


def test_control_characters_never_reach_the_terminal(quench, tmp_path):
    name = "odd\x1b[2J\t\u5c42"
    model = synthetic.write(tmp_path / "odd", extra={name + ".weight": (32, 32)})
    text = quench("inspect", model, "--tensors").stdout + quench("plan", model, "--modules").stdout
    assert text.count("odd\\x1b[2J\\x09\u5c42") >= 2 and "\x1b" not in text
    tensors = quench.json("inspect", model, "--tensors")["tensors"]
    assert name + ".weight" in {tensor["name"] for tensor in tensors}


def test_ktransformers_command_line(quench, synthetic_model, tmp_path):
    model = synthetic_model("glm4_moe", num_hidden_layers=3, first_k_dense_replace=2)
    options = shlex.split(
        "--force_cpu --trust_remote_code --max_sequence_length 1024"
        " --num_calibration_samples 1024 --quant_type W4A16"
    )
    (tmp_path / "text.txt").write_text("A line of text.\n" * 200)
    options += ["--dataset", tmp_path / "text.txt"]
    report = quench.json("run", "--model_id", model, "--output_dir", tmp_path / "out", *options)
    assert len(report["modules"]) == 8 * 3
    assert all(".experts." in m["name"] and "W4A16" in m["scheme"] for m in report["modules"])
    recipe = quench("recipe", 1, "--arguments").stdout
    assert "--damp 0.1" in recipe and "--seed 42" in recipe and "--samples 1024" in recipe

    patterns = ["--ignore_patterns", "lm_head", r"re:.*\.experts\.", "absent"]
    others = ["--quant_method", "RTN", "--max_cpu_memory", "1GiB", "--modules"]
    plan = quench.json("plan", "--model_id", model, *patterns, *others)
    assert (plan["method"], plan["scheme"][:5], plan["ram_budget"]) == ("rtn", "W8A16", 1 << 30)
    blocks = {m["name"].split(".")[-2] for m in plan["modules"] if m["action"] == "quantize"}
    assert blocks == {"self_attn", "shared_experts"}


def test_a_queue_runs_detached(quench, model, tmp_path):
    for run in (1, 2, 3):
        queued = quench("run", model, "-o", tmp_path / f"out{run}", *QUICK, "--queue")
        assert queued.stdout == f"{run}\n"
    quench("cancel", 2)
    assert "least" in quench("resume", 1, "--detach", "--max-ram", "1M", code=3).stderr
    assert quench("resume", 1, 2, 3, "--detach", "--max-ram", "1G").stdout == "1\n2\n3\n"
    wait_for(quench, 3, "done")
    assert [run["status"] for run in quench.json("runs")] == ["done", "cancelled", "done"]

    quench("label", 1, "--name", "kept", "--note", "a note")
    quench("delete", 3, 9, code=2)
    assert quench.json("delete", 2, 3) == {"deleted": [2, 3]}
    assert [(run["name"], run["note"]) for run in quench.json("runs")] == [("kept", "a note")]
    assert (tmp_path / "out3" / "config.json").exists()


def test_a_detached_run_is_paused_and_cancelled(quench, deep_model, tmp_path):
    started = quench.json("run", deep_model, "-o", tmp_path / "out", *SLOW, "--detach")
    try:
        assert started["status"] == "running" and os.getsid(started["pid"]) == started["pid"]
        assert "running" in quench("resume", 1, "--detach", code=2).stderr
        assert "running" in quench("delete", 1, code=2).stderr
        quench("pause", 1, "--wait")
        assert quench.json("show", 1)["status"] == "interrupted"
        assert quench.json("resume", "--detach")["status"] == "running"
    finally:
        quench("cancel", 1)
    wait_for(quench, 1, "cancelled")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_resumably(quench, deep_model, tmp_path, number):
    arguments = ["run", deep_model, "-o", tmp_path / "out", *SLOW, "--json"]
    with quench.start(*arguments, stdout=subprocess.PIPE) as process:
        try:
            wait_for(quench, 1, "running")
        finally:
            process.send_signal(number)
        report = json.loads(process.communicate()[0])
    assert process.returncode == 4
    assert report["status"] == "interrupted" and "quench resume 1" in report["error"]


def test_progress_on_a_terminal_is_one_line(quench, deep_model, tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["run", deep_model, "-o", tmp_path / "out", *SLOW]
    with quench.start(*arguments, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        try:
            while shown.count(b"% [") < 3:
                shown += os.read(screen, 4096)
        finally:
            process.terminate()
    os.close(screen)
    assert re.search(rb"\r +\d+% \[[= ]{20}\] [^\n\r]{1,52}\x1b\[K\r +\d+% \[", shown)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("res", ["resume"]),
        ("plan M --max-", ["--max-ram", "--max-vram"]),
        ("run --recipe exp", ["experts-only"]),
        ("run --method r", ["rtn"]),
        ("show --json ''", ["2", "1"]),
    ],
)
def test_completion(history, line, expected):
    script = f"""source {shlex.quote(str(COMPLETION))}
        COMP_WORDS=("$0" {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _quench "$0" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}" """
    assert history(launcher=["bash", "-c", script]).stdout.split() == expected
