"""Just enough of Hugging Face's API, on loopback, to serve files from a dict."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloads = []
        self.offsets = []  # at which each download began
        self.gated = {}  # a repository's one good token
        self.status = None  # of every answer, if set
        self.drop_at = None  # the next download loses its connection at this byte
        self.damage = False
        self.ignore_ranges = False
        self.claimed_size = None
        self.finish_downloads = threading.Event()
        self.finish_downloads.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.finish_downloads.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        repository, _, name = (
            self.path.split("?")[0].removeprefix("/api/models")[1:].partition("/resolve/main/")
        )
        files = self.server.repositories.get(repository)
        hub = self.server
        if hub.status:
            return self._answer(hub.status, b"{}", {})
        if files is None:
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not name:
            listing = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, json.dumps(listing).encode(), {})
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repository]}":
            return self._answer(
                403 if self.headers["Authorization"] else 401, b"{}", {"X-Error-Code": "GatedRepo"}
            )
        return self._file(name, files[name])

    do_HEAD = do_GET

    def _file(self, name, data):
        hub = self.server
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._answer(200, data, headers | {"X-Linked-Size": hub.claimed_size or len(data)})
        start = 0 if hub.ignore_ranges else int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.downloads.append(name)
        hub.offsets.append(start)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[start:-1] + bytes([data[-1] ^ 1]) if hub.damage else data[start:]
        end, hub.drop_at = hub.drop_at and hub.drop_at - start, None
        return self._answer(206 if start else 200, body, headers, end)

    def _answer(self, status, body, headers, end=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        body = body[:end]
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[: 24 << 20])
                if len(body) > 24 << 20:
                    self.server.finish_downloads.wait()
                    self.wfile.write(body[24 << 20 :])
