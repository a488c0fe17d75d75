"""A loopback server that answers as an OpenAI-compatible one does."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fairbench.models.llm import KEY_VARIABLE, ChatOptions, LazyChat

KEY = "made-up-key-for-this-test"


def completion(text, *tokens, finish="stop", **message):
    """Each of `tokens` maps rival tokens to probabilities, the chosen one first."""
    entries = [[{"token": t, "logprob": math.log(p)} for t, p in top.items()] for top in tokens]
    logprobs = {"content": [{**top[0], "top_logprobs": top} for top in entries]} if tokens else None
    choice = {"message": {"content": text, **message}, "logprobs": logprobs}
    return 200, {}, {"choices": [{**choice, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({"path": self.path, "key": self.headers["Authorization"], **body})
        self.server.seen[-1]["headers"] = str(self.headers)
        status, headers, answer = self.server.answer(body)
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *unused):
        pass


@pytest.fixture(name="serve")
def serve_fixture(monkeypatch):
    """Start a loopback server that gives the answers in turn, the last one for ever."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    servers = []

    def start(*answers, **options):
        def answer(body):
            chosen = answers[min(len(server.seen), len(answers)) - 1]
            return chosen(body) if callable(chosen) else chosen

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.seen, server.answer = [], answer
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        return LazyChat(ChatOptions("served", url=url, **options)), server.seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
