"""The thread that writes behind a card. The CPU plays the card, so this needs no CUDA."""

import pytest

from support import program, synthetic
from support.checkpoint import file_digests

pytestmark = pytest.mark.long
MOE = {**synthetic.SMALLEST, "n_routed_experts": 12, "num_hidden_layers": 3}


@pytest.mark.parametrize(
    ("options", "workers", "commit_seconds"),
    [
        ("--method gptq --scheme FP8", 1, ""),
        ("--method best --format gguf --scheme Q4_0", 1, "0"),
        ("--method gptq --group-size 32", 2, "0"),
    ],
)
def test_it_writes_what_the_worker_would(
    quench, synthetic_model, calibration, tmp_path, options, workers, commit_seconds
):
    """Commits and snapshots come in between, and other workers' writers."""
    apart = program.Quench(quench.database, program.tool("quench-sealed"))
    model, job = synthetic_model("glm4_moe", **MOE), [*calibration(4, 32), *options.split()]
    name = "out" + ".gguf" * ("gguf" in options)
    env = {
        "QUENCH_COMMIT_SECONDS": commit_seconds,
        "SEALED_CARDS": "1",
        "QUENCH_SKIP_SELF_TEST": "1",
    }
    for device in ("cpu", "apart"):
        (tmp_path / device).mkdir()
        place = ",".join(f"apart:{i}" if device == "apart" else device for i in range(workers))
        apart.convert(model, tmp_path / device / name, *job, "--device", place, env=env)
    assert file_digests(tmp_path / "apart") == file_digests(tmp_path / "cpu")
