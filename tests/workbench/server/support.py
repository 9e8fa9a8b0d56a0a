"""Real servers on loopback, and a cable to them that can be pulled."""

import contextlib
import socket
import subprocess
import tempfile
import threading
from functools import partial

import psutil

from engine.protocol.events import ModelLoaded
from tests.support import COMMAND, PATIENCE, Engine
from workbench.remote.addresses import Address, Target
from workbench.remote.client import RemoteClient
from workbench.server.embedded import Embedded


class Server:
    """`pie-workbench serve`, in a process of its own."""

    def __init__(self, *arguments, port=0):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [*COMMAND, "serve", "--port", str(port), *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True)
        line = self.process.stdout.readline()
        assert line.startswith("Serving on "), self.log
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE)
        self.process.stdout.close()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read().decode()

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child


class Hosted(Engine):
    """An engine of the test's own with a front, as the window has. So its limits can be small."""

    def __init__(self, model=None, limits=None, address=None, programs=None, **options):
        self.embedded = Embedded(address or Address(port=0), limits, programs)
        super().__init__(model, **options)
        self.embedded.use(self.client)
        self.url = self.embedded.open().result(PATIENCE)
        self.port = int(self.url.rpartition(":")[2])

    def __exit__(self, *_):
        self.embedded.close("The test is over.")
        super().__exit__()

    def serve_again(self, address, limits=None, programs=None):
        earlier, self.embedded = self.embedded, Embedded(address, limits, programs)
        earlier.close("The window listens elsewhere.")
        self.embedded.feed([event for event in self.events if isinstance(event, ModelLoaded)])
        self.embedded.use(self.client)
        self.url = self.embedded.open().result(PATIENCE)
        self.port = int(self.url.rpartition(":")[2])

    def _on_events(self, batch):
        self.embedded.feed(batch)
        super()._on_events(batch)


def remote(url, **target):
    """Like a local `Engine`. Without a user it sends the server's secret, if it finds it."""
    links = []
    engine = Engine(connect=partial(RemoteClient, Target(url, **target), on_link=links.append))
    engine.links = links
    return engine


class Cable:
    """Forwards a port of its own to a server's, while it is plugged in."""

    def __init__(self, port):
        self.plugged = True
        self.deaf = False  # what the server sends is lost
        self._port = port
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.pull()

    def pull(self):
        self.plugged = False
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def plug(self):
        self.plugged, self.deaf = True, False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with contextlib.suppress(ConnectionRefusedError):
                    if self.plugged:
                        self._sockets += [near, far := socket.create_connection(("127.0.0.1", self._port))]
                        for ends in ((near, far, False), (far, near, True)):
                            threading.Thread(target=self._pump, args=ends, daemon=True).start()
                        continue
                near.close()

    def _pump(self, source, target, from_server):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not (from_server and self.deaf):
                    target.sendall(data)
            target.shutdown(socket.SHUT_WR)
