"""The load generator as a function, and a scripted stand-in for other people's servers."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from ledgerserve.bench.cli import main


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """bench(url, flags) runs it in this process. `flags` is split at spaces; further arguments are not."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("COLUMNS", "120")
    output = tmp_path / "results.jsonl"

    def bench(url, flags="", *more):
        output.unlink(missing_ok=True)
        status = main(["--base-url", url, "--output-file", str(output), *flags.split(), *map(str, more)])
        results = [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, results=results, result=results and results[-1], out=out, err=err)

    return bench


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.whole(*((200, page) if page else (404, {"error": "no such route"})))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        self.arrived_s = time.monotonic()
        self.server.requests.append(self)
        self.server.answer(self)

    def whole(self, status, body):
        data = json.dumps(body).encode()
        self._head(status, "application/json", "Content-Length", len(data))
        self.wfile.write(data)

    def stream(self, *steps, cut=False):
        """A float waits, bytes go as they are, a string is a chunk of text and a dict an event. `cut` hangs up."""
        self._head(200, "text/event-stream", "Transfer-Encoding", "chunked")
        for step in steps:
            if isinstance(step, float):
                time.sleep(step)
                continue
            event = {"choices": [{"text": step}]} if isinstance(step, str) else step
            data = event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if not cut:
            self.wfile.write(b"0\r\n\r\n")

    def _head(self, status, content_type, name, value):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Connection", "close")
        self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def foreign():
    """Has only OpenAI's routes. Set `answer` to a function of the request; `requests` holds those that came."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(64)
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        # No hub takes a name with spaces, so its tokenizer is never looked for there.
        server.pages = {"/v1/models": {"data": [{"id": "a foreign model"}]}}
        server.answer = lambda request: request.stream(" time", " year", b"data: [DONE]\n\n")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
