"""Fixtures for every Python test. share/doc/testing.md describes them."""

import os

import pytest

import support
from support import needs, newest, published, released, synthetic, tiny, tokens
from support.cards import Cards
from support.program import Quench, tool

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture
def quench(tmp_path):
    """The built program, with a private run database."""
    return Quench(tmp_path / "runs.db")


@pytest.fixture
def unchecked(quench):
    """The same without the serving check, for outputs that no server loads."""
    return Quench(quench.database, tool("quench-unchecked"))


@pytest.fixture
def calibration(tmp_path):
    """calibration(samples, length, seed): the options for GPTQ on that many random tokens."""

    def options(samples=8, length=64, seed=0):
        path = tmp_path / f"calibration-{samples}x{length}-{seed}.jsonl"
        rows = tokens.random_rows(samples, length, seed)
        return ["--method", "gptq", *tokens.options(path, rows)]

    return options


@pytest.fixture(scope="session")
def card_cache(tmp_path_factory):
    """Tests share the record of cards that have passed their check, which takes seconds."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cards(tmp_path, card_cache):
    """cards("8G", "8G", **settings): the environment that gives a process emulated cards."""
    return Cards(tmp_path, card_cache)


@pytest.fixture(scope="session")
def shared():
    """Real texts and configs that cannot ship with the project, so CI may lack them too."""
    if not support.SHARED.is_dir():
        pytest.skip(f"no reference data at {support.SHARED}")
    return support.SHARED


def hub_model(model_id):
    needs.module("huggingface_hub")
    try:
        return support.download(model_id)
    except Exception as error:  # the hub client has no one class for its failures
        return needs.unavailable(f"cannot download {model_id}: {error}")


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2's folder in the hub cache."""
    return hub_model(support.SMOLLM)


@pytest.fixture(scope="session")
def granite():
    """Granite's folder in the hub cache: 2.5 GiB, so for `long` tests only."""
    return hub_model(support.GRANITE)


@pytest.fixture(scope="session")
def smolvlm_snapshot():
    return hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")


def cached_builder(build, tmp_path_factory):
    built = {}

    def get(family="llama", **options):
        key = repr((family, sorted(options.items())))
        if key not in built:
            built[key] = build(tmp_path_factory.mktemp(family) / family, family, **options)
        return built[key]

    return get


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, **options): a folder from support.tiny. Tests share it: read only."""
    return cached_builder(tiny.build, tmp_path_factory)


@pytest.fixture(scope="session")
def any_model(tmp_path_factory, tiny_model):
    """The same for any family, also one that the pinned transformers lacks."""
    builders = dict.fromkeys(tiny.NEWEST, cached_builder(newest.build, tmp_path_factory))
    builders |= dict.fromkeys(released.FAMILIES, cached_builder(released.write, tmp_path_factory))
    return lambda family, **options: builders.get(family, tiny_model)(family, **options)


@pytest.fixture(scope="session")
def published_model(tmp_path_factory):
    """The same from support.published, laid out as its publisher does."""
    return cached_builder(published.build, tmp_path_factory)


@pytest.fixture(scope="session")
def synthetic_model(tmp_path_factory):
    """The same from support.synthetic, which is quicker and needs no torch."""
    return cached_builder(synthetic.write, tmp_path_factory)
