"""Prints events. The inferlet's output goes to stdout, and everything else to stderr."""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, TextIO

import msgspec

from engine.protocol import events
from engine.protocol.home import replacing
from engine.protocol.values import Failure
from workbench.client.terminal import Jobs, Meter, spelled_failure
from workbench.state.blobs import blob_name
from workbench.state.spelling import counted, dropped
from workbench.tables import json_line, with_setting


class Printer:
    def __init__(
        self,
        as_json: bool = False,
        show_seed: bool = False,
        blob_folder: Path | None = None,
        show_rows: bool = False,
    ) -> None:
        self.meter = Meter()
        self.swept: dict[str, Any] = {}  # These values go before each row.
        self._show_rows = show_rows
        self._drops_arrays = show_rows and not as_json  # This is cleared once the user has been told.
        self._out = sys.stdout
        self._blob_folder = blob_folder
        self._blob_numbers = itertools.count(1)
        self._drops: set[tuple[str | None, str]] = set()
        self._as_json = as_json
        self._show_seed = show_seed
        self._jobs = Jobs()
        self.running: int | None = None  # This is the top-level run, while it is live.
        self._line_open = False
        self._screen_open = False  # The terminal's cursor follows some text, which the meter would cover.
        self._closed = False
        self._showing: int | None = None  # This thread is in `show`.
        self._streams = [1, 2]  # These file descriptors have not been abandoned.
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")

    def show(self, batch: list[events.Event]) -> None:
        if not self._closed:
            self._showing = threading.get_ident()
            try:
                self._show(batch)
            finally:
                self._showing = None

    def abandon_stalled_stream(self) -> bool:
        """Frees a `show` that waits for a reader, by discarding stdout, or else stderr. Returns whether it did."""
        if sys.platform == "win32" or not (thread := self._showing) or not self._streams:
            return False
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._streams.pop(0))
        signal.signal(signal.SIGURG, lambda *_: None)  # The write is interrupted, and Python tries it again.
        signal.pthread_kill(thread, signal.SIGURG)
        return True

    def _show(self, batch: list[events.Event]) -> None:
        if self._as_json:
            if self._out.isatty():
                self.meter.clear()
            self._out.buffer.write(msgspec.json.Encoder().encode_lines(batch))
        for event in batch:
            self._tell(event)
            if not self._as_json:
                self._print(event)
            if isinstance(event, events.RunEnded) and event.run == self.running:
                self.running = None
        self._out.flush()
        if not self._screen_open:
            self.meter.show()

    def show_loading(self, batch: list[events.Event]) -> None:
        loading = events.Progress, events.JobEnded, events.ModelLoaded
        self.show([event for event in batch if isinstance(event, loading)])

    def say(self, text: str, result: bool = False) -> None:
        """Prints whole lines on stderr. A `result` goes to stdout, unless that carries the JSON events."""
        if result and not self._as_json:
            self._write(self._out, "\n" * self._line_open + text + "\n")
            self._out.flush()
        else:
            self._write(sys.stderr, "\n" * self._screen_open + text + "\n")

    def _tell(self, event: events.Event) -> None:
        if isinstance(event, events.RunProgress | events.RunEnded) and event.run == self.running:
            self.meter.note(event)
        match event:
            case events.Progress():
                self._jobs.update(event)
            case events.JobEnded():
                self._jobs.end(event.cause)
            case events.RunStarted(parent=None):
                if self._show_seed:
                    self._write(sys.stderr, f"Running {event.program} with --seed {event.seed}\n")
                self.running, self._show_seed = event.run, False
            case events.ModelLoaded() if event.model.warning:
                self._warn(event.model.warning)
            case events.Notice():
                self._warn(event.text)
            case events.BlobSent() if self._blob_folder:
                self._write(sys.stderr, f"Saved {self._save(self._blob_folder, event.data)}\n")
            case events.BlobSent() if not self._as_json:
                size = counted(len(event.data), "byte")
                self._warn(f"the inferlet sent a blob of {size}; --save-blobs DIR keeps it")
            case events.Logged() | events.RunEnded() if event.arrays and self._drops_arrays:
                if isinstance(event, events.Logged) or event.run == self.running:
                    self._drops_arrays = False
                    self._warn("the inferlet's arrays are not saved; --output FILE keeps them")
            # Only a topic's drops get a warning. Leftover input is usual, as in `yes | ...`.
            case events.MessageDropped(topic=str()) if (event.topic, event.reason) not in self._drops:
                self._drops.add((event.topic, event.reason))
                self._warn(dropped(event))

    def _warn(self, text: str) -> None:
        self._write(sys.stderr, f"warning: {text}\n")

    def _save(self, folder: Path, data: bytes) -> Path:
        """Saves a blob under the next free name, so that it replaces none of an earlier run."""
        paths = (folder / blob_name(number, data) for number in self._blob_numbers)
        path = next(path for path in paths if not path.exists())
        with replacing(path) as draft:
            draft.write_bytes(data)
        return path

    def _print(self, event: events.Event) -> None:
        match event:
            case events.Output(stream, text):
                self._write(self._out if stream == "stdout" else sys.stderr, text)
            case events.RunEnded() | events.RunWaiting() if event.run != self.running:
                pass
            case events.MessageSent(text) | events.RunEnded(value=str(text)):
                self._write(self._out, "\n" * self._line_open + text + "\n")
            case events.Logged(row) if self._show_rows:
                self._write(sys.stderr, json_line(with_setting(self.swept, row)).decode())
            case events.RunWaiting(True) if sys.stdin and sys.stdin.isatty():
                self._write(sys.stderr, "> ")

    def _write(self, stream: TextIO, text: str) -> None:
        if stream.isatty():
            self.meter.clear()
            self._screen_open = not text.endswith("\n")
        if stream is self._out:
            self._line_open = not text.endswith("\n")
        else:
            self._out.flush()  # This keeps the order when both streams go to one terminal.
        stream.write(text)
        if stream is sys.stderr:
            stream.flush()

    def failure(self, failure: Failure, program: str) -> None:
        self.say(("" if failure.traceback else "pie-workbench: ") + spelled_failure(failure, program))

    def error(self, message: str) -> None:
        self.close()
        print(f"pie-workbench: {message}", file=sys.stderr)

    def close(self) -> None:
        self._closed = True
        self._jobs.close()
        self.meter.clear()
