"""Telling a WebAssembly component from what is not one, without compiling it."""

MAX_COMPONENT_BYTES = 256 << 20
MAGIC = b"\0asm"
SUPPORTED = (
    "Supported are components that export inferlet:core/run (Pie 0.2) or pie:inferlet/run (Pie 0.1.1)."
)

_COMPONENT_LAYER = b"\1\0"
_MOST_SECTIONS = 100_000  # past this, damage is left for the compiler to find


def is_wasm(name: str, data: bytes) -> bool:
    """Whether it is meant as WebAssembly, even if it is broken."""
    return data.startswith(MAGIC) or name.lower().endswith(".wasm")


def check_component(data: bytes) -> None:
    """A ValueError says what `data` is, if not a whole component."""
    if len(data) > MAX_COMPONENT_BYTES:
        raise ValueError(f"it is larger than the {MAX_COMPONENT_BYTES >> 20} MiB limit for components")
    if not MAGIC.startswith(data[:4]):
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        raise ValueError("it is not WebAssembly")
    if len(data) >= 8 and data[6:8] != _COMPONENT_LAYER:
        raise ValueError(
            "it is a core WebAssembly module, not a component; in Rust, build for the target wasm32-wasip2"
        )
    at = 8
    for _ in range(_MOST_SECTIONS):
        if at >= len(data):
            break
        # A section is a byte that names it, then its size in groups of seven bits, then its contents.
        size = 0
        for index, byte in enumerate(data[at + 1 : at + 6].ljust(5, b"\0")):
            size |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                break
        at += 2 + index + size
    if at > len(data):
        raise ValueError(f"it is truncated: it has {len(data):,} bytes, and needs at least {at:,}")
