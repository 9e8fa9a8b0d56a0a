"""`llama-server` on loopback, with parallel slots and its prompt cache."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.peers.server_build import built_server

_START_SECONDS = 120


class Server:
    def __init__(self, model: Path, threads: int, slots: int, length: int, flags: str) -> None:
        """`length` is the room of each slot."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = f"--host 127.0.0.1 --port {port} -t {threads} -np {slots} -c {slots * length} {flags}"
        self._slots, self._slot_count = tempfile.TemporaryDirectory(), slots
        command = [
            str(built_server()),
            "-m",
            str(model),
            "--log-disable",
            "--slot-save-path",
            self._slots.name,
        ]
        self._process = subprocess.Popen([*command, *options.split()], stderr=subprocess.DEVNULL)
        self.base_url = f"http://127.0.0.1:{port}/v1"
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"llama-server did not start with {options}")
            time.sleep(0.05)

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._slots.cleanup()

    def complete(self, prompts: list[list[int]], tokens: int, **options: Any) -> list[dict[str, Any]]:
        """In one request, so that all share batches. There is an answer for each prompt, times `n_cmpl`."""
        body = {"prompt": prompts, "n_predict": tokens, "cache_prompt": True, "return_tokens": True}
        body |= {"response_fields": ["tokens", "completion_probabilities"], **options}
        answer = self._post("/completion", body)
        return answer if isinstance(answer, list) else [answer]

    def fork(self, parents: list[int]) -> None:
        """Makes as many slots hold each parent's KV as it is listed. The copies go through a file, to other slots.

        The copies that `n_cmpl` makes are quicker, but they are cleared when their request ends.
        """
        others = [slot for slot in range(self._slot_count) if slot not in parents]
        for parent, count in Counter(parents).items():
            if count > 1:
                self._post(f"/slots/{parent}?action=save", {"filename": "slot"})
            for _ in range(count - 1):
                self._post(f"/slots/{others.pop(0)}?action=restore", {"filename": "slot"})

    def erase_slots(self) -> None:
        for slot in range(self._slot_count):
            self._post(f"/slots/{slot}?action=erase", {})

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        self._connection.request("POST", path, json.dumps(body))
        response = self._connection.getresponse()
        answer = json.load(response)
        self._connection.close()  # or the server would, between two laps
        if response.status != 200:
            raise RuntimeError(f"llama-server refused a request: {answer}")
        return answer

    def _is_ready(self) -> bool:
        status = None
        with suppress(ConnectionError):
            self._connection.request("GET", "/health")
            status = self._connection.getresponse().status
        self._connection.close()
        return status == 200
