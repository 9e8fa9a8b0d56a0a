"""Python source as people save it: any coding line, BOM or line ending."""

import codecs
import hashlib
import io
import tokenize
from dataclasses import dataclass

MAX_SOURCE_BYTES = 4 << 20

_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True)
class SourceForm:
    """How a file stores its text, so that saving can keep it."""

    encoding: str = "utf-8"
    bom: bytes = b""
    newline: str = "\n"


def decode_source(data: bytes) -> tuple[str, SourceForm]:
    """Return the text with `\\n` line ends. A ValueError says why `data` is not source code."""
    if data.startswith(b"\0asm"):
        raise ValueError("it is a WebAssembly binary, not text")
    if data.startswith(b"SQLite format 3\0"):
        raise ValueError(
            "it is a recording or another database, not a program; open a recording in the window"
        )
    if len(data) > MAX_SOURCE_BYTES:
        raise ValueError(f"it is larger than the {MAX_SOURCE_BYTES >> 20} MiB limit for source files")
    bom = next((mark for mark in (codecs.BOM_UTF8, *_UTF16) if data.startswith(mark)), b"")
    encoding = _UTF16.get(bom, "utf-8") if bom else _declared_encoding(data)
    try:
        text = data[len(bom) :].decode(encoding)
        text.encode()  # some codecs can spell half a surrogate pair
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        advice = "save the file as UTF-8 or add a coding line"
        raise ValueError(f"line {line} is not valid {encoding}; {advice}") from None
    except UnicodeError:
        raise ValueError(f"it is not valid {encoding}; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not a text file; save it as UTF-8")
    newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text and "\n" not in text else "\n"
    return text.replace("\r\n", "\n").replace("\r", "\n"), SourceForm(encoding, bom, newline)


def encode_source(text: str, form: SourceForm) -> bytes:
    """The inverse of `decode_source`. An edited coding line wins over the file's former encoding."""
    encoding = form.encoding if form.bom else _declared_encoding(text.encode(errors="replace"))
    try:
        return form.bom + text.replace("\n", form.newline).encode(encoding)
    except UnicodeEncodeError as error:
        line = error.object.count(form.newline, 0, error.start) + 1
        raise ValueError(
            f"line {line} holds {error.object[error.start]!r}, which {encoding} cannot store; "
            "change the file's coding line to utf-8"
        ) from None


def _declared_encoding(data: bytes) -> str:
    # Only the coding line matters here; bad bytes get a better message from the caller.
    head = b"\n".join(data[:4096].splitlines()[:2]).decode("ascii", "ignore").encode()
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(head).readline)[0]
        b"a".decode(encoding, "ignore")
    except (SyntaxError, LookupError) as error:
        raise ValueError(f"its coding line is wrong ({error})") from None
    return encoding


def source_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
