"""`quench collect` against a stand-in for an OpenAI-compatible server that can be made to fail."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import texts

KEY = "sk-not/a-real-key"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def completion(tokens=100, end="stop", **message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": end}
    return 200, {"choices": [choice], "usage": {"total_tokens": tokens}}


def echo(body):
    return completion(content=f"On {body['messages'][-1]['content']}", reasoning="Hm.")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"], None))
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_CONNECT(self):
        self.server.seen.append((self.path, str(self.headers), None))
        self.send(403, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        if answer := self.server.answer(body):  # else the connection just closes
            self.send(*answer)

    def send(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).replace("/", "\\/").encode()
        self.send_response(status)
        for name, value in (("Content-Length", len(data)), *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.answer, self.seen = ["tiny"], echo, []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """quench hangs up on requests that it no longer needs."""

    def hang(self):
        self.closing.wait()

    def bodies(self):
        return [body for _, _, body in self.seen if body]


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def output(tmp_path):
    return tmp_path / "chats.jsonl"


@pytest.fixture
def job(server, output, tmp_path):
    """job(n): the command for the prompts q0, q1 and so on."""

    def command(count=3):
        path = tmp_path / "prompts.txt"
        path.write_text("\ufeff" + "\r\n\r\n".join(f"q{i}" for i in range(count)), encoding="utf-8")
        return ["collect", "--server", server.url, "-o", output, "--prompts", path]

    return command


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def questions(path):
    return sorted(row["messages"][0]["content"] for row in rows(path))


def test_bundled_prompts_until_the_token_count(quench, server, output, synthetic_model, tmp_path):
    together = threading.Barrier(4)

    def answer(body):
        if len(server.bodies()) <= 4:
            together.wait(60)
        return echo(body)

    server.answer = answer
    command = ["collect", "--server", server.url, "-o", output, "--parallel", 4]
    report = quench.json(*command, "--tokens", 2950)
    assert (report["chats"], report["tokens"], report["reasoning_chats"]) == (30, 3000, 30)
    assert not together.broken and len(rows(output)) == 30
    assert any("tools" in row for row in rows(output))
    assert any(len(row["messages"]) > 3 for row in rows(output))
    for row in rows(output):  # every answer is the server's
        for asked, turn in zip(row["messages"], row["messages"][1:], strict=False):
            if turn["role"] == "assistant":
                assert (turn["content"], turn["reasoning_content"]) == (
                    f"On {asked['content']}",
                    "Hm.",
                )
    calib = ["--calib", output, "--chat-format", "chatml", "--samples", 30, "--seq-len", 32]
    run = quench.convert(synthetic_model("llama"), tmp_path / "out", "--method", "gptq", *calib)
    assert run["calibration_tokens"] == 30 * 32

    before = len(server.bodies())
    assert quench.json(*command, "--tokens", 2950)["new_chats"] == 0
    assert len(server.bodies()) <= before + 3  # those that were under way may have come late
    assert quench.json(*command, "--tokens", 3500)["new_chats"] == 5
    assert len({row["prompt_hash"] for row in rows(output)}) == 35


def test_tool_calls_get_the_prompts_results(quench, server, output, tmp_path):
    def call(name):
        function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
        return [{"id": name, "type": "function", "function": function}]

    script = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": call("theirs")},
        {"role": "tool", "tool_call_id": "theirs", "content": "wet"},
        {"role": "assistant", "content": "Not the model's words."},
        {"role": "user", "content": "And tomorrow?"},
        {"role": "user", "content": "Please."},
    ]
    prompts = texts.write_jsonl(tmp_path / "p.jsonl", [{"messages": script, "tools": [WEATHER]}])
    server.answer = lambda body: (
        completion(content="Yes.")
        if body["messages"][-1]["role"] == "tool"
        else completion(content=None, tool_calls=call("ours"), reasoning_content="Look it up.")
    )
    extra = {"temperature": 0.5, "chat_template_kwargs": {"enable_thinking": True}}
    options = ["--prompts", prompts, "--extra-body", json.dumps(extra), "--max-tokens", 300]
    report = quench.json("collect", "--server", f"{server.url}/v1/", "-o", output, *options)
    (row,) = rows(output)
    roles = "system user assistant tool assistant user user assistant"  # no result is left
    assert [turn["role"] for turn in row["messages"]] == roles.split()
    assert row["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    assert (row["messages"][3]["tool_call_id"], row["messages"][3]["content"]) == ("ours", "wet")
    assert row["tools"] == [WEATHER] and row["chat_template_kwargs"] == {"enable_thinking": True}
    assert report["tool_calls"] == 2 and "Not the model" not in json.dumps(server.bodies())
    path, _, last = server.seen[-1]
    assert path == "/v1/chat/completions" and last["messages"][2]["tool_calls"] == call("ours")
    assert last.items() >= {**extra, "model": "tiny", "max_tokens": 300, "tools": [WEATHER]}.items()


def test_prompts_on_lines_of_any_ending(quench, server, output, tmp_path):
    (tmp_path / "p.txt").write_bytes(b"one \r\n\r\ntwo\rthree\n \nfour")
    quench("collect", "--server", server.url, "-o", output, "--prompts", tmp_path / "p.txt")
    asked = sorted(body["messages"][0]["content"] for body in server.bodies())
    assert asked == ["four", "one", "three", "two"]


def test_prompts_in_a_table(quench, server, output, tmp_path):
    (tmp_path / "p.csv").write_text('question,answer\n"one\ntwo",no\nthree,no\nthree,no\n')
    quench("collect", "--server", server.url, "-o", output, "--prompts", tmp_path / "p.csv")
    assert questions(output) == ["one\ntwo", "three"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes(quench, server, output, job, number):
    stuck = threading.Event()
    server.answer = lambda body: (
        echo(body) if "q2" not in str(body) else stuck.set() or server.hang()
    )
    with quench.start(*job(4), "--parallel", 1) as process:
        assert stuck.wait(60)
        assert "another quench" in quench(*job(4), code=2).stderr
        process.send_signal(number)
        assert process.wait(60) == (4 if number == signal.SIGINT else -number)
    with output.open("ab") as file:
        file.write(output.read_bytes()[:70])
    server.answer, server.seen = echo, []
    assert quench.json(*job(4))["new_chats"] == 2 == len(server.bodies())
    assert questions(output) == ["q0", "q1", "q2", "q3"]
    output.write_bytes(output.read_bytes().replace(b"\n", b"\r\n").rstrip())  # as an editor saves
    assert quench.json(*job(5))["new_chats"] == 1 and len(rows(output)) == 5


def test_other_files_and_models_are_left_alone(quench, server, output, job):
    for text in ('{"messages": []}', "notes", '{"text": "a"}\n{"prompt_hash": "', "\0\0"):
        output.write_text(text)
        assert "did not write" in quench(*job(), code=2).stderr and output.read_text() == text
    output.unlink()
    quench(*job())
    server.models = ["other"]
    assert "answers of 'tiny'" in quench(*job(5), code=2).stderr and len(rows(output)) == 3
    server.models = ["a", "tiny"]
    assert "a, tiny; name one with --model" in quench(*job(5), code=2).stderr
    assert quench.json(*job(5), "--model", "tiny")["chats"] == 5


def test_passing_faults_are_tried_again_and_bad_prompts_skipped(quench, server, output, job):
    once = {"q0": None, "q1": (503, b"loading"), "q2": (429, {}, [("Retry-After", 1)])}
    always = {
        "q3": (400, {"error": {"message": "too long"}}),
        "q4": (200, b'{"choices": [{"mess'),
        "q5": completion(content=""),
    }

    def answer(body):
        prompt = body["messages"][0]["content"]
        return once.pop(prompt) if prompt in once else always.get(prompt) or echo(body)

    server.answer = answer
    done = quench(*job(7), "--json")
    assert questions(output) == ["q0", "q1", "q2", "q6"]
    assert done.json["skipped"] == 3 and "3 prompts were skipped" in done.stderr


def test_skipped_prompts_do_not_stop_a_resumed_command(quench, server, job):
    """They were far apart, and now come in a row."""
    server.answer = lambda body: (
        echo(body) if int(body["messages"][0]["content"][1:]) % 2 else (400, {})
    )
    command = [*job(30), "--parallel", 1, "--tokens"]
    assert quench.json(*command, 1200)["skipped"] == 12
    assert quench.json(*command, 1400)["new_chats"] == 2


def test_what_calibration_would_refuse_is_not_saved(quench, server, output, job):
    def call(arguments):
        return [{"id": "a", "function": {"name": "weather", "arguments": arguments}}]

    answers = {
        "q0": completion(tool_calls=call("")),
        "q1": completion(content="I will look.", tool_calls=call('{"city": "Os'), end="length"),
        "q2": completion(tool_calls=call("[1]")),
        "q3": completion(content="x" * 2**20),
    }
    server.answer = lambda body: answers[body["messages"][0]["content"]]
    assert quench.json(*job(4), "--parallel", 1)["skipped"] == 2
    bare, cut = (row["messages"][1] for row in rows(output))
    assert bare["tool_calls"] == call({})
    assert cut == {"role": "assistant", "content": "I will look."}


@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        ((200, {"error": {"message": "no credit"}}), 1, "holds no answer: no credit"),
        ((400, {"message": "no such sampler"}), 1, "in a row were refused.*no such sampler"),
        ((401, {"detail": "who?"}), 2, "wants a key.*QUENCH_API_KEY"),
        ((404, b"<html>"), 2, "check --server"),
        ((200, b"<html>"), 2, "does not answer in JSON"),
        ((200, b" " * (17 << 20)), 1, "over 16 MiB"),
        ("hang", 1, "raise --timeout"),
    ],
    ids=["excuse", "refusals", "key", "path", "page", "endless", "silent"],
)
def test_a_server_that_cannot_answer(quench, server, output, job, answer, code, words):
    server.answer = lambda _: server.hang() if answer == "hang" else answer
    timeout = ["--timeout", 1] if answer == "hang" else []
    assert re.search(words, quench(*job(40), "--parallel", 2, *timeout, code=code).stderr)
    assert not output.exists() and len(server.bodies()) <= 12


def test_the_key_goes_to_that_url_only(quench, server, output, job, tmp_path):
    with Server() as other:
        proxies = dict.fromkeys(("http_proxy", "all_proxy", "ALL_PROXY"), other.url)
        env = {**proxies, "no_proxy": "", "NO_PROXY": "", "OPENAI_API_KEY": "for-another-service"}
        quench(*job(1), env=env)
        assert {key for _, key, _ in server.seen} == {None}

        env["QUENCH_API_KEY"], server.seen = f"{KEY}\n", []
        server.answer = lambda _: completion(content=f"You sent {KEY}.")
        said = [quench(*job(2), env=env)]
        server.answer = lambda _: (401, {"error": {"message": f"{KEY} is wrong"}})
        said.append(quench(*job(), env=env, code=2))
        server.answer = lambda _: (307, {}, [("Location", f"{other.url}/v1/{KEY}")])
        said.append(quench(*job(), env=env, code=2))
        assert {key for _, key, _ in server.seen} == {f"Bearer {KEY}"}
        assert other.url in said[-1].stderr and not other.seen
    assert len(rows(output)) == 2
    written = [path.read_text(errors="replace") for path in tmp_path.iterdir()]
    assert not any("a-real-key" in text for text in written + [s.stdout + s.stderr for s in said])

    server.answer = echo
    quench(*job(), "--api-key-env", "MINE", env={"MINE": "other"})
    assert server.seen[-1][1] == "Bearer other"


@pytest.mark.long
def test_a_proxy_is_only_asked_for_a_tunnel(quench, server, output):
    address = server.url.removeprefix("http://")
    with Server() as proxy:
        env = {"https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": "", "QUENCH_API_KEY": KEY}
        quench("collect", "--server", f"https://{address}", "-o", output, env=env, code=1)
        assert {target for target, _, _ in proxy.seen} == {address}
        assert KEY not in str(proxy.seen) and not server.seen


def test_bad_options(quench, server, output, job, tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1]}\n')
    address = server.url.removeprefix("http://")
    for options, words in (
        (["--server", address], "http://"),
        (["--server", f"http://me:{KEY}@{address}"], "QUENCH_API_KEY"),
        (["--api-key-env", KEY], "not set"),
        (["--api-key-env", "TWO_LINES"], "one word"),
        (["--extra-body", "{temperature: 1}"], "JSON object"),
        (["--extra-body", '{"stream": true}'], "stream"),
        (["--prompts", tmp_path / "ids.jsonl"], "no prompt"),
        (["-o", "/dev/null", "--model", "tiny"], "no plain file"),
    ):
        error = quench(*job(), *options, code=2, env={"TWO_LINES": "a\r\nHost: b"}).stderr
        assert words in error and KEY not in error
    assert not server.seen and not output.exists()
