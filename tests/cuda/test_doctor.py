"""Finding cards, and their check against the CPU, which is also the test of every operation."""

import re
import subprocess
from pathlib import Path

import pytest

from support import BUILD, ROOT
from support.cards import LIBRARIES

KERNELS = re.findall(r"^ +X\((\w+),", (ROOT / "kernels/cuda/launches.h").read_text(), re.MULTILINE)
BLAS_CALLS = ["cublas" + name for name in ("Gemm", "Ssyrk", "Strmm", "Strsm", "StrsmBatched")]
SOLVER_CALLS = ["cusolverDnSpotrf", "cusolverDnSpotrfBatched"]
LAUNCHES = [*(name + "_kernel" for name in KERNELS), *BLAS_CALLS, *SOLVER_CALLS]
MIB = 1 << 20


@pytest.fixture
def examined(quench, cards):
    """examined(*options, **settings): what doctor says of one card."""

    def examine(*options, **settings):
        (card,) = quench.json("doctor", *options, env=cards("2G", **settings))["cards"]
        return card

    return examine


def test_every_operation_agrees_with_the_cpu(quench, cards):
    """Even with TF32 asked for, kernels loaded eagerly, and no products of unaligned rows."""
    env = {**cards("2G", aligned_only=1), "NVIDIA_TF32_OVERRIDE": "1"}
    (card,) = quench.json("doctor", env=env)["cards"]
    assert (card["usable"], card["problem"]) == (True, None), card["problem"]
    assert (card["device"], card["capability"], card["total_bytes"]) == ("cuda:0", "8.6", 2 << 30)
    assert card["product_flops"] == pytest.approx(100e12, rel=1e-3)  # by the stand-in's clock
    used = {check["operation"]: check["tolerance_used"] for check in card["checks"]}
    assert used["convert"] == 0 and 0 < used["matmul"] < used["attention"] < 1
    assert sum(check["cases"] for check in card["checks"]) == card["cases"]
    (work,) = cards.report()
    assert set(work["calls"]) >= set(LAUNCHES)
    assert work["leaked_bytes"] == 0
    assert work["peak_bytes"] < 512 * MIB  # well within the plan's allowance for a context


@pytest.mark.long
def test_on_large_inputs(examined):
    assert examined("--thorough")["problem"] is None


def test_no_kernel_races_or_strays(examined):
    assert examined(module="kernels-checked.so")["problem"] is None


def failing(card):
    return [check["operation"] for check in card["checks"] if check["problem"]]


def test_each_wrong_operation_is_named(examined):
    card = examined(wrong="[rs]o[pf]*")  # rope and softmax
    assert not card["usable"] and failing(card)[:2] == ["rope", "attention"]
    assert "cuda:0 (Stand-in 2048 MiB) is refused: its 'rope' gives" in card["problem"]
    assert (
        card["checks"][-1] | {"operation": "quantize_batch", "problem": None} == card["checks"][-1]
    )


@pytest.mark.long
def test_a_refused_card_is_still_timed(examined):
    card = examined("--benchmark", wrong="rope_kernel")
    assert "'rope'" in card["problem"] and not card["usable"] and card["benchmark"]


@pytest.mark.long
def test_the_check_goes_on_after_a_call_fails(examined):
    card = examined("--thorough", aligned_only=1)
    assert "does not support the call" in card["problem"]
    assert failing(card)[0] == "matmul" and "norm" not in failing(card) and "gram" in failing(card)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_a_library_that_rounds_worse_is_not_refused(examined, seed):
    assert examined(noise=17, seed=seed)["problem"] is None


@pytest.mark.long
@pytest.mark.parametrize("wrong", LAUNCHES)
def test_no_kernel_can_go_wrong_unnoticed(quench, cards, wrong):
    """What a kernel leaves unwritten may be an index, with which the next one strays."""
    done = quench("doctor", env=cards("2G", wrong=wrong), code=None)
    assert "is refused" in " ".join(done.stdout.split()) or "outside any alloc" in done.stderr


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"capability": 75}, "has compute capability 7.5"),
        ({"taken": "2G"}, "ran out of memory"),
        ({"lost_at": 5}, "uncorrectable ECC error"),
    ],
)
def test_why_a_card_cannot_be_used(examined, settings, reason):
    card = examined(**settings)
    assert not card["usable"] and reason in card["problem"]


def test_why_there_are_no_cards(quench, cards):
    report = quench.json("doctor", env=cards())
    assert report["cards"] == [] and "offers no card" in report["cards_problem"]
    assert "supports CUDA 11.8" in quench("doctor", env=cards("2G", driver=11080)).stdout


def test_the_program_starts_without_a_driver(quench, tmp_path):
    linked = subprocess.run(["ldd", quench.program], capture_output=True, text=True).stdout
    assert "libc.so" in linked and not re.search("libcu(da|blas|solver)", linked)
    (tmp_path / "libcuda.so.1").write_text("hides any real driver")
    report = quench.json("doctor", env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert re.match("no NVIDIA driver|this build has no CUDA", report["cards_problem"])


def test_the_image_has_code_for_each_generation_that_nvcc_knows(cards):
    """An ELF file for a card names its target in the command line that it keeps."""
    nvcc = re.search(r"^NVCC = (.*)", (BUILD / "Makefile").read_text(), re.MULTILINE)[1]
    known = subprocess.check_output([nvcc, "--list-gpu-code"]).split()
    image = (BUILD / "kernels/cuda/kernels.fatbin").read_bytes()
    wanted = [code for code in (b"sm_80", b"sm_90", b"sm_100", b"sm_120") if code in known]
    assert [code for code in wanted if b"-arch " + code not in image] == []


def test_nvidias_libraries_have_what_the_stand_in_has(cards):
    """So the names that the backend looks up here will be found there."""

    def exports(path):
        listing = subprocess.run(["nm", "-D", "--defined-only", path], capture_output=True)
        return set(re.findall(r" (cu\w+)", listing.stdout.decode()))

    folder = Path(
        re.search(r'CUDA_LIBRARY_FOLDER=\\"(.*?)\\"', (BUILD / "Makefile").read_text())[1]
    )
    names = [path.name for path in LIBRARIES.glob("libcu*") if path.is_symlink()]
    paths = [folder / name for name in ("stubs/libcuda.so", *names)]
    if not all(path.exists() for path in paths):
        pytest.skip(f"NVIDIA's libraries are not all in {folder}")
    ours = exports(LIBRARIES / "libcuda.so.1")
    assert len(ours) > 40 and ours - set().union(*map(exports, paths)) == set()
