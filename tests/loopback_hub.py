"""A model hub on loopback that serves folders, with a cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(/api/models)?/[^/]+/([^/?]+)(?:/(\w+)/[^/?]+/?([^?]*))?"
        api, repository, action, name = re.match(route, self.path).groups()
        folder = self.server.root / repository
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        if api:
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            return self.reply(200, json.dumps(tree if action == "tree" else info).encode(), {})
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        body = (folder / name).read_bytes()
        return self.reply(200, body, {"ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(root, cache, monkeypatch):
    """Serve each folder of `root` as someone/FOLDER, and under any other owner's name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, url = root, f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
