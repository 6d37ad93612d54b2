"""`quench probe`, the predicted KL divergence, and `quench fit`."""

import re
import shutil
import signal
import sqlite3
import subprocess

import numpy as np
import pytest

from support import MIB, checkpoint, plans, tokens
from support.program import Quench

DENSE = {"num_hidden_layers": 4, "hidden_size": 256}
ONE_THREAD = ("--threads", 1)


class Probed:
    """A model and a database that holds its probe."""

    def __init__(self, model, folder):
        self.model, self.folder, self.quench = model, folder, Quench(folder / "runs.db")
        self.text = tokens.options(folder / "rows.jsonl", tokens.random_rows(10, 64))
        self.probe = self.quench.json("probe", model, *self.text, *ONE_THREAD)

    def plan(self, *options, **keywords):
        return plans.make(self.quench, self.model, *self.text, *options, **keywords)

    def fit(self, *options, **keywords):
        """The report, and the plan of the recipe as it was saved."""
        path = self.folder / "fitted.yaml"
        report = self.quench.json("fit", self.model, "-o", path, *self.text, *options, **keywords)
        if "error" in report:
            return report, None
        plan = plans.make(self.quench, self.model, "--recipe", path)
        assert not report["probed"]
        assert plan["output_bytes"] == report["output_bytes"] <= report["target_bytes"]
        assert plan["predicted_kl"] == pytest.approx(report["predicted_kl"])
        return report, plan

    def measure(self, output, *options):
        self.quench.convert(self.model, output, *self.text, *options, *ONE_THREAD)
        held_out = tokens.options(self.folder / "out.jsonl", tokens.random_rows(8, 64, 1), "--text")
        command = ["eval", output, "--reference", self.model, *held_out, *ONE_THREAD]
        return self.quench.json(*command)["kl_mean"]


@pytest.fixture(scope="module")
def dense(synthetic_model, tmp_path_factory):
    return Probed(synthetic_model("llama", **DENSE), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(synthetic_model, tmp_path_factory):
    model = synthetic_model("glm4_moe", num_hidden_layers=3, num_nextn_predict_layers=1)
    return Probed(model, tmp_path_factory.mktemp("moe"))


def test_a_probe_is_kept_for_its_model_and_text(dense, tmp_path):
    again = dense.quench.json("probe", dense.model, *dense.text, "--seed", 5)
    assert (dense.probe["probed"], again["probed"]) == (True, False)
    assert again["modules"] == dense.probe["modules"]
    assert all(module["sensitivity"] > 0 for module in again["modules"])
    assert "attention v" in dense.quench("probe", dense.model, *dense.text).stdout
    assert "predicted KL" in dense.quench("plan", dense.model, *dense.text).stdout
    other = tokens.options(tmp_path / "other.jsonl", tokens.random_rows(10, 64, seed=3))
    assert dense.plan(*other)["predicted_kl"] is None


def test_a_plan_needs_no_database(quench, dense):
    assert quench.json("plan", dense.model)["predicted_kl"] is None
    assert not quench.database.exists()
    quench.database.write_text("no database")
    assert "--db" in quench("plan", dense.model).stderr


def test_a_damaged_probe_counts_as_none(quench, dense):
    with sqlite3.connect(dense.quench.database) as good, sqlite3.connect(quench.database) as bad:
        good.backup(bad)
        (figures,) = bad.execute("SELECT figures FROM probes").fetchone()
        for damaged in (figures[:-4], b"\xff" * len(figures), b""):
            bad.execute("UPDATE probes SET figures = ?", (damaged,))
            bad.commit()
            assert quench.json("plan", dense.model, *dense.text)["predicted_kl"] is None


@pytest.mark.parametrize(
    "options",
    [
        ("--method", "rtn"),
        ("--method", "gptq", "--scheme", "W3A16-g32-asym"),
        ("--method", "imatrix", "--format", "gguf", "--scheme", "Q3_K_M"),
        ("--method", "rtn", "--scheme", "FP8_DYNAMIC"),
        ("--method", "rtn", "--ignore", "*.mlp.*", "--ignore", "*.[123].*"),
    ],
    ids=" ".join,
)
def test_predictions_are_near_what_is_measured(dense, options, tmp_path):
    ratio = dense.measure(tmp_path / "out", *options) / dense.plan(*options)["predicted_kl"]
    assert 0.6 < ratio < 1.6


def test_predictions_hold_for_experts(moe, tmp_path):
    options = ("--method", "rtn", "--ignore", "*.self_attn.*", "--ignore", "*.layers.0.*")
    assert 0.5 < moe.measure(tmp_path / "out", *options) / moe.plan(*options)["predicted_kl"] < 2


def test_a_module_that_does_not_matter_gets_the_fewest_bits(dense, tmp_path):
    model = shutil.copytree(dense.model, tmp_path / "model")
    name = "model.layers.2.mlp.down_proj"
    weights = checkpoint.Checkpoint(model)
    weights[f"{name}.weight"] = weights[f"{name}.weight"] / 256
    _, plan = Probed(model, tmp_path).fit("--bpw", 6)
    assert {m["name"] for m in plan["modules"] if m["bits"] == 2} == {
        f"model.layers.2.mlp.{role}_proj" for role in ("gate", "up", "down")
    }


@pytest.mark.parametrize("container", ["compressed-tensors", "gptq", "gguf", "hqq", "mlx"])
@pytest.mark.parametrize("subject", ["dense", "moe"])
def test_a_ladder_of_sizes_lands(subject, container, request):
    served = ["--serve", "gptqmodel"] * ((subject, container) == ("moe", "gptq"))
    subject, options = request.getfixturevalue(subject), ["--format", container, *served]
    span, _ = subject.fit(*options, "--size", 1, code=3)
    least, most = span["least_bytes"], span["most_bytes"]
    assert f"{least} bytes" in span["error"]
    divergences = []
    for size in (least, *(int(least + (most - least) * part) for part in (0.2, 0.5)), most):
        report, plan = subject.fit(*options, "--size", size)
        assert report["output_bytes"] >= 0.99 * size
        if container == "compressed-tensors":
            vllm = subject.plan(
                "--recipe", subject.folder / "fitted.yaml", "--serve", "vllm", code=None
            )
            assert "fused" not in " ".join(plans.notes(vllm, "refusal"))
        divergences.append(report["predicted_kl"])
    assert divergences == sorted(divergences, reverse=True)
    refusal, _ = subject.fit(*options, "--size", int(1.05 * most), code=2)
    assert f"{most} bytes" in refusal["error"]


def test_a_fit_beats_the_mix_of_its_size(dense, tmp_path):
    mix = ("--format", "gguf", "--method", "rtn", "--scheme", "Q3_K_M")
    dense.fit(*mix, "--size", dense.plan(*mix)["output_bytes"])
    fitted = dense.measure(tmp_path / "fitted.gguf", "--recipe", dense.folder / "fitted.yaml")
    assert fitted < 0.85 * dense.measure(tmp_path / "mix.gguf", *mix)


def test_pinned_rules_stay_and_fused_modules_follow_them(dense):
    pins = ("--set", "*.3.self_attn.k_proj=W2A16", "--ignore", "*.1.mlp.up_proj")
    _, plan = dense.fit("--bpw", 6.5, *pins)
    schemes = plans.schemes(plan)
    assert {schemes[f"model.layers.3.self_attn.{role}_proj"][:2] for role in "qkv"} == {"W2"}
    assert not {"model.layers.1.mlp.up_proj", "model.layers.1.mlp.gate_proj"} & set(schemes)
    assert not plans.notes(plan, "warning")
    assert 0.99 * 6.5 <= plan["bits_per_weight"] <= 6.5


def test_a_second_fit_replaces_only_what_the_first_chose(dense, tmp_path):
    start = tmp_path / "start.yaml"
    start.write_text("# mine\nformat: gguf\nrules:\n  - {match: lm_head, scheme: Q4_0}  # why\n")
    first, _ = dense.fit("--recipe", start, "--bpw", 6)
    direct, _ = dense.fit("--recipe", start, "--bpw", 4)
    start.write_text(first["yaml"])
    second, _ = dense.fit("--recipe", start, "--bpw", 4)
    assert sorted(second["yaml"].splitlines()) == sorted(direct["yaml"].splitlines())
    assert "# mine\n" in second["yaml"] and "Q4_0}  # why" in second["yaml"]
    line = next(line for line in first["yaml"].splitlines() if "embed_tokens" in line)
    start.write_text(first["yaml"].replace(line, line.replace("scheme: ", "scheme: F16}  # ")))
    assert plans.schemes(dense.fit("--recipe", start, "--bpw", 5)[1])["model.embed_tokens"] == "F16"


def test_a_fit_keeps_to_what_the_server_loads(moe):
    _, plan = moe.fit("--bpw", 9, "--serve", "vllm")
    assert {m["bits"] for m in plan["modules"] if m["scheme"]} == {4, 8}
    _, plan = moe.fit("--bpw", 9, "--serve", "transformers")
    schemes = plans.schemes(plan)
    assert len({scheme for name, scheme in schemes.items() if ".experts." in name}) == 1
    assert not [scheme for scheme in schemes.values() if "asym" in scheme]
    assert not [name for name in schemes if ".layers.3." in name]  # the prediction layer


def test_a_shared_expert_follows_the_routed_where_sglang_fuses_them(moe):
    def layer_schemes(*options):
        schemes = plans.schemes(moe.fit("--bpw", 9, *options)[1])
        return {scheme for name, scheme in schemes.items() if re.search(r"\.1\..*experts", name)}

    assert len(layer_schemes()) == len(layer_schemes("--serve", "sglang")) == 1
    assert len(layer_schemes("--serve", "vllm", "--set", "*.shared_experts.*=W8A16-g32")) == 2


def test_a_head_that_a_loader_would_misread_is_kept(dense):
    assert "lm_head" not in plans.schemes(dense.fit("--bpw", 6, "--format", "gptq")[1])
    served = dense.fit("--bpw", 6, "--format", "gptq", "--serve", "gptqmodel")[1]
    assert "lm_head" in plans.schemes(served)


def test_options_narrow_the_choice(dense):
    _, plan = dense.fit("--bpw", 5, "--group-size", 64, "--asym")
    assert {scheme[5:] for scheme in plans.schemes(plan).values()} == {"-g64-asym"}
    _, plan = dense.fit("--bpw", 7, "--scheme", "W8A8")
    assert {scheme[:4] for scheme in plans.schemes(plan).values()} == {"W4A8", "W8A8"}


def test_a_card_holds_the_weights_and_the_cache(dense):
    card = ("--card", 1142 * MIB, "--format", "gguf")
    short, _ = dense.fit(*card, "--context", 256)
    long, plan = dense.fit(*card, "--context", 2560)
    assert long["output_bytes"] < short["output_bytes"]
    assert long["target_bytes"] + plan["serve_cache_bytes"] == int(0.9 * 1142 * MIB) - 1024 * MIB
    assert "--context" in dense.fit(*card, "--context", 4096, code=3)[0]["error"]
    ample, _ = dense.fit("--card", "24G")
    assert ample["output_bytes"] == ample["most_bytes"]


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ((), 2, "one target"),
        (("--bpw", 4, "--size", "1G"), 2, "one target"),
        (("--bpw", "nan"), 2, "above 0"),
        (("--size", "big"), 2, "--size"),
        (("--bpw", 1), 3, "least possible"),
        (("--bpw", 5, "--format", "awq"), 2, "nothing to fit"),
        (("--bpw", 5, "--set", "*=W4A16"), 2, "nothing to choose"),
        (("--bpw", 5, "--ignore", "absent"), 2, "matches no module"),
        (("--bpw", 5, "--samples", 1, "--seq-len", 4), 2, "--seq-len"),
        (("--bpw", 5, "--max-ram", "8M"), 3, "--max-ram"),
    ],
)
def test_what_cannot_work_fails_before_a_probe(quench, dense, options, code, words, tmp_path):
    result = quench("fit", dense.model, "-o", tmp_path / "recipe.yaml", *options, code=code)
    assert words in result.stderr and "layer 0" not in result.stderr
    assert not (tmp_path / "recipe.yaml").exists()


def test_a_probe_keeps_to_its_budget_and_finds_the_same(quench, synthetic_model, tmp_path):
    model = synthetic_model("qwen3_moe")
    text = tokens.options(tmp_path / "rows.jsonl", tokens.random_rows(10, 256))
    free = quench.json("probe", model, *text, "--threads", 2)
    command = ["probe", model, *text, "--no-reuse", *ONE_THREAD, "--max-ram"]
    least = quench(*command, "8M", code=3).stderr.split("--max-ram ")[1].split("M")[0]
    lean, peak = quench.measure(*command, f"{least}M")
    assert peak <= int(least) * MIB
    assert lean["modules"] == free["modules"]


def test_a_stopped_probe_keeps_nothing(quench, dense):
    process = quench.start("probe", dense.model, *ONE_THREAD, stderr=subprocess.PIPE)
    assert b"probing" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 4
    assert quench.json("plan", dense.model)["predicted_kl"] is None


def test_damaged_weights_are_named(quench, moe, tmp_path):
    model = shutil.copytree(moe.model, tmp_path / "model")
    name = "model.layers.1.self_attn.v_proj"
    weights = checkpoint.Checkpoint(model)
    weights[f"{name}.weight"] = weights[f"{name}.weight"] * np.nan
    assert name in quench("probe", model, *moe.text, code=2).stderr


@pytest.mark.long
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3", "granitemoe", "phi3", "qwen2_moe"])
def test_other_families_are_predicted(tiny_model, family, tmp_path):
    subject = Probed(tiny_model(family), tmp_path)
    options = ["--method", "rtn", *["--serve", "vllm"] * (family == "granitemoe")]
    report, _ = subject.fit(*options, "--bpw", subject.plan(*options)["bits_per_weight"])
    measured = subject.measure(tmp_path / "out", "--recipe", tmp_path / "fitted.yaml")
    assert 0.4 < measured / report["predicted_kl"] < 2.5
