"""`quench collect` against llama.cpp's own server, on loopback."""

import json
import socket
import subprocess
import time

import pytest

from support import llama_cpp

KEY = "a-key-for-this-test"


@pytest.mark.long
def test_answers_and_their_token_count(quench, smollm, tmp_path):
    model, output = tmp_path / "model.gguf", tmp_path / "chats.jsonl"
    quench.convert(smollm, model, "--format", "gguf", "--method", "rtn", "--scheme", "Q8_0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "prompts.txt").write_text("What is the capital of France?\nName a colour.\n")
    job = ["collect", "--server", f"http://127.0.0.1:{port}", "-o", output, "--max-tokens", 12]
    job += ["--prompts", tmp_path / "prompts.txt", "--extra-body", '{"temperature": 0}']
    command = [llama_cpp.program("llama-server"), "-m", model, "--host", "127.0.0.1"]
    command += ["--port", port, "--api-key", KEY, "-c", 512, "-np", 2, "-t", 1, "--no-warmup"]
    with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 300
            while "cannot reach" in (refusal := quench(*job, code=None).stderr):
                assert server.poll() is None and time.monotonic() < deadline
            assert "wants a key" in refusal
            report = quench.json(*job, env={"QUENCH_API_KEY": KEY})
        finally:
            server.kill()
    chats = [json.loads(line)["messages"] for line in output.read_text().splitlines()]
    assert (
        "Paris"
        in {asked["content"]: answer["content"] for asked, answer in chats}[
            "What is the capital of France?"
        ]
    )
    # The template also closes an answer that was cut short, and adds a newline.
    tokens = sum(map(len, quench.json("tokenize", smollm, output)))
    assert report["chats"] == 2 and 0 <= tokens - report["tokens"] <= 4
