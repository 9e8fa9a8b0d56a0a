"""A decoder with its adapters. It readies all that some chunks need before they can run."""

from collections.abc import Sequence

from engine.backend.adapter_slots import AdapterSlots, Variant
from engine.backend.native.decoder import Decoder
from engine.scheduler.work import Chunk


class Workspace:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.adapters = AdapterSlots(decoder)

    def prepare(self, chunks: Sequence[Chunk], variants: Sequence[Variant | None]) -> list[int] | None:
        """Replays what the chunks go on from, if need be, and loads their adapters. Returns the adapters' slots."""
        if states := self.decoder.states:
            while replay := states.next_replay(chunks):
                self.decoder.forward(replay.chunks, self._slots([replay.variant] * len(replay.chunks)))
            states.note_inputs(chunks, variants)
        if rope := self.decoder.long_rope:
            for chunk in chunks:
                for again, variant in rope.replays(chunk):
                    self.decoder.forward([again], self._slots([variant]))
            rope.note_inputs(chunks, variants)
        return self._slots(variants)

    def _slots(self, variants: Sequence[Variant | None]) -> list[int] | None:
        return self.adapters.assign(variants) if any(variants) else None
