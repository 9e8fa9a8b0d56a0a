"""Just enough of Hugging Face's API, on loopback, to serve files from a dict."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # A key such as "owner/repo@branch" holds another revision.
        self.cards = {}  # what the hub knows of a repository, such as its downloads
        self.sizes = {}  # by a file's name: the size that a listing claims
        self.lists_sizes = True  # A mirror may not.
        self.peeked = 0  # bytes that were sent for ranges with an end, which are no downloads
        self.asked = threading.Event()
        self.answer = threading.Event()  # Every request waits for this.
        self.answer.set()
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
        self.answer.set()
        self.finish_downloads.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.asked.set()
        hub.answer.wait()
        if hub.status:
            return self._answer(hub.status, b"{}", {})
        if url.path == "/api/models":
            return self._search(parse_qs(url.query))
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+))?/?(.*)", url.path
        )
        repository, revision, name = (unquote(part or "") for part in route.groups())
        if repository not in hub.repositories:
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        main = revision in ("", "main", COMMIT)
        self.commit = COMMIT if main else hashlib.sha1(revision.encode()).hexdigest()
        if (files := hub.repositories.get(repository if main else f"{repository}@{revision}")) is None:
            return self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if not name:
            siblings = [{"rfilename": name} for name in files]
            for each in siblings if "blobs" in url.query and hub.lists_sizes else ():
                each["size"] = hub.sizes.get(each["rfilename"], len(files[each["rfilename"]]))
            listing = self._card(repository) | {"sha": self.commit, "siblings": siblings}
            return self._answer(200, json.dumps(listing).encode(), {})
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repository]}":
            return self._answer(
                403 if self.headers["Authorization"] else 401, b"{}", {"X-Error-Code": "GatedRepo"}
            )
        return self._file(name, files[name])

    do_HEAD = do_GET

    def _card(self, repository):
        hub = self.server
        tags = sorted(
            {name.rsplit(".")[-1] for name in hub.repositories[repository]} & {"gguf", "safetensors"}
        )
        card = {"id": repository, "tags": tags, "downloads": 0, "gated": repository in hub.gated and "manual"}
        return card | hub.cards.get(repository, {})

    def _search(self, query):
        words = query["search"][0].lower().split()
        names = [name for name in self.server.repositories if "@" not in name]
        cards = [self._card(name) for name in names if all(word in name.lower() for word in words)]
        cards.sort(key=lambda card: -card[query["sort"][0]])
        asked = [{key: card[key] for key in ("id", *query["expand"]) if key in card} for card in cards]
        return self._answer(200, json.dumps(asked[: int(query["limit"][0])]).encode(), {})

    def _file(self, name, data):
        hub = self.server
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._answer(200, data, headers | {"X-Linked-Size": hub.claimed_size or len(data)})
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        start = 0 if hub.ignore_ranges else int(first)
        if last and start >= len(data):
            return self._answer(416, b"", {})
        if last:
            body = data if hub.ignore_ranges else data[start : int(last) + 1]
            hub.peeked += len(body)
            return self._answer(200 if hub.ignore_ranges else 206, body, headers)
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
        body = body[:end]
        with suppress(OSError):
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: 24 << 20])
                if len(body) > 24 << 20:
                    self.server.finish_downloads.wait()
                    self.wfile.write(body[24 << 20 :])
