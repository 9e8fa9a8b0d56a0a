"""Keeps the latest blobs that runs have sent, so that the user can save them."""

from collections import OrderedDict

KEPT_BYTES = 512 << 20

BlobKey = tuple[int, int]  # A key is the run's number and the blob's number in that run, from 1.


class Blobs:
    def __init__(self) -> None:
        self.kept: OrderedDict[BlobKey, bytes] = OrderedDict()
        self._size = 0

    def add(self, key: BlobKey, data: bytes) -> None:
        self.kept[key] = data
        self._size += len(data) + 256
        while self._size > KEPT_BYTES:
            self._size -= len(self.kept.popitem(last=False)[1]) + 256


def blob_name(number: int, data: bytes) -> str:
    """Returns a blob's file name. An adapter checkpoint is safetensors: a length, then a JSON header."""
    is_checkpoint = data.startswith(b'{"__metadata__"', 8)
    return f"blob-{number}.{'safetensors' if is_checkpoint else 'bin'}"
