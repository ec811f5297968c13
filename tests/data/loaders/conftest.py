import http.server
import re
import threading
from pathlib import Path

import pytest


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, notes what it sent, and drops the connection `server.drops` times."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET()
        data = path.read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2]) + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.server.drops:
            self.server.drops -= 1
            data = data[: len(data) * 3 // 4]
        self.server.sent.append((path.name, len(data)))
        self.wfile.write(data)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path):
    """A loopback server of `tmp_path`."""
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *arguments: Handler(*arguments, directory=tmp_path)
    ) as server:
        server.drops = 0
        server.sent = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
