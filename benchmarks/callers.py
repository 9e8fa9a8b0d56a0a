"""Clients of the endpoint for the trials. They send requests of every kind, and judge each answer."""

import http.client
import json
import random
import threading
from collections import Counter
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

_PATIENCE = 150
_QUESTIONS = "Why is the sky blue?", "Count to ten.", "Name a river.", "And then?"
# A whole stream of each route ends with an event that holds these words.
_ROUTES = {
    "chat/completions": (b"[DONE]",),
    "completions": (b"[DONE]",),
    "messages": (b"message_stop",),
    "responses": (b"response.completed", b"response.incomplete"),
}
_STREAM_ERRORS = b'"error":{', b"response.failed"


def post(base_url: str, route: str, body: dict[str, Any], most: int | None = None) -> tuple[int, bytes]:
    """Returns the status and the body. With `most`, it hangs up after so many bytes."""
    place = urlsplit(base_url)
    with closing(http.client.HTTPConnection(place.netloc, timeout=_PATIENCE)) as connection:
        connection.request(
            "POST", f"{place.path}/{route}", json.dumps(body), {"Content-Type": "application/json"}
        )
        with connection.getresponse() as response:
            return response.status, response.read(most)


class Callers:
    """Each client holds a conversation on a thread of its own, from `start` to `stop`."""

    def __init__(self, seed: int, pause: float) -> None:
        """A client waits up to `pause` seconds between two requests."""
        self.outcomes, self.faults = Counter[str](), list[str]()
        self._rng, self._pause = random.Random(seed), pause
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def start(self, base_url: str, count: int) -> None:
        self._stopped.clear()
        self._threads = [
            threading.Thread(target=self._call, args=(base_url, self._rng.getrandbits(32)), daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Sends no more requests. Those under way go on."""
        self._stopped.set()

    def _call(self, base_url: str, seed: int) -> None:
        rng, history = random.Random(seed), list[dict[str, str]]()
        while not self._stopped.wait(rng.uniform(0, self._pause)):
            history = [
                *history[: 4 * (len(history) < 6)],
                {"role": "user", "content": rng.choice(_QUESTIONS)},
            ]
            try:
                outcome = self._ask(base_url, history, rng)
            except TimeoutError:
                outcome = self._fault(f"got no answer for {_PATIENCE} s")
            except http.client.IncompleteRead as error:
                # A paused request has had its status already. If it then fails, the server sends the error and hangs up.
                outcome = "ended with an error" if _STREAM_ERRORS[0] in error.partial else "cut off"
            except (OSError, http.client.HTTPException):
                outcome = "cut off"
            history.append({"role": "assistant", "content": "One, two, three."})
            with self._lock:
                self.outcomes[outcome] += 1

    def _ask(self, base_url: str, history: list[dict[str, str]], rng: random.Random) -> str:
        route, roll, length = rng.choice(list(_ROUTES)), rng.random(), rng.randint(1, 24)
        body: dict[str, Any] = {"model": "any", "stream": rng.random() < 0.6, "temperature": 0.8}
        if route == "responses":
            body |= {"input": history, "max_output_tokens": length}
        elif route == "completions":
            body |= {"prompt": history[-1]["content"], "max_tokens": length, "n": rng.randint(1, 2)}
        else:
            body |= {"messages": history, "max_tokens": length}
        if roll < 0.1:
            status, _ = post(base_url, route, body | {"temperature": "warm"})
            return "refused as wrong" if status in (400, 503) else self._fault(f"was wrong, and got {status}")
        if roll < 0.2:
            post(base_url, route, body | {"stream": True}, most=1)
            return "abandoned"
        return self._judge(route, body["stream"], *post(base_url, route, body))

    def _judge(self, route: str, streamed: bool, status: int, answer: bytes) -> str:
        """An answer must be whole, or say that it is not. A stopped run or a lost model is a fair reason."""
        if status == 200 and streamed:
            if any(words in answer for words in _STREAM_ERRORS):
                return "ended with an error"
            whole = any(words in answer.strip().rpartition(b"\n\n")[2] for words in _ROUTES[route])
            return "answered" if whole else self._fault(f"to {route} ended without its last event")
        if status == 200 and b'"usage"' in answer:
            return "answered"
        if status == 503 or (status == 500 and b"stopped" in answer):
            return "ended with an error"
        return self._fault(f"to {route} got {status}: {answer[:300]!r}")

    def _fault(self, what: str) -> str:
        self.faults.append(f"A request {what}")
        return "faulty"
