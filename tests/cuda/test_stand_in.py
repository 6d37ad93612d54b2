"""The stand-in's own guards: each must fire, or the tests that rely on it would show nothing."""

import os
import struct
import subprocess

import pytest

from support import BUILD
from support.cards import VIOLATION

POISON = -1
MIB = 1 << 20


@pytest.fixture
def misuse(cards):
    def run(scenario, module="guards.so", variables=(), **settings):
        env = cards("1G", "1G", module=module, **settings)
        env.update({"CUDA_MODULE_LOADING": "LAZY", "NVIDIA_TF32_OVERRIDE": "0", **dict(variables)})
        return subprocess.run(
            [BUILD / "tests" / "cuda" / "misuse", *scenario.split()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **env},
            capture_output=True,
            text=True,
        )

    return run


def numbers(done):
    assert done.returncode == 0, done.stderr
    return [int(word) for word in done.stdout.split()]


@pytest.mark.parametrize("module", ["guards.so", "guards-checked.so"])
def test_a_sound_kernel_runs(misuse, module):
    wanted = []
    for first in (1, 129, 257):
        wanted += [sum(range(first, first + 128)), 64, first + 127, first + 1]
    assert numbers(misuse("kernel sums_kernel 3 128 0", module))[:13] == [*wanted, POISON]


def test_products_are_column_major(misuse):
    floats = struct.unpack("4f", struct.pack("4i", *numbers(misuse("product"))[:4]))
    assert floats == (10, 14, 14, 20)


@pytest.mark.parametrize(("override", "square"), [("0", 2049**2), ("1", 2048**2)])
def test_the_environment_can_force_tf32(misuse, override, square):
    bits = numbers(misuse("fine-product", variables={"NVIDIA_TF32_OVERRIDE": override}))[0]
    assert struct.pack("i", bits) == struct.pack("f", square)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("host-read", "the host touched device memory"),
        ("host-memcpy", "the host touched device memory"),
        ("copy-to-other-card", "on card 0 is given an address of another card"),
        ("peer-copy-reversed", "on card 1 is given an address of another card"),
        ("copy-past-end", "2000 bytes run past the end"),
        ("copy-after-free", "ran after its memory was freed"),
        ("kernel-on-other-card", "copy_kernel on card 0 used an address of another card"),
        ("kernel-after-free", "used an address outside any allocation"),
        ("stream-of-other-card", "a handle of card 1 is used on card 0"),
        ("no-context", "no current context"),
        ("short-leading-dimension", "leading dimension 3"),
        ("product-past-end", "run past the end"),
        ("product-in-place", "the output overlaps"),
        ("product-on-other-card", "an address of another card"),
        ("table-on-host", "is given an address of the host's"),
        ("batch-in-place", "the output overlaps"),
        ("batch-on-other-card", "an address of another card"),
        ("small-solver-workspace", "needs Lwork >="),
        ("kernel copy_kernel 1 129 0", "an illegal block"),
        ("kernel copy_kernel 0 128 0", "an illegal grid"),
        ("kernel absent_kernel 1 128 0", "no kernel absent_kernel"),
        ("kernel copy_kernel 1 128 373", "copy_kernel wrote outside an allocation"),
        ("kernel copy_kernel 1 128 -9000", "used an address outside any allocation"),
        ("kernel early_return_kernel 1 128 0", "100 threads wait at line"),
        ("kernel two_barriers_kernel 1 128 0", "a divergent barrier: lines"),
        ("kernel half_shuffle_kernel 1 128 0", "a divergent warp"),
    ],
)
def test_a_broken_rule_ends_the_process(misuse, scenario, message):
    done = misuse(scenario)
    assert (done.returncode, message in done.stderr) == (VIOLATION, True), done.stderr


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("kernel-on-host-memory", "reads 4 bytes outside any allocation"),
        ("kernel copy_kernel 1 128 -373", "reads 4 bytes outside any allocation"),
        ("kernel wide_copy_kernel 1 32 2", "a misaligned access"),
        ("kernel shared_overrun_kernel 1 128 1", "indexed past an array"),
        ("kernel no_barrier_kernel 1 128 0", "a race in shared memory"),
        ("kernel no_second_barrier_kernel 1 128 0", "a race in shared memory"),
        ("kernel no_warp_barrier_kernel 1 128 0", "a race in shared memory"),
        ("kernel one_output_kernel 2 128 0", "a race in global memory"),
    ],
)
def test_the_checked_module_sees_each_access(misuse, scenario, message):
    done = misuse(scenario, "guards-checked.so")
    assert (done.returncode, message in done.stderr) == (VIOLATION, True), done.stderr


def test_shared_memory_is_poisoned_for_each_block(misuse):
    assert set(numbers(misuse("kernel stale_shared_kernel 2 128 0"))) == {POISON}


@pytest.mark.parametrize(
    ("scenario", "first"),
    [("waited", 1), ("no-wait", POISON), ("pinned-reused", 99), ("overwritten-in-use", 1)],
)
def test_streams_take_the_least_kind_order(misuse, scenario, first):
    """A careless author would expect 1, 1, 1 and 0."""
    assert numbers(misuse(scenario))[0] == first


def test_memory_runs_out_and_is_reported(misuse, cards):
    out_of_memory = 2
    assert numbers(misuse("too-much"))[:2] == [out_of_memory, 0]
    first, second = cards.report()
    assert first["peak_bytes"] == second["peak_bytes"] + 4 * MIB > 300 * MIB
    assert numbers(misuse("too-much", context="100M"))[:2] == [0, 0]
    assert numbers(misuse("too-much", context="100M", taken="200M"))[:2] == [out_of_memory, 0]


def test_faults_strike_the_faulty_card_alone(misuse, cards):
    sums = "kernel sums_kernel 2 128 0"
    assert numbers(misuse(sums, wrong="sums*"))[0] == POISON
    assert numbers(misuse(sums, wrong="sums*", faulty_card=1))[0] == 8256
    assert cards.report()[0]["calls"] == {"sums_kernel": 1}
    assert numbers(misuse(sums, crowded_at=1))[0] == POISON
    assert misuse(sums, lost_at=1).returncode == 1
