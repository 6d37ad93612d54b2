"""A small stand-in for the hub on localhost, with a second server as its storage."""

import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

ID, DATA_ID, COMMIT = "owner/model", "owner/data", "c" * 40
SHARD = "model-00002-of-00002.safetensors"
LARGE = (".safetensors", ".parquet", ".gz")


def tag_of(name, content):
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As on the hub, large files are redirected to a storage server."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, at_storage = self.server.hub, self.server is self.server.hub.storage
        name = unquote(self.path).rpartition(f"{COMMIT}/")[2]
        hub.requests.append((at_storage, self.command, name, self.headers))
        if hub.status:
            return self.answer(hub.status, headers=hub.headers)
        if hub.busy.get(self.command + name):
            return self.answer(hub.busy[self.command + name].pop(), headers=hub.headers)
        if self.path == f"/api/models/{ID}/revision/{quote(hub.revision, safe='')}":
            return self.describe(hub.commit, hub.files)
        if hub.page and f"/tree/{COMMIT}?recursive=true" in name:
            return self.list_files(hub, int(name.partition("&cursor=")[2] or 0))
        if name.startswith(f"/api/datasets/{DATA_ID}/revision/"):
            commit = name.rpartition("/")[2].replace("main", hub.commit)
            return self.describe(commit, hub.files if commit == COMMIT else ["newer.jsonl"])
        if name not in hub.files:
            return self.answer(404)
        content = hub.files[name]
        tag = f'"{hub.tags.get(name) or tag_of(name, content)}"'
        if at_storage or not name.endswith(LARGE):
            return self.send_file(hub, name, content, '"elsewhere"' if at_storage else f"W/{tag}")
        location = f"http://127.0.0.1:{hub.storage.server_port}/{COMMIT}/{quote(name)}"
        linked = {"Location": location, "X-Linked-Etag": tag, "X-Linked-Size": len(content)}
        return self.answer(302, headers=linked)

    def describe(self, commit, files):
        siblings = [{"rfilename": name} for name in files][: self.server.hub.page]
        description = {"sha": commit, "cardData": self.server.hub.card, "siblings": siblings}
        self.answer(200, json.dumps(description).encode())

    def list_files(self, hub, first):
        names, end = sorted(hub.files), first + hub.page
        entries = [{"type": "file", "path": name} for name in names[first:end]]
        more = f"{hub.env['HF_ENDPOINT']}{self.path.partition('&')[0]}&cursor={end}"
        link = {"Link": f'<{more}>; rel="next"'} if end < len(names) else {}
        self.answer(200, json.dumps([{"type": "directory", "path": "x"}, *entries]).encode(), link)

    def send_file(self, hub, name, content, tag):
        headers, status = {"ETag": tag}, 200
        if hub.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        hub.sent += len(content) * (self.command == "GET")
        cut = hub.cut_after if name == SHARD else None
        self.answer(status, content, headers, cut)
        if cut is not None and hub.stall:
            hub.closing.wait(60)


class Hub:
    def __init__(self, quench, folder, home):
        self.quench, self.folder, self.home = quench, folder, home
        self.publish()
        self.requests, self.tags, self.commit = [], {}, COMMIT
        self.status, self.cut_after, self.ranges, self.stall = None, None, True, False
        self.card, self.sent, self.revision = None, 0, "main"
        self.busy, self.headers = {}, {"Retry-After": 0}  # statuses to answer first; their headers
        self.page = None  # files in a page of the tree, and in the description; None for no tree
        self.closing = threading.Event()
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in "ab")
        self.cache = home / "hub" / "models--owner--model"
        self.snapshot = self.cache / "snapshots" / COMMIT
        unset = ["HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"]
        unset += ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_OFFLINE"]
        self.env = {
            **dict.fromkeys(unset, ""),
            "HF_HOME": str(home),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.front.server_port}",
            "no_proxy": "127.0.0.1",
        }

    def publish(self):
        self.files = {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def inspect(self, *options, code=0, **env):
        return self.quench.json("inspect", ID, *options, code=code, env={**self.env, **env})

    def cached(self):
        files = (path for path in self.snapshot.rglob("*") if path.is_file())
        return {str(path.relative_to(self.snapshot)): path.read_bytes() for path in files}

    def shard_ranges(self):
        return [h["Range"] for stored, _, name, h in self.requests if stored and name == SHARD]

    @property
    def partial(self):
        return self.cache / "blobs" / f"{tag_of(SHARD, self.files[SHARD])}.incomplete"


@contextmanager
def serving(hub):
    with ExitStack() as stack:
        for server in (hub.front, hub.storage):
            server.hub = hub
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
        yield hub
        hub.closing.set()
