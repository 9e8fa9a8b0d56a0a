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
        self.finish_downloads = threading.Event()
        self.finish_downloads.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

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
        if files is None:
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not name:
            listing = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, json.dumps(listing).encode(), {})
        if self.command == "GET":
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self._answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[: 24 << 20])
                if len(body) > 24 << 20:
                    self.server.finish_downloads.wait()
                    self.wfile.write(body[24 << 20 :])
