"""What one layer of a real model costs a card, counted on the stand-in's dry mode."""

import math
import re
import shutil

import pytest

from support import synthetic, tokens

pytestmark = pytest.mark.long
MODELS = {"llama": synthetic.LLAMA_8B, "qwen3_moe": synthetic.QWEN3_30B}
COUNTS = ("launches", "waits", "uploaded", "downloaded", "f32_flops")
BYTES = ("uploaded", "downloaded", "from_peers")
TRIANGULAR = re.compile("potrf|trsm|syrk")  # Cholesky's calls, and the solves
TWO = "--device cuda:0,cuda:1"


@pytest.fixture
def layer(quench, cards, synthetic_model, tmp_path):
    """layer(family, *options): what a second layer adds to a run on 128 x 2048 tokens.

    The samples begin with BOS, unless `sinks` asks for the sink samples of a model without one.
    """
    quench("doctor", env=cards("80G", "80G"))  # no card passes its check dry

    def run(family, layers, options, settings):
        model = synthetic_model(family, seed=None, num_hidden_layers=layers, **MODELS[family])
        job = ["--device", "cuda:0", "--max-ram", "8G", *options]
        plan = quench.json("plan", model, *job, env=cards("80G", "80G"))
        env = {
            **cards("80G", "80G", dry=1, **settings),
            "QUENCH_COMMIT_SECONDS": "1e9",
        }  # so no snapshot is taken
        quench.convert(model, tmp_path / "out", *job, env=env)
        shutil.rmtree(tmp_path / "out")
        card, _ = cards.report()
        assert card["peak_bytes"] <= plan["vram_peak_bytes"]
        assert plan["scratch_bytes"] == 0
        calls = card.pop("calls")
        return card | {
            "triangular": sum(calls[name] for name in calls if TRIANGULAR.search(name)),
            "sweeps": calls["sweep_kernel"],
        }

    def count(family, *options, sinks=False, **settings):
        rows = [row if sinks else [0, *row[1:]] for row in tokens.random_rows(128, 2048)]
        options = ["--method", "gptq", *tokens.options(tmp_path / "rows.jsonl", rows), *options]
        one, two = (run(family, layers, options, settings) for layers in (1, 2))
        found = {name: two[name] - one[name] for name in two}
        config = {"model_type": family, "attention_bias": False, **MODELS[family]}
        weights = sum(math.prod(shape) for _, shape in synthetic.layer_shapes(config, 0))
        found |= {name: found[name] / weights for name in BYTES}
        print(found)
        return found

    return count


@pytest.mark.parametrize(
    ("family", "options", "most", "more"),
    [
        ("llama", "", (5100, 40, 2.05, 1.1, 2.6e12), {"sweeps": 336}),
        ("llama", "--max-vram 11G", (5500, 40, 2.05, 1.1, 2.6e12), {}),
        ("llama", "--method best", (11200, 180, 2.1, 1.1, 8.3e12), {}),
        ("llama", TWO, (4400, 230, 1.6, 0.55, 1.8e12), {"from_peers": 2.7}),
        (
            "qwen3_moe",
            "",
            (13000, 760, 2.15, 1.15, 1.7e12),
            {"triangular": 400, "f32_products": 900, "uploads": 3400},
        ),
        (
            "qwen3_moe",
            "--method best",
            (25000, 830, 4.15, 1.15, 6.8e12),
            {"triangular": 400, "f32_products": 3500},
        ),
    ],
)
def test_a_layer(layer, family, options, most, more):
    """Bytes are for each weight. The figures are in share/doc/cuda.md."""
    found = layer(family, *options.split(), sinks="best" in options)
    for name, bound in (dict(zip(COUNTS, most, strict=True)) | more).items():
        assert 0 < found[name] <= bound, name


def test_qwens_sink_samples_add_little(layer):
    found = layer("qwen3_moe", sinks=True)
    assert found["launches"] <= 14000 and found["waits"] <= 800


def test_two_cards_without_peer_access(layer):
    """The driver takes the same copies through the host, with no more waits."""
    found = layer("llama", *TWO.split(), no_peer_access=1)
    assert found["from_peers"] == 0 and 3 < found["downloaded"] <= 3.2 and found["waits"] <= 230


def test_inputs_in_ram_cross_once_for_each_of_their_experts(
    quench, cards, synthetic_model, calibration, tmp_path
):
    """A row goes down once, and up for 8 experts: not for each of an expert's three passes."""
    shape = {"hidden_size": 512, "num_hidden_layers": 1, "num_experts": 256}
    shape = synthetic.SMALLEST | shape | {"num_experts_per_tok": 8}
    model = synthetic_model("qwen3_moe", seed=None, **shape)
    job = [*calibration(256, 512), "--group-size", 32, "--device", "cuda:0"]
    quench("doctor", env=cards("80G"))

    def counts(name, *budget):
        env = {**cards("80G", dry=1), "QUENCH_COMMIT_SECONDS": "1e9"}
        quench.convert(model, tmp_path / name, *job, *budget, env=env)
        return cards.report()[0]

    peak = quench.json("plan", model, *job, env=cards("80G"))["vram_peak_bytes"]
    roomy, tight = counts("roomy"), counts("tight", "--max-vram", peak - (50 << 20))
    up, down = (tight[name] - roomy[name] for name in ("uploaded", "downloaded"))
    assert down > 50 << 20 and up / down == pytest.approx(8, rel=0.1)
