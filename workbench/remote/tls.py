"""Provides TLS for a connection that one thread reads while another writes.

OpenSSL does not allow that on an `SSLSocket`: a few in a thousand connections then hang as they open.
"""

import socket
import ssl
import threading
from contextlib import suppress
from typing import Any

_READ_BYTES = 1 << 16


class TlsSocket:
    """Stands in for the socket that it wraps. It waits for the network outside its lock."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, host: str) -> None:
        self._plain = plain
        self._lock = threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while not self._has_shaken_hands():
            if not self._fetch():
                raise EOFError("it closed the connection, and may not use TLS")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def recv(self, size: int) -> bytes:
        """Returns all that has arrived, even past `size`, because the caller next polls the plain socket."""
        data = bytearray()
        while not data and self._fetch():
            with self._lock, suppress(ssl.SSLWantReadError):
                while record := self._tls.read(size):
                    data += record
                with suppress(OSError):  # The other side has closed, and the next poll must notice that.
                    self._plain.shutdown(socket.SHUT_RDWR)
        return bytes(data)

    def sendall(self, data: bytes) -> None:
        """Only one thread at a time may call this."""
        with self._lock:
            self._tls.write(data)
            sealed = self._outgoing.read()
        self._plain.sendall(sealed)

    def _has_shaken_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._plain.sendall(self._outgoing.read())
        return True

    def _fetch(self) -> bool:
        data = self._plain.recv(_READ_BYTES)
        with self._lock:
            self._incoming.write(data)
        return bool(data)
