"""Outputs as their consumers read them: transformers, and compressed-tensors' own unpacking."""

import numpy as np
import pytest

from support import ROOT, needs, peer, tiny, tokens
from support.checkpoint import Checkpoint

HELD_OUT = tokens.random_rows(3, 48, seed=1)
MIXED = [
    *("--set", "model.layers.0.mlp.*=W8A16"),
    *("--set", "model.layers.1.self_attn.*=W3A16-g32-asym"),
    *("--set", "model.layers.1.mlp.down_proj=W2A16-g64"),
    *("--ignore", "model.layers.0.self_attn.o_proj"),
]
RECIPES = {
    "rtn": ["--method", "rtn"],
    **{f"{bits}-bit": ["--bits", bits] for bits in (2, 3, 8)},
    **{f"{bits}-bit-asym": ["--bits", bits, "--asym", "--group-size", 32] for bits in (2, 3, 4, 8)},
    "mixed": MIXED,
    "head": ["--set", "lm_head=W8A16"],
    "dense": ["--format", "dense", *MIXED],
}
# transformers leaves these experts random, decodes them wrongly or refuses them.
BEYOND_TRANSFORMERS = {
    "granitemoe": ("granitemoe", []),
    "asymmetric-experts": ("qwen3_moe", ["--asym"]),
    "wider-experts": ("qwen3_moe", ["--set", "model.layers.1.mlp.experts.*=W8A16"]),
    "ignored-experts": ("glm4_moe", ["--ignore", "*.mlp.experts.*"]),
}


@pytest.fixture
def convert(quench, calibration, tmp_path):
    def run(model, *options, name="out"):
        quench.convert(model, tmp_path / name, *calibration(), *options)
        return tmp_path / name

    return run


def assert_reads_as_we_do(loaded, model, output):
    peer.assert_same_logits(peer.logits(loaded, HELD_OUT), model, output, HELD_OUT)


def assert_eval_agrees(quench, model, output, rows):
    text = tokens.options(output.parent / "held-out.jsonl", rows, "--text")
    ours = quench.json("eval", output, "--reference", model, *text)
    theirs = peer.score(peer.load(output), peer.load(model), rows)
    assert ours["tokens"] == theirs["tokens"]
    for key in ("perplexity", "reference_perplexity"):
        assert ours[key] == pytest.approx(theirs[key], rel=0.005)
    assert ours["kl_mean"] == pytest.approx(theirs["kl_mean"], rel=0.05, abs=1e-4)
    assert ours["top1_agreement"] == pytest.approx(theirs["top1_agreement"], abs=0.04)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_loads(quench, tiny_model, convert, recipe):
    model = tiny_model("llama")
    output = convert(model, *RECIPES[recipe])
    assert_reads_as_we_do(peer.load(output), model, output)
    assert_eval_agrees(quench, model, output, HELD_OUT)


@pytest.mark.parametrize("family", sorted({*tiny.DENSE, *tiny.MOE} - {"granitemoe"}))
def test_family_loads(tiny_model, convert, family):
    model = tiny_model(family)
    output = convert(model)
    assert Checkpoint(output).quantized
    assert_reads_as_we_do(peer.load(output), model, output)


@pytest.mark.parametrize(
    ("family", "built", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, []),
        ("llama", {"dtype": "float16"}, []),
        ("llama", {"dtype": "float32", "sharded": True}, []),
        ("mixtral", {"fused": True}, []),
        ("qwen3_moe", {"fused": True}, []),
        ("qwen3_moe", {"fused": True}, ["--format", "dense"]),
        ("granitemoe", {}, ["--format", "dense"]),
        ("glm4_moe", {}, ["--recipe", "experts-only", "--scheme", "W4A16"]),
        ("glm4_moe", {}, ["--set", "*.self_attn.*=W8A16"]),
    ],
    ids=str,
)
def test_kind_of_source_loads(tiny_model, convert, family, built, options):
    model = tiny_model(family, **built)
    output = convert(model, *options)
    assert_reads_as_we_do(peer.load(output), model, output)


@pytest.mark.parametrize("case", BEYOND_TRANSFORMERS)
def test_what_transformers_cannot_load_unpacks(tiny_model, convert, tmp_path, case):
    family, options = BEYOND_TRANSFORMERS[case]
    model = tiny_model(family)
    output = convert(model, *options, "--serve", "vllm")
    unpacked = peer.write_unpacked(output, tmp_path / "unpacked")
    assert_reads_as_we_do(peer.load(unpacked), model, output)


def test_dense_holds_the_packed_weights(tiny_model, convert):
    torch = needs.module("torch")
    model = tiny_model("llama")
    packed = peer.unpack(convert(model, "--method", "rtn", *MIXED))
    dense = Checkpoint(convert(model, "--method", "rtn", "--format", "dense", *MIXED, name="dense"))
    assert set(dense) == set(packed)
    for name, values in packed.items():
        assert np.array_equal(dense[name], values.to(torch.bfloat16).float().numpy()), name


@pytest.mark.parametrize(("samples", "damp"), [(8, 0.01), (8, 1), (1, 0.01)])
def test_reported_errors_are_those_of_the_stored_weights(
    quench, tiny_model, tmp_path, samples, damp
):
    """Each module's inputs are taken from the finished model, whose earlier stages made them."""
    model, output = tiny_model("llama"), tmp_path / "out"
    rows = tokens.random_rows(samples, 64)
    calibration = tokens.options(tmp_path / "calibration.jsonl", rows)
    report = quench.convert(model, output, "--method", "gptq", "--damp", damp, *calibration)
    loaded = peer.load(peer.write_unpacked(output, tmp_path / "unpacked"))
    inputs = {module["name"]: [] for module in report["modules"]}
    for name, seen in inputs.items():
        loaded.get_submodule(name).register_forward_pre_hook(
            lambda _, arguments, seen=seen: seen.append(arguments[0][0].numpy())
        )
    peer.logits(loaded, rows)

    assert len(report["modules"]) == 14
    source, stored = Checkpoint(model), Checkpoint(tmp_path / "unpacked")
    for module in report["modules"]:
        x, name = np.concatenate(inputs[module["name"]]).T, module["name"] + ".weight"
        error = peer.distance(stored[name] @ x, source[name] @ x) ** 2
        assert (module["error_kind"], module["tokens"]) == ("output", x.shape[1])
        assert module["error"] == pytest.approx(error, rel=0.03), name


def test_linear_attention_loads_after_rounding(quench, tiny_model, tmp_path):
    model, output = tiny_model("qwen3_next"), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--bits", 8)
    assert any(".experts." in name for name in Checkpoint(output).quantized)
    original, rounded = (peer.logits(peer.load(each), HELD_OUT) for each in (model, output))
    assert 0 < peer.distance(rounded, original) < 0.15


def test_gpt_oss_experts_are_rounded_the_right_way_up(quench, tiny_model, tmp_path):
    """They are stored transposed and interleaved, and `down` is square here."""
    model, output = tiny_model("gpt_oss", intermediate_size=128), tmp_path / "out"
    quench.convert(model, output, "--method", "rtn", "--bits", 8, "--format", "dense")
    source, rounded = Checkpoint(model), Checkpoint(output)
    for role in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{role}"
        assert 0 < peer.distance(rounded[name], source[name]) < 0.02
    peer.load(output)


@pytest.mark.long
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_smollm_perplexity(quench, smollm, tmp_path, method):
    output = tmp_path / "out"
    quench.convert(smollm, output, "--method", method, "--samples", 16, "--seq-len", 512)
    # bf16 moves each log-probability by a few hundredths, so 0.5% takes a thousand tokens.
    rows = tokens.text_rows(smollm, (ROOT / "share/text/evaluation-prose.txt").read_text(), 8, 128)
    assert_eval_agrees(quench, smollm, output, rows)
