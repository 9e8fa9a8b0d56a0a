"""Lets `lzma` be imported. The sandbox has no LZMA library, so any use of it raises an error."""

from typing import NoReturn

FORMAT_AUTO, FORMAT_XZ, FORMAT_ALONE, FORMAT_RAW = range(4)
CHECK_NONE, CHECK_CRC32, CHECK_CRC64, CHECK_SHA256 = 0, 1, 4, 10
FILTER_LZMA1, FILTER_LZMA2 = 0x4000000000000001, 0x21
PRESET_DEFAULT, PRESET_EXTREME = 6, 1 << 31


class LZMAError(Exception):
    pass


def _refuse(*_: object, **__: object) -> NoReturn:
    # `tarfile` tries each format in turn, and moves on only after this kind of error.
    raise LZMAError("the WebAssembly sandbox has no LZMA library; use gzip or zlib instead")


class LZMACompressor:
    needs_input, eof = True, False
    compress = decompress = flush = _refuse

    def __init__(self, *_: object, **__: object) -> None:
        pass


LZMADecompressor = LZMACompressor
_encode_filter_properties = _decode_filter_properties = _refuse
