"""What must hold for any shape, scheme and weights, tried on seeded random ones."""

import math
import random
import shutil

import numpy as np
import pytest

from support import MIB, synthetic
from support.checkpoint import Checkpoint, encode

RTN = ["--method", "rtn", "--threads", 1]
SEEDS = [seed if seed < 12 else pytest.param(seed, marks=pytest.mark.long) for seed in range(96)]


def integers(draw, groups=(32, 64), widths=(2, 3, 4, 8)):
    grouping = draw.choice(["channel", *(f"g{group}" for group in groups)])
    return f"W{draw.choice(widths)}A16-{grouping}{draw.choice(['', '-asym'])}"


# The format, the unit of its widths, and its schemes.
FORMATS = [
    ("compressed-tensors", 24, lambda draw: integers(draw, (8, 12, 24))),
    ("compressed-tensors", 128, lambda draw: draw.choice(["FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16"])),
    ("compressed-tensors", 32, lambda draw: draw.choice(["W8A8", "W4A8", "W4A8-packed"])),
    ("gptq", 64, integers),
    ("gptq_v2", 64, integers),
    ("awq", 64, lambda draw: integers(draw, widths=[4])),
    ("qqq", 128, lambda draw: draw.choice(["W4A8-g128", "W4A8-channel"])),
    (
        "hqq",
        32,
        lambda draw: f"W{draw.choice('12348')}A16-g{draw.choice([8, 32])}-axis{draw.choice('01')}",
    ),
    ("mlc", 32, lambda draw: draw.choice(["q3f16_1", "q4f16_1", "q4f32_1"])),
    ("gguf", 32, lambda draw: draw.choice(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"])),
    (
        "gguf",
        256,
        lambda draw: draw.choice(["Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS"]),
    ),
    ("mlx", 32, lambda draw: f"W{draw.choice('234568')}A16"),
    ("dense", 24, lambda draw: integers(draw, (8, 12, 24))),
]


def random_model(folder, draw, unit, families=("llama", "mixtral")):
    def width():
        return unit * draw.randint(1, max(320 // unit, 1))

    sizes = {"hidden_size": width(), "intermediate_size": width(), "head_dim": unit}
    sizes |= {"moe_intermediate_size": width(), "num_hidden_layers": draw.randint(1, 2)}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": draw.randint(1, 2)}
    storage = {"dtype": draw.choice(["BF16", "F16", "F32"]), "shards": draw.randint(1, 3)}
    tied = draw.random() < 0.5
    return synthetic.write(
        folder, draw.choice(families), **sizes, **storage, tie_word_embeddings=tied
    )


def roughen(model, seed):
    """Gives the rows of each matrix their own scales, offsets, outliers and stretches of zeros."""
    generator, stored = np.random.default_rng(seed), Checkpoint(model)
    for name in (name for name in stored if ".layers." in name and stored[name].ndim == 2):
        values = stored[name].astype(np.float32)
        rows = (len(values), 1)
        values *= np.where(generator.random(values.shape) < 0.01, 30, 1)
        values += generator.choice([0, 0, 1, -1], rows)
        values *= generator.choice([0, 2.0**-6, 1, 1, 4], rows)
        values[::5, : values.shape[1] // 2] = 0
        values[1] = 0.25
        stored[name] = values


def one_bit_error(weights, scheme):
    """Each weight goes to the nearer extreme of its group, which can be further off than zero."""
    size, weights = int(scheme.split("-")[1].removeprefix("g")), weights.astype(np.float64)
    groups = weights.reshape(size, -1) if "axis0" in scheme else weights.reshape(-1, size).T
    gaps = np.minimum(groups - groups.min(axis=0), groups.max(axis=0) - groups)
    return np.sum(gaps**2) / np.sum(groups**2)


def assert_errors_are_bounded(report, model):
    source = Checkpoint(model)
    for module in report["modules"]:
        if module["scheme"].startswith("W1A"):
            expected = one_bit_error(source[f"{module['name']}.weight"], module["scheme"])
            assert module["error"] == pytest.approx(expected, 0.01)  # rounded scales and zeros
        else:
            assert 0 < module["error"] < 1


def second_rounding(container, scheme, model):
    """How far a file's error may be from the run's, which is that of codes times scales."""
    if container == "qqq" and "g128" in scheme:  # to whole bytes
        return {"rel": 0.05}
    if container == "dense" and Checkpoint(model).config["torch_dtype"] == "bfloat16":
        return {"rel": 0.03, "abs": 2e-6}  # test_integer_codes_are_the_nearest checks each value
    if container == "dense":
        return {"rel": 0.003, "abs": 2e-7}
    return {"rel": 1e-5}


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_packed_reads_back_and_was_planned(unchecked, tmp_path, seed):
    draw = random.Random(seed)
    container, unit, scheme = FORMATS[seed % len(FORMATS)]
    families = ("llama", "qwen3_moe" if container == "mlx" else "mixtral")  # for their head_dim
    model, output = random_model(tmp_path / "model", draw, unit, families), tmp_path / "out"
    roughen(model, seed)
    options = [*RTN, "--format", container, "--scheme", scheme(draw)]
    options += ["--conv-template", "llama-2"] if container == "mlc" else []
    plan, report = (
        unchecked.json("plan", model, *options),
        unchecked.convert(model, output, *options),
    )
    changes = unchecked.json("diff", model, output, "--all")["tensors"]
    found = {change["name"]: change["error"] for change in changes}
    assert_errors_are_bounded(report, model)
    for module in report["modules"]:
        slack = second_rounding(container, module["scheme"], model)
        assert found[f"{module['name']}.weight"] == pytest.approx(module["error"], **slack)
    assert unchecked.json("verify", output)["tensor_count"] == plan["tensor_count"]
    if container not in ("gguf", "mlc"):
        assert Checkpoint(output).data_bytes == plan["output_bytes"]


@pytest.mark.parametrize("scheme", ["W1A16-g32-axis0", "W1A16-g8-axis1"])
def test_one_bit_keeps_each_groups_extremes(quench, tmp_path, scheme):
    model = synthetic.write(tmp_path / "model", num_hidden_layers=1)
    roughen(model, 0)
    report = quench.convert(model, tmp_path / "out", *RTN, "--format", "hqq", "--scheme", scheme)
    assert_errors_are_bounded(report, model)


def unpack(words, bits, count):
    stream = np.unpackbits(np.ascontiguousarray(words).view("u1"), axis=1, bitorder="little")
    return stream[:, : count * bits].reshape(len(words), count, bits) @ (1 << np.arange(bits))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_integer_codes_are_the_nearest(quench, tmp_path, seed):
    draw = random.Random(seed)
    model, scheme = random_model(tmp_path / "model", draw, 24), integers(draw, (8, 12, 24))
    roughen(model, seed)
    quench.convert(model, tmp_path / "out", *RTN, "--scheme", scheme)
    quench.convert(model, tmp_path / "dense", *RTN, "--scheme", scheme, "--format", "dense")
    dense = Checkpoint(tmp_path / "dense")
    source, output, bits = Checkpoint(model), Checkpoint(tmp_path / "out"), int(scheme[1])
    for name in output.quantized:
        weights = source[f"{name}.weight"].astype(np.float64)
        scales = output[f"{name}.weight_scale"].astype(np.float64)[..., None]
        zeros = np.full(scales.shape, 1 << (bits - 1))
        if scheme.endswith("asym"):
            zeros = unpack(output[f"{name}.weight_zero_point"].T, bits, len(weights)).T[..., None]
        codes = unpack(output[f"{name}.weight_packed"], bits, weights.shape[1])
        weights, codes = (values.reshape(*scales.shape[:2], -1) for values in (weights, codes))
        assert np.isfinite(scales).all() and scales.all()
        gaps = np.abs((codes - zeros) * scales - weights)
        nearest = np.clip(np.round(weights / scales + zeros), 0, (1 << bits) - 1)
        assert (gaps <= np.abs((nearest - zeros) * scales - weights) + 1e-3 * np.abs(scales)).all()
        # The grid spans its group, but for the rounding of the scale and the zero.
        largest = np.abs(weights).max(axis=-1, keepdims=True)
        assert (gaps <= 0.51 * np.abs(scales) + largest * 2.0**-7).all()
        assert not gaps[weights == 0].any()
        decoded = encode((codes - zeros) * scales, dense.entries[f"{name}.weight"]["dtype"])
        assert np.array_equal(dense.stored(f"{name}.weight").ravel(), decoded.ravel())


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_plans_agree_with_each_other(quench, tmp_path, seed):
    draw = random.Random(seed)
    model = random_model(tmp_path / "model", draw, 64, list(synthetic.FAMILIES))
    (tmp_path / "bare").mkdir()
    shutil.copy(model / "config.json", tmp_path / "bare")
    options = [
        "--device",
        "cpu",
        "--method",
        draw.choice(["rtn", "hqq", "imatrix", "gptq", "best"]),
    ]
    options += ["--samples", draw.randint(1, 512), "--seq-len", draw.randint(1, 4096)]
    options += ["--threads", draw.randint(1, 9), "--scheme", integers(draw)]

    def plan(*more, folder=model, code=0):
        return quench.json("plan", folder, *options, "--max-ram", "64G", *more, code=code)

    ample = plan()
    least = ample["min_ram_bytes"]
    assert least <= ample["ram_peak_bytes"]
    assert not plan("--max-ram", least - MIB, code=3)["fits"]
    between = math.ceil(least + draw.random() * (ample["ram_peak_bytes"] - least))
    for budget in (least, between):
        tight = plan("--max-ram", budget)
        assert tight["fits"] and tight["ram_peak_bytes"] <= budget
        assert tight["output_bytes"] == ample["output_bytes"]
    bare = plan(folder=tmp_path / "bare")
    for key in ("output_bytes", "tensor_count", "hessian_peak_bytes"):
        assert bare[key] == ample[key]
    sizes = [plan("--bits", bits)["output_bytes"] for bits in (2, 3, 4, 8)]
    assert sizes == sorted(set(sizes)) and plan("--ignore", "*.o_proj")["output_bytes"] > sizes[0]
