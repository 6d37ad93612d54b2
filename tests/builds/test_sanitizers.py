"""The suite's own C code under the sanitizers. Their builds stay in the build folder."""

import os
import sys

import pytest

from support import BUILD, ROOT, builds

pytestmark = [pytest.mark.long, pytest.mark.rebuild]

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
# Where threads meet: the pool, a team, the engine thread, signals, the workbench's tasks.
THREADED_TESTS = [
    "cli/test_same_bytes.py::test_any_thread_count",
    "cli/test_workers.py::test_a_failed_read_anywhere_stops_every_thread[10]",
    "cli/test_resume.py::test_a_signal_stops_resumably",
    "cli/test_commands.py::test_a_detached_run_is_paused_and_cancelled",
    "ui/test_editing.py::test_the_picker_opens_typed_recent_and_cached_models",
    # Not the tests that wait for all 24 layers, which take minutes under ThreadSanitizer.
    "ui/test_running.py::test_edit_run_compare",
    "ui/test_running.py::test_a_run_left_going_is_paused_resumed_and_cancelled_later",
    "ui/test_running.py::test_ctrl_c_pauses_the_run",
    "ui/test_running.py::test_a_hub_model_is_planned_at_once_and_fetched_for_the_run",
]


def build(name, targets):
    folder = BUILD / f"sanitize-{name}"
    if not (folder / "Makefile").exists():
        folder.mkdir(exist_ok=True)
        # In CC, the option comes before those of a target that must turn it off.
        compiler = f"CC={builds.COMPILER} -fsanitize={SANITIZERS[name]}"
        options = [compiler, "CFLAGS=-Og -g1 -fno-omit-frame-pointer", *builds.NO_OPTIONAL_PARTS]
        builds.succeed(ROOT / "configure", *options, cwd=folder)
    for target in targets:  # one by one, since some start a make of their own
        builds.succeed("make", builds.JOBS, target, cwd=folder)
    return folder


def assert_clean(folder, reports, *command):
    """Reports go to files, since a test may expect its program to fail, or never wait for it."""
    # tests/tools/faults.so is loaded first.
    options = f"log_path={reports}/report:print_stacktrace=1:allocator_may_return_null=1"
    (reports / "leaks").write_text("leak:__argz_add_sep\n")  # glibc's copy of LOCPATH
    env = {
        "LSAN_OPTIONS": f"suppressions={reports}/leaks:print_suppressions=0",
        "QUENCH_BUILD": str(folder),
        "QUENCH_SANITIZED": "1",
        "CI": "",  # these builds lack CUDA and MPI on purpose
        "ASAN_OPTIONS": f"{options}:verify_asan_link_order=0",
        "UBSAN_OPTIONS": f"{options}:halt_on_error=1",
        "TSAN_OPTIONS": options,
    }
    try:
        # Some kernels place mappings more randomly than GCC 12's sanitizers can bear.
        fixed = "setarch", os.uname().machine, "-R"
        return builds.succeed(*fixed, *command, cwd=ROOT / "tests", env=env)
    finally:
        found = [path.read_text()[:3000] for path in reports.glob("report.*")]
        assert not found, f"{len(found)} reports in {reports}:\n" + "\n".join(found[:3])


@pytest.fixture(scope="module")
def addresses():
    return build("address", ["test-programs"])


def test_unit_tests_keep_to_their_memory(addresses, tmp_path):
    assert_clean(addresses, tmp_path, "make", "-C", addresses, "check")


@pytest.mark.parametrize("tests", ["cli", "ui"])
def test_the_program_keeps_to_its_memory(addresses, tmp_path, tests):
    assert_clean(addresses, tmp_path, sys.executable, "run.py", tests)


def test_threads_do_not_race(tmp_path):
    folder = build("thread", ["all", "tests/tools/faults.so"])
    printed = assert_clean(folder, tmp_path, sys.executable, "run.py", *THREADED_TESTS)
    assert printed.endswith(" 0 skipped\n"), printed[-2000:]


def test_the_writer_and_a_team_of_cards_do_not_race(tmp_path):
    folder = build("thread", ["all", "tests/tools/quench-sealed"])
    printed = assert_clean(
        folder, tmp_path, sys.executable, "run.py", "--long", "cli/test_writer.py"
    )
    assert printed.endswith(" 0 skipped\n"), printed[-2000:]
