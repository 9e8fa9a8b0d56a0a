"""Many inferlets of each kind: components that decode together, and idle runs."""

from collections.abc import Iterator

from benchmarks.product import Guest, Product
from benchmarks.racing import Standing
from benchmarks.table.field import Field
from benchmarks.table.plain import crowd

_IDLE, _IDLE_BYTES, _IDLE_CORES, _IDLE_SECONDS = 1000, 3e6, 0.005, 10
_COMPONENTS: dict[str, Guest] = {
    "Pie 0.2, compiled": "compiled",
    "Pie 0.2, componentize-py": "componentize-py",
}
_SHARES: dict[Guest, float] = {"compiled": 0.90, "componentize-py": 0.85}  # of the bare loop's speed
_KINDS: dict[str, Guest] = {"Python SDK": "sdk", **_COMPONENTS}


def components(field: Field) -> Iterator[Standing]:
    for kind, guest in _COMPONENTS.items():
        yield from crowd(field, f"32 of {kind}", 32, guest, _SHARES[guest])


def measure_idle(product: Product, *_: object) -> bool:
    print(f"{_IDLE:,} runs that wait for a message, watched for {_IDLE_SECONDS} s\n")
    print("| Guests | Memory each | CPU of all | Target |\n|---|---|---|---|")
    met = True
    for kind, guest in _KINDS.items():
        size, cores = product.idle(_IDLE, guest, _IDLE_SECONDS)
        met &= (enough := size <= _IDLE_BYTES and cores <= _IDLE_CORES)
        print(
            f"| {kind} | {size / 1e6:.2f} MB | {cores:.1%} of a core "
            f"| {_IDLE_BYTES / 1e6:.0f} MB, {_IDLE_CORES:.1%}{'' if enough else ', MISSED'} |"
        )
    return met
