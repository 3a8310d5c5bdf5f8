"""A web server on loopback that has a picture, and the ways in which fetching one goes wrong."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def web_server(picture):
    """Its `url` names it `localhost`, and /away redirects to it by its address. It notes the paths in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            path, _, query = self.path.partition("?")
            elsewhere = f"http://127.0.0.1:{server.server_port}/secret"
            moves = {"/moved": f"/cat?{query}", "/loop": "/loop", "/away": elsewhere, "/file": "file:///cat"}
            self.send_response(302 if path in moves else 404 if path == "/missing" else 200)
            if path in moves:
                self.send_header("Location", moves[path])
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write({"/cat": picture, "/large": bytes(2**20 + 1)}.get(path, b""))
                while path == "/trickle" and not closing.wait(0.02):
                    self.wfile.write(b"x")

        def log_message(self, *_):
            pass

    closing = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            closing.set()
            server.shutdown()
