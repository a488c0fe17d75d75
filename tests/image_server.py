"""A loopback OpenAI-compatible images API."""

import base64
import io
import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def noise(*seed):
    data = io.BytesIO()
    Image.frombytes("RGB", (32, 32), random.Random(repr(seed)).randbytes(3072)).save(data, "PNG")
    return data.getvalue()


def image(content, **more):
    return 200, {"data": [{"b64_json": base64.b64encode(content).decode(), **more}]}


def error(status, code, message="no", **headers):
    return status, {"error": {"code": code, "message": message}}, headers


def seeded(body):
    return image(noise(body["prompt"], body["seed"]))


@contextmanager
def serving(answer=seeded):
    """`answer` takes a request's body. `seen` has the bodies, and `keys` each method's header."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(body)
            status, reply, *headers = server.answer(body)
            self.send(status, json.dumps(reply).encode(), "application/json", *headers)

        def do_GET(self):
            self.send(200, noise(self.path), "image/png")

        def send(self, status, content, kind, headers=()):
            server.keys.setdefault(self.command, set()).add(self.headers["Authorization"])
            self.send_response(status)
            for name, value in {
                "Content-Type": kind,
                "Content-Length": len(content),
                **dict(headers),
            }.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.keys, server.answer = [], {}, answer
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
