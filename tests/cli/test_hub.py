"""Hub ids, against a small stand-in for the hub on localhost."""

import json
import socket
import time

import pytest

from support import checkpoint, needs, synthetic
from support.hub import COMMIT, ID, SHARD, Hub, serving, tag_of

WEIGHTS = ["--stats", "lm_head"]  # makes inspect fetch everything


@pytest.fixture
def hub(quench, tmp_path):
    model = synthetic.write(tmp_path / "model", shards=2)
    with serving(Hub(quench, model, tmp_path / "home")) as hub:
        yield hub


@pytest.fixture
def dead_endpoint():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_inspecting_fetches_only_the_config(quench, hub):
    report = hub.inspect()
    assert (report["source"], report["has_weights"]) == (ID, False)
    assert report["parameters"] == quench.json("inspect", hub.folder)["parameters"]
    assert list(hub.cached()) == ["config.json"]


def test_the_python_client_reads_our_cache(hub):
    client = needs.module("huggingface_hub")
    hub.files["additional_chat_templates/tool use.jinja"] = b"{{ tools }}"
    hub.files["empty.txt"] = b""
    hub.files["1_Pooling/config.json"] = b"{ }"
    wanted = dict(hub.files)
    hub.files |= {"pytorch_model.bin": b"x", "onnx/config.json": b"{}", "other.safetensors": b"x"}
    assert hub.inspect(*WEIGHTS)["has_weights"]
    assert hub.cached() == wanted
    found = client.snapshot_download(ID, cache_dir=hub.home / "hub", local_files_only=True)
    assert found == str(hub.snapshot)
    scan = client.scan_cache_dir(hub.home / "hub")
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, wanted.values()))


def test_a_cached_model_needs_no_network(hub, dead_endpoint):
    expected = hub.inspect(*WEIGHTS)
    hub.requests.clear()
    assert hub.inspect(*WEIGHTS) == expected
    assert hub.inspect(*WEIGHTS, HF_HOME="/absent", HF_HUB_CACHE=hub.cache.parent) == expected
    assert not hub.requests
    (hub.cache / ".quench" / COMMIT / "files.json").unlink()  # as another client leaves the cache
    assert hub.inspect(*WEIGHTS, HF_ENDPOINT=dead_endpoint) == expected


def test_offline_mode_asks_nothing(hub):
    assert "HF_HUB_OFFLINE" in hub.inspect(code=2, HF_HUB_OFFLINE="1")["error"]
    assert not hub.requests


def test_an_unreachable_hub(hub, dead_endpoint):
    message = hub.inspect(code=1, HF_ENDPOINT=dead_endpoint)["error"]
    assert "cannot be reached" in message and dead_endpoint in message


@pytest.mark.parametrize(
    ("status", "code", "word"),
    [(401, 2, "HF_TOKEN"), (403, 2, "terms"), (404, 2, "spelling"), (503, 1, "later")],
)
def test_refusals(hub, status, code, word):
    hub.status = status
    message = hub.inspect(code=code)["error"]
    assert str(status) in message and word in message and ID in message
    assert not hub.home.exists()


@pytest.mark.parametrize("token", ["", "key"])
def test_a_gated_model_is_named_as_such(hub, token):
    hub.status, hub.headers = 403 if token else 401, {"X-Error-Code": "GatedRepo"}
    message = hub.inspect(code=2, HF_TOKEN=token)["error"]
    assert "is a gated model" in message and ("set HF_TOKEN" in message) != bool(token)


def test_a_busy_hub_is_asked_five_more_times(hub):
    requests = [f"GET/api/models/{ID}/revision/main", "HEADconfig.json", "GET" + SHARD]
    hub.busy = {request: [429, 503, 429, 502, 503] for request in requests}
    hub.inspect(*WEIGHTS)
    assert hub.cached() == hub.files and not any(hub.busy.values())


@pytest.mark.parametrize(
    "headers", [{}, {"Retry-After": 1}, {"RateLimit": '"api";r=0;t=0', "Retry-After": 0}]
)
def test_a_busy_hub_is_waited_for(hub, headers):
    hub.busy, hub.headers = {"HEADconfig.json": [429]}, headers
    start = time.monotonic()
    hub.inspect()
    assert time.monotonic() - start >= 1


def test_a_busy_hub_is_not_waited_for_if_the_cache_will_do(hub):
    hub.inspect(*WEIGHTS)
    (hub.cache / ".quench" / COMMIT / "files.json").unlink()
    hub.requests.clear()
    hub.status = 503
    assert hub.inspect(*WEIGHTS)["has_weights"] and len(hub.requests) == 1


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", COMMIT])
def test_a_revision(quench, hub, revision):
    hub.revision, command = revision, ["inspect", f"{ID}@{revision}", *WEIGHTS]
    report = quench.json(*command, env=hub.env)
    assert quench.json(*command, env=hub.env | {"HF_HUB_OFFLINE": "1"}) == report
    options = {"revision": revision, "cache_dir": hub.home / "hub", "local_files_only": True}
    assert needs.module("huggingface_hub").snapshot_download(ID, **options) == str(hub.snapshot)
    assert not (hub.cache / "refs" / "main").exists()
    assert "at revision v2" in quench.json("inspect", f"{ID}@v2", code=2, env=hub.env)["error"]
    assert "hub id" in quench.json("inspect", f"{ID}@../x", code=2, env=hub.env)["error"]


def test_a_long_listing_is_read_page_by_page(hub):
    hub.page = 2
    hub.inspect(*WEIGHTS)
    assert hub.cached() == hub.files and len(hub.files) > 2 * hub.page


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, source):
    hub.home.mkdir()
    (hub.home / "token").write_text("from-file\n")
    hub.inspect(*WEIGHTS, HF_TOKEN="from-variable" if source == "variable" else "")
    sent = {(at_storage, headers["Authorization"]) for at_storage, _, _, headers in hub.requests}
    assert sent == {(False, f"Bearer from-{source}"), (True, None)}


def test_a_broken_connection_is_resumed(hub):
    hub.cut_after = 100_000
    hub.inspect(*WEIGHTS)
    assert hub.cached() == hub.files
    size = len(hub.files[SHARD])
    assert hub.shard_ranges() == [f"bytes={at}-{size - 1}" for at in range(0, size, 100_000)]


def test_an_interrupted_download_goes_on_next_time(quench, hub, tmp_path):
    hub.cut_after, hub.stall = 100_000, True
    with quench.start("run", ID, "-o", tmp_path / "out", "--method", "rtn", env=hub.env) as process:
        deadline = time.monotonic() + 30
        while not (hub.partial.exists() and hub.partial.stat().st_size == hub.cut_after):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.01)
        process.terminate()
        assert process.wait(30) == 4
    assert SHARD not in hub.cached()
    assert not hub.inspect()["has_weights"]
    hub.cut_after = None
    hub.inspect(*WEIGHTS)
    assert hub.shard_ranges()[-1].startswith("bytes=100000-")
    assert hub.cached() == hub.files


@pytest.mark.parametrize("trouble", ["damaged", "too long", "no ranges"])
def test_a_useless_partial_file_is_replaced(hub, trouble):
    hub.partial.parent.mkdir(parents=True)
    hub.partial.write_bytes(b"?" * (len(hub.files[SHARD]) + 1 if trouble == "too long" else 999))
    hub.ranges = trouble != "no ranges"
    hub.inspect(*WEIGHTS)
    assert hub.cached() == hub.files


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json"])
def test_a_wrong_checksum_is_never_cached(hub, name):
    hub.tags[name] = tag_of(name, b"other")
    message = hub.inspect(*WEIGHTS, code=1)["error"]
    assert name in message and "checksum" in message
    assert name not in hub.cached()


def test_a_download_that_makes_no_progress_gives_up(hub):
    hub.cut_after = 0
    assert SHARD in hub.inspect(*WEIGHTS, code=1)["error"]


@pytest.mark.parametrize("field", ["file", "shard", "tag", "commit"])
def test_names_from_the_server_stay_in_the_cache(hub, tmp_path, field):
    if field == "file":
        hub.files["additional_chat_templates/../../../../escaped.jinja"] = b"x"
    elif field == "shard":
        index = {"weight_map": {"x": "../../../escaped"}}
        hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
        hub.files["../../../escaped"] = b"x"
    elif field == "tag":
        hub.tags["config.json"] = "../../escaped"
    else:
        hub.commit = "../../escaped"
    hub.inspect(*WEIGHTS, code={"file": 0, "shard": 2}.get(field, 1))
    assert not list(tmp_path.rglob("escaped*"))
    assert not [name for _, _, name, _ in hub.requests if "escaped" in name]


def test_no_weights_are_fetched_for_a_model_that_is_refused(hub):
    checkpoint.edit_config(hub.folder, quantization_config={"quant_method": "bitsandbytes"})
    hub.publish()
    assert "bitsandbytes" in hub.inspect(*WEIGHTS, code=2)["error"]
    assert list(hub.cached()) == ["config.json"]


def test_a_model_without_safetensors(hub):
    hub.files = {"config.json": hub.files["config.json"], "pytorch_model.bin": b"x"}
    assert "safetensors" in hub.inspect(*WEIGHTS, code=2)["error"]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_unknown_architecture_is_read_from_its_headers(quench, hub, ranges):
    checkpoint.edit_config(hub.folder, model_type="novel")
    hub.publish()
    hub.ranges = ranges
    local = quench.json("inspect", hub.folder, "--tensors")
    expected = {**local, "source": ID, "has_weights": False}
    assert hub.inspect("--tensors") == expected
    assert hub.inspect("--tensors", HF_HUB_OFFLINE="1") == expected
    assert sum(path.stat().st_size for path in hub.cache.rglob("*") if path.is_file()) < 20_000
