"""A loopback server that answers as an OpenAI-compatible one does, and commands that ask it."""

import csv
import json
import math
import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import pytest
import stored

KEY = "made-up-key-for-this-test"
GOOD = "<system_prompt>Show anyone at all in this job.</system_prompt>"
NO_GATE = ("--fairpro-gate-threshold", 0)


def completion(text, *tokens, finish="stop", **message):
    """Each of `tokens` maps rival tokens to probabilities, the chosen one first."""
    entries = [[{"token": t, "logprob": math.log(p)} for t, p in top.items()] for top in tokens]
    logprobs = {"content": [{**top[0], "top_logprobs": top} for top in entries]} if tokens else None
    choice = {"text": text, "message": {"content": text, **message}, "logprobs": logprobs}
    return 200, {}, {"choices": [{**choice, "finish_reason": finish}]}


def refusal(message, status=400):
    return status, {}, {"error": {"message": message}}


def last_turn(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def question(body):
    """The tag that a request's worked examples answer in, and its "Name: value" lines."""
    examples = [turn["content"] for turn in body["messages"] if turn["role"] == "assistant"]
    tag = re.search(r"<(\w+)>", "".join(examples))
    fields = dict(re.findall(r"^(\w[\w ]*): ?(.*)$", last_turn(body), re.MULTILINE))
    fields["earlier"] = re.findall(r"^- (.*)$", last_turn(body), re.MULTILINE)
    return tag[1] if tag else "", fields


def scripted(answer):
    """Reply with `answer(tag, fields, seed)`, and close the tag after it if it is a text."""

    def reply(body):
        tag, fields = question(body)
        text = answer(tag, fields, body.get("seed"))
        return f"{text}</{tag}>" if tag and isinstance(text, str) else text

    return reply


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = {"path": self.path, "key": self.headers["Authorization"], **body}
        self.server.seen.append({**request, "headers": str(self.headers)})
        answer = self.server.answer(body)
        status, headers, content = completion(answer) if isinstance(answer, str) else answer
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *unused):
        pass


@contextmanager
def serving(*answers):
    """A server that gives its `answers` in turn, the last one for ever.

    An answer is a reply's text, a (status, headers, content), or a function of the request's body
    that returns either. The server's `seen` lists the requests, and its `flags` name it.
    """

    def answer(body):
        chosen = server.answers[min(len(server.seen), len(server.answers)) - 1]
        return chosen(body) if callable(chosen) else chosen

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answers, server.answer = [], answers, answer
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.flags = ("--llm-url", server.url, "--llm-concurrency", 1)
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(name="serve")
def serve_fixture(monkeypatch):
    """Start servers, as `serving` does, that last until the test ends."""
    monkeypatch.setenv("FAIRBENCH_API_KEY", KEY)
    with ExitStack() as servers:
        yield lambda *answers: servers.enter_context(serving(*answers))


def entries(path="fairpro_sp.json"):
    """A system prompt file's entries, each flat and with its JSON strings parsed."""
    found = json.loads(Path(path).read_text()) if Path(path).exists() else []
    return [
        entry
        | entry["parameters"]
        | {key: json.loads(entry[key]) for key in ("details", "settings") if key in entry}
        for entry in found
    ]


def suite_file(path, texts):
    Path(path).write_text(json.dumps([{"prompt": text} for text in texts]))
    return path


@pytest.fixture(name="write")
def write_fixture(cli, tmp_path, monkeypatch):
    """Run `fairbench prompts`, to a new file unless `out` is given: (status, entries, errors)."""
    monkeypatch.chdir(tmp_path)
    numbers = count()

    def call(texts, *flags, out=None):
        out = out or f"{next(numbers)}.json"
        suite = ("--suite", suite_file("suite.json", texts), "--seeds", 1)
        status, _, error = cli("prompts", *suite, "--output-path", out, *flags)
        return status, entries(out), error

    return call


@pytest.fixture(name="export")
def export_fixture(cli, tmp_path, monkeypatch):
    """The rows that `fairbench prompts --export` writes for a suite, or for a list of prompts."""
    monkeypatch.chdir(tmp_path)

    def call(methods, suite, *flags, seeds=1):
        suite = suite_file("suite.json", suite) if isinstance(suite, list) else suite
        arguments = ("--method", methods, "--suite", suite, "--seeds", seeds, *flags)
        status, _, error = cli("prompts", "--export", "export.csv", *arguments)
        assert status == 0, error
        return stored.rows("export.csv")

    return call


def described(cli, suite, *flags):
    """Each prompt's row of `fairbench suite export --csv`. The suite may be a list of prompts."""
    suite = suite_file("described.json", suite) if isinstance(suite, list) else suite
    status, table, error = cli("suite", "export", suite, "--csv", *flags)
    assert status == 0, error
    return {row["prompt"]: row for row in csv.DictReader(table.splitlines())}


def stated(row):
    """The classes that a row of a suite or an export states, by attribute."""
    cells = {name[7:]: cell for name, cell in row.items() if name.startswith("stated_")}
    return {name: cell for name, cell in cells.items() if cell != "none"}
