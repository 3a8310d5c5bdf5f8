"""A hub on loopback with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME, COMMIT = "owner/model", "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if NAME not in path:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            data = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            data = json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            data = files[name := path.split("/", 5)[5]]
            if "Range" in self.headers:
                return self.reply(206, data[: int(self.headers["Range"].partition("-")[2]) + 1], {})
            self.server.downloaded += [name] * (self.command == "GET")
        return self.reply(200, data, {"ETag": _oid(data), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def local_hub(monkeypatch):
    """Set its `files` to bytes by name. `downloaded` lists those that were sent whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        url, hub.files, hub.downloaded = f"http://127.0.0.1:{hub.server_port}", {}, []
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
