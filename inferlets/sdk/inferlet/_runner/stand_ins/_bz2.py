"""Lets `bz2` be imported. The sandbox has no bzip2 library, so any use of it raises an error."""

from typing import NoReturn


class BZ2Compressor:
    needs_input, eof = True, False

    def __init__(self, *_: object) -> None:
        pass

    def compress(self, *_: object, **__: object) -> NoReturn:
        # `tarfile` tries each format in turn, and moves on only after this kind of error.
        raise OSError("the WebAssembly sandbox has no bzip2 library; use gzip or zlib instead")

    decompress = flush = compress


BZ2Decompressor = BZ2Compressor
