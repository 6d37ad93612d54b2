"""What one layer of a real model costs a card, counted on the stand-in's dry mode."""

import math
import shutil

import pytest

from support import synthetic

pytestmark = pytest.mark.long
MODELS = {"llama": synthetic.LLAMA_8B, "qwen3_moe": synthetic.QWEN3_30B}
COUNTS = ("launches", "waits", "uploaded", "downloaded", "f32_flops")


@pytest.fixture
def layer(quench, cards, synthetic_model, calibration, tmp_path):
    """layer(family, *options): what a second layer adds to a run on 128 x 2048 tokens."""
    quench("doctor", env=cards("80G", "80G"))  # no card passes its check dry

    def run(family, layers, options):
        model = synthetic_model(family, seed=None, num_hidden_layers=layers, **MODELS[family])
        job = [*calibration(128, 2048), "--device", "cuda:0", "--max-ram", "8G", *options]
        plan = quench.json("plan", model, *job, env=cards("80G", "80G"))
        env = {
            **cards("80G", "80G", dry=1),
            "QUENCH_COMMIT_SECONDS": "1e9",
        }  # so no snapshot is taken
        quench.convert(model, tmp_path / "out", *job, env=env)
        shutil.rmtree(tmp_path / "out")
        card, _ = cards.report()
        assert card["peak_bytes"] <= plan["vram_peak_bytes"]
        assert plan["scratch_bytes"] == 0
        return card

    def count(family, *options):
        one, two = (run(family, layers, options) for layers in (1, 2))
        found = {name: two[name] - one[name] for name in COUNTS}
        config = {"model_type": family, "attention_bias": False, **MODELS[family]}
        weights = sum(math.prod(shape) for _, shape in synthetic.layer_shapes(config, 0))
        return found | {name: found[name] / weights for name in ("uploaded", "downloaded")}

    return count


@pytest.mark.parametrize(
    ("family", "options", "most"),
    [
        ("llama", "", (5100, 40, 2.05, 1.1, 2.6e12)),
        ("llama", "--max-vram 11G", (5500, 40, 2.05, 1.1, 2.6e12)),
        ("llama", "--method best", (11200, 180, 2.1, 1.1, 8.3e12)),
        ("llama", "--device cuda:0,cuda:1", (4700, 410, 4, 3, 1.8e12)),
        ("qwen3_moe", "", (19500, 1000, 2.15, 1.15, 1.6e12)),
    ],
)
def test_a_layer(layer, family, options, most):
    """Bytes are for each weight. The figures are in share/doc/cuda.md."""
    found = layer(family, *options.split())
    print(found)
    for name, bound in zip(COUNTS, most, strict=True):
        assert 0 < found[name] <= bound, name
