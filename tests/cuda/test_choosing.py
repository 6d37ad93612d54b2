"""Which cards `--device auto` takes, what it says of the others, and whose speed it assumes."""

import json
import shutil

import pytest

from support import BUILD, MIB, ranks, synthetic
from support.cards import LIBRARIES
from support.program import Quench, tool

long = pytest.mark.long
BOTH = "cuda:0,cuda:1"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def tiny(synthetic_model):
    return [synthetic_model("llama", **synthetic.SMALLEST), "--method", "rtn", "--group-size", 32]


@pytest.fixture
def large(tmp_path):
    """Only a config, and a text that is not here, so that every sample counts as full."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LLAMA_8B}
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "config.json").write_text(json.dumps(config))
    return [tmp_path / "large", "--method", "gptq", "--calib", tmp_path / "absent.txt"]


@pytest.fixture
def run(quench, tiny, tmp_path):
    """run(env, *options): a finished run's device, and the warnings that it printed and kept."""

    def convert(env, *options, program=quench, **launch):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        job = ["run", *tiny, "-o", tmp_path / "out", "--no-reuse", "--json", *options]
        done = program(*job, env=env, **launch)
        assert done.json["status"] == "done"
        assert all(warning in done.stderr for warning in done.json["warnings"])
        return done.json["kernels"].split(" (")[0], "\n".join(done.json["warnings"])

    return convert


def unproven(env, tmp_path):
    return {**env, "XDG_CACHE_HOME": str(tmp_path / "fresh")}


def warnings_of(plan):
    return "\n".join(note["text"] for note in plan["notes"] if note["severity"] == "warning")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"taken": "7500M"}, "it has only 392.0 MiB free"),
        ({"taken": "8G"}, "it has only 0 B free"),
        ({"exclusive": 1}, "another has it in exclusive mode"),
        ({"no_ptx": 1}, "the driver cannot compile this build's kernels"),
        ({"lost_at": 1}, "uncorrectable ECC error"),
        ({"crowded_at": 0}, "it has only 0 B free"),
    ],
)
def test_the_other_card_does_the_work(run, cards, fault, reason):
    device, said = run(cards("8G", "8G", faulty_card=1, **fault))
    assert device == "cuda:0" and said.startswith("cuda:1 is left out: ") and reason in said


def test_a_card_that_gives_wrong_results_is_left_out(run, cards):
    """Its size makes it a card that has not passed before."""
    device, said = run(cards("8G", "7G", faulty_card=1, wrong="convert*"))
    assert device == "cuda:0" and "is refused: its 'convert' gives wrong results" in said


def test_the_cpu_does_the_work_if_no_card_can(run, cards):
    assert run(cards("8G", exclusive=1))[0] == "cpu"


def test_a_card_that_is_named_is_never_replaced(quench, cards, tiny, tmp_path):
    job = ["run", *tiny, "-o", tmp_path / "out", "--device", BOTH]
    full = quench(*job, env=cards("8G", "8G", faulty_card=1, taken="7500M"), code=3)
    assert "cuda:1 has only 392.0 MiB free" in full.stderr
    busy = quench(*job, env=cards("8G", "8G", faulty_card=1, exclusive=1), code=2)
    assert "exclusive mode" in busy.stderr


@long
def test_an_evaluation_and_a_resumption_leave_cards_out_too(quench, cards, tiny, tmp_path):
    env = cards("8G", "8G", taken="7500M")
    quench("run", *tiny, "-o", tmp_path / "out", "--queue")
    assert "cuda:0 is left out" in quench("resume", env=env).stderr
    done = quench("eval", 1, "--samples", 1, "--seq-len", 16, env=env)
    assert "cuda:0 is left out" in done.stderr
    assert {card["card"] for card in cards.report() if card["launches"]} == {1}


def test_a_card_with_too_little_for_this_model(quench, cards, large):
    job = ["plan", *large, "--max-ram", "64G"]
    for sizes, device in ((["8G", "8G"], "cuda:1"), (["8G"], "cpu")):
        plan = quench.json(*job, env=cards(*sizes, taken="6G"))
        assert (plan["device"], plan["fits"]) == (device, True)
        assert "cuda:0 is left out: it has only 1.71 GiB free" in warnings_of(plan)


@long
def test_a_budget_of_ram_that_no_card_fits_in(run, cards):
    device, said = run(cards("8G"), "--max-ram", "200M")
    assert device == "cpu" and "the RAM that its libraries take" in said


def test_cards_that_help_are_all_taken(quench, cards, large):
    quench("plan", *large, env=cards("8G", "8G"))  # so that no slow speed is remembered
    plan = quench.json("plan", *large, env=cards("8G", "8G", teraflops=1))
    assert (plan["device"], warnings_of(plan).count("left out")) == (BOTH, 0)


def test_a_busy_card_is_left_out(quench, cards, large):
    quench("plan", *large, env=cards("8G", "8G"))
    env = cards("8G", "8G", slowdown=10)
    plan = quench.json("plan", *large, "--samples", 32, env=env)
    assert plan["device"] == "cuda:1" and "another program keeps it busy" in warnings_of(plan)


@long
def test_a_small_card_does_not_slow_a_large_one(quench, cards, large):
    job, env = ["plan", *large, "--max-ram", "3G"], cards("24G", "4500M")
    plan, both = (quench.json(*job, *device, env=env) for device in ([], ["--device", "cuda"]))
    assert (plan["device"], both["device"]) == ("cuda:0", BOTH)
    assert plan["seconds"] < both["seconds"] and "less memory free" in warnings_of(plan)


def test_a_driver_that_cannot_be_used_is_named(run, quench, cards, tmp_path):
    def said(env, **options):
        device, warnings = run(env, **options)
        assert device == "cpu"
        return warnings

    assert "the NVIDIA driver supports CUDA 11.8" in said(cards("8G", driver=11080))
    assert "the NVIDIA driver offers no card" in said(cards())
    (tmp_path / "libcuda.so.1").write_text("damaged")
    assert "libcuda.so.1" in said({"LD_LIBRARY_PATH": str(tmp_path)})
    without = Quench(quench.database, tool("quench-without-cuda"))
    assert "this build has no CUDA" in said(cards("8G"), program=without)
    assert said({**cards(), "CUDA_VISIBLE_DEVICES": ""}) == ""


def test_a_run_makes_one_context(run, cards):
    run(cards("8G"))
    assert [(card["contexts"], card["leaked_bytes"]) for card in cards.report()] == [(1, 0)]


def test_the_self_test_can_be_waived_but_not_in_silence(run, quench, cards, tiny, tmp_path):
    env = unproven(cards("8G", wrong="norm_kernel"), tmp_path)
    device, said = run({**env, "QUENCH_SKIP_SELF_TEST": "1"})
    assert device == "cuda:0" and "QUENCH_SKIP_SELF_TEST is set" in said
    assert quench.json("plan", *tiny, env=env)["device"] == "cpu"


def test_an_old_cublas_beside_a_new_card(quench, cards, tiny):
    def said(capability, blas):
        env = {**cards("8G", capability=capability, blas=blas), "QUENCH_SKIP_SELF_TEST": "1"}
        return warnings_of(quench.json("plan", *tiny, env=env))

    assert "cuBLAS 12.0 has no kernels for cuda:0" in said(120, 120002)
    assert "cuBLAS" not in said(120, 120800) + said(90, 120002)


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_libraries_of_a_python_environment(run, cards, tmp_path, variable):
    loaders, wheels = tmp_path / "loader", tmp_path / "env/lib/python3.12/site-packages/nvidia"
    loaders.mkdir()
    for path in LIBRARIES.glob("*.so*"):
        if path.name.startswith(("libcublas", "libcusolver")):
            (loaders / path.name).write_text("hides any that is installed")
            folder = wheels / path.name[3:].split(".")[0] / "lib"
            folder.mkdir(parents=True)
            (folder / path.name).symlink_to(path)
        else:
            (loaders / path.name).symlink_to(path)
    env = {**cards("8G"), "LD_LIBRARY_PATH": str(loaders), variable: str(tmp_path / "env")}
    assert run(env) == ("cuda:0", "")


def test_unified_memory_is_counted_once(quench, cards, tiny):
    """The driver says that little is free, since files fill the page cache."""
    env = {**cards("4000G", unified=1, taken="3999G"), "QUENCH_SKIP_SELF_TEST": "1"}
    plan = quench.json("plan", *tiny, "--device", "cuda", env=env)
    pool = quench.json("plan", *tiny, "--device", "cpu")["ram_budget"]
    assert plan["ram_budget"] + plan["vram_budget"] == pytest.approx(pool, rel=0.25)
    assert plan["vram_budget"] == pytest.approx(3 * plan["ram_budget"], abs=MIB)


@long
def test_kernels_from_a_file(run, quench, cards, tiny, tmp_path):
    """They are other kernels, so an earlier pass does not count."""
    quench("plan", *tiny, env=cards("8G"))
    image = {"QUENCH_CUDA_KERNELS": str(BUILD / "kernels/cuda/kernels.fatbin")}
    assert "'convert' gives wrong results" in run({**cards("8G", wrong="convert*"), **image})[1]
    assert "absent" in run({**cards("8G"), "QUENCH_CUDA_KERNELS": str(tmp_path / "absent")})[1]


def test_the_forecast_says_whose_speed_it_has(quench, cards, large):
    job = ["plan", *large, "--device", "cuda:0", "--max-vram", "24G"]
    assumed = quench.json(*job, env=cards())
    assert (assumed["speed_of"], assumed["speed_measured"]) == ("GeForce RTX 4090", False)
    assert "assumed speed of one GeForce RTX 4090" in quench(*job, env=cards()).stdout
    timed = quench.json(*job, env=cards("8G"))
    assert (timed["speed_of"], timed["speed_measured"]) == ("Stand-in 8192 MiB", True)
    assert quench.json(*job, env=cards("8G"))["seconds"] == timed["seconds"] != assumed["seconds"]
    assert cards.report()[0]["launches"] == 0  # it was remembered


@long
def test_a_slower_card_takes_longer(quench, cards, large, tmp_path):
    def seconds(teraflops):
        env = unproven(cards("80G", teraflops=teraflops), tmp_path / str(teraflops))
        return quench.json("plan", *large, env=env)["seconds"]

    assert seconds(1) == pytest.approx(2 * seconds(2), rel=0.02)


def test_ranks_tell_cards_apart_by_uuid(quench, cards, tiny):
    """Each sees a cuda:0, as under Slurm, and no variable says whether that is the same card."""

    def plan(second_uuid):
        launcher = ranks.launcher(2, {1: {"STAND_IN_FIRST_UUID": second_uuid}})
        env = {**cards("8G"), "QUENCH_SKIP_SELF_TEST": "1"}
        return quench.json("plan", *tiny, env=env, launcher=launcher)

    apart, shared = plan(1), plan(0)
    assert apart["vram_budget"] == 2 * shared["vram_budget"]
    assert ["2 ranks for 1 cards" in warnings_of(it) for it in (apart, shared)] == [False, True]


@long
def test_ranks_leave_out_a_card_together(run, cards):
    _, said = run(cards("8G", "8G", "8G", faulty_card=1, exclusive=1), launcher=ranks.launcher(2))
    assert "rank 1 on" in said and "cuda:1 is left out" in said and "ranks for" not in said
    assert sorted(card["card"] for card in cards.report() if card["launches"]) == [0, 2]
