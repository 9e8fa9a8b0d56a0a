"""The scene in which `serve` answers and records requests, with a hybrid model."""

import http.client
import json

from benchmarks.callers import Callers, post
from benchmarks.kills.scenes import Scene, check_recording
from benchmarks.kills.victims import Fault, Victim, require, wait_for
from workbench.recordings import library

_CALLERS, _PAUSE, _HANG_UP_SECONDS = 4, 0.05, 10
_ANNOUNCEMENT = "Base URL for OpenAI clients: "
_GREEDY = {"model": "any", "prompt": "One, two, three, four", "max_tokens": 24, "temperature": 0}


class Serving(Scene):
    """Every start and every new engine must give the same greedy answer, before the other clients begin."""

    name, share, seconds, ends = "serving", 18, 2.0, False
    _greedy: str | None = None

    def set_up(self) -> None:
        self._callers, self._url = Callers(self.stage.rng.getrandbits(32), _PAUSE), ""

    def start(self) -> list[Victim]:
        options = "--port=0", "--record", "--threads=1", "--kv-tokens=2048"
        return [Victim("workbench", "serve", "--model", self.stage.hybrid, *options)]

    def has_begun(self) -> bool:
        for line in self.victims[0].printed:
            if line.startswith(_ANNOUNCEMENT) and not self._url:
                self._url = line.removeprefix(_ANNOUNCEMENT)
                self._check_greedy()
                self._callers.start(self._url, _CALLERS)
        return bool(self._url)

    def outlive_engine(self) -> None:
        if self._url:
            self._callers.stop()
            wait_for(lambda: not self._callers.busy, 120)
            require(not self._callers.outcomes["cut off"], "the server dropped a connection")
            self._check_greedy()
            self.stage.kept["engines that came back with the same answer"] += 1

    def _check_greedy(self) -> None:
        try:
            status, answer = post(self._url, "completions", _GREEDY)
        except (OSError, http.client.HTTPException) as error:
            raise Fault(f"the server does not answer: {error!r}") from None
        require(status == 200, f"a request got {status}: {answer[:300]!r}")
        text = json.loads(answer)["choices"][0]["text"]
        require(self._greedy in (None, text), f"the greedy answer was {self._greedy!r}, and is now {text!r}")
        self._greedy = text

    def wind_down(self) -> None:
        self._callers.stop()

    def check(self) -> None:
        require(wait_for(lambda: not self._callers.busy, _HANG_UP_SECONDS), "a client is left waiting")
        require(not self._callers.faults, "; ".join(self._callers.faults))
        self.stage.kept["whole answers"] += self._callers.outcomes["answered"]
        for path in list(library.served_folder().glob("*.pierec")):
            check_recording(path, finished=False)
            self.stage.kept["recordings of requests"] += 1
            library.delete(path)
