"""The database and the interrupted run of every release so far are still good."""

import shutil

import pytest

from support import faults, releases
from support.checkpoint import Checkpoint, digests
from support.releases import INTERRUPTED_RUN, RECIPE

pytestmark = pytest.mark.parametrize(
    "release", sorted(releases.KEPT.iterdir()), ids=lambda p: p.name
)


def as_far_as(new, old):
    """`new` without the keys that have been added since `old`."""
    if isinstance(old, dict):
        return {key: as_far_as(new[key], old[key]) for key in old}
    if isinstance(old, list):
        return [as_far_as(*pair) for pair in zip(new, old, strict=True)]
    return pytest.approx(new, rel=1e-12) if isinstance(old, float) else new


def test_the_database_opens_whole(quench, release, tmp_path):
    reports = releases.restore(release, tmp_path / "place", quench.database)
    assert [report["status"] for report in reports] == ["done", "cancelled", "interrupted"]
    assert len(quench.json("runs")) == len(reports)
    for report in reports:
        assert report == as_far_as(quench.json("show", report["id"]), report)


def test_the_interrupted_run_resumes(quench, release, tmp_path):
    """The finished layers came from another machine, whose rounding may differ."""
    place, logs = tmp_path / "place", [tmp_path / "resumed.log", tmp_path / "fresh.log"]
    assert releases.restore(release, place, quench.database)[-1]["layers_done"] == 1
    watch = [faults.logged(faults.WEIGHT_WRITES, log) for log in logs]
    resumed = quench.json("resume", INTERRUPTED_RUN, env=watch[0])
    quench("verify", place / "out")
    fresh = quench.convert("model", "fresh", *RECIPE, cwd=place, env=watch[1])
    errors = [{each["name"]: each["error"] for each in run["modules"]} for run in (resumed, fresh)]
    assert errors[0] == pytest.approx(errors[1], rel=0.25)
    if any("another version" in warning for warning in resumed["warnings"]):
        assert digests(place / "out") == digests(place / "fresh")
    else:
        assert not any("damaged" in warning for warning in resumed["warnings"])
        assert len(logs[0].read_text().splitlines()) < len(logs[1].read_text().splitlines())


def test_an_output_is_not_credited_to_another_model(quench, release, tmp_path):
    place = tmp_path / "place"
    releases.restore(release, place, quench.database)
    output, model = place / "done", place / "model"
    evaluate = ["eval", 1, "--text", place / "ids.jsonl", "--samples", 2, "--seq-len", 32]
    quench("verify", output, "--reference", model)
    measured = quench.json(*evaluate)
    assert quench.json("show", 1)["evaluation"] == measured

    original = shutil.copytree(model, place / "original")
    for name, factor in (("model.norm.weight", 1.02), ("model.layers.1.mlp.up_proj.weight", -1)):
        Checkpoint(model)[name] = factor * Checkpoint(model)[name]
        releases.set_dates(model)
        quench("verify", output, "--reference", model, code=1)
        assert "changed" in quench(*evaluate, code=2).stderr
        shutil.copytree(original, model, dirs_exist_ok=True)
    Checkpoint(output).stored("model.layers.1.mlp.up_proj.weight_packed", "r+")[0, 0] ^= 1
    assert "changed or replaced" in quench(*evaluate, code=2).stderr


def test_other_numerics_are_not_mixed_in(quench, release, tmp_path):
    """Another damping stands for a new numerics version: both change the keys and the bytes."""
    place = tmp_path / "place"
    releases.restore(
        release, place, quench.database, lambda sql: sql.replace("damp: 0.05", "damp: 0.5")
    )
    (place / "out.partial/data/.env").write_text("copied by that release")
    resumed = quench.json("resume", INTERRUPTED_RUN)
    assert any("another version" in warning for warning in resumed["warnings"])
    quench.convert("model", "fresh", *RECIPE, "--damp", 0.5, cwd=place)
    assert digests(place / "out") == digests(place / "fresh")


def test_a_run_on_an_earlier_bundled_text_starts_over(quench, release, tmp_path):
    """Its recipe names no text, and its tokens are not those that the bundled text now gives."""
    place = tmp_path / "place"
    calib = f"calib: {place}/ids.jsonl\n"
    releases.restore(release, place, quench.database, lambda sql: sql.replace(calib, ""))
    resumed = quench.json("resume", INTERRUPTED_RUN)
    assert "calib" not in resumed["recipe"]
    quench.convert("model", "fresh", *RECIPE[:4], *RECIPE[6:], "--no-reuse", cwd=place)
    assert digests(place / "out") == digests(place / "fresh")

    quench("eval", 1, "--samples", 4, "--seq-len", 32)
    texts = [each["text"] for each in quench.json("show", 1)["evaluations"]]
    assert texts == ["the bundled text, 4 x 32", "an unnamed text of 124 tokens"]
