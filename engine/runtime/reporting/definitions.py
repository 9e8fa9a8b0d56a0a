"""Sends a run's vectors and patches once each. Later events refer to them by name."""

from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import numpy as np

from engine.protocol import events
from engine.resources.memory_allowance import Allowance, Charge
from engine.resources.patches import Applied, Steering, Values, name_of
from engine.scheduler.work import Floats

_REMEMBERED = 100_000
_OVERHEAD = 400  # Held values take about so many bytes besides their numbers.


class Definitions:
    def __init__(self, emit: Callable[[events.Event], object]) -> None:
        self._emit = emit
        self._sent: set[int] = set()
        self._held = WeakValueDictionary[int, Values]()

    def hold(self, numbers: Floats, allowance: Allowance) -> Values:
        """Returns the numbers as values. All of the run's contexts share one copy of equal numbers."""
        data = np.asarray(numbers, "<f4").tobytes()
        if not (values := self._held.get(name := name_of(data))):
            values = self._held[name] = Values(name, data, Charge(allowance, len(data) + _OVERHEAD))
        return values

    def of_values(self, values: Values) -> int:
        """Returns the name of the values, which clients know from now on."""
        if self._is_new(values.name):
            self._emit(events.ValuesDefined(values.name, values.data))
        return values.name

    def of_patches(self, patches: Iterable[Applied]) -> list[int]:
        names = []
        for name, patch, values in patches:
            if self._is_new(name):
                self.of_values(values)
                self._emit(events.PatchDefined(name, patch))
            names.append(name)
        return names

    def of_steering(self, steering: Steering) -> int:
        if self._is_new(steering.name):
            layers, data = [edit.layer for edit in steering.edits], (edit.values for edit in steering.edits)
            self._emit(events.SteeringDefined(steering.name, layers, b"".join(data)))
        return steering.name

    def _is_new(self, name: int) -> bool:
        if name in self._sent:
            return False
        if len(self._sent) >= _REMEMBERED:
            self._sent.clear()
        self._sent.add(name)
        return True
