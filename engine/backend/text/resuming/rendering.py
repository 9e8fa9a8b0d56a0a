"""Runs a rewritten template, and takes the text of its loops' first iterations from the last rendering.

An iteration's text, and what it leaves in namespaces, follow from its item, that item's neighbours, and the
loop's inputs. A `_Stop` before an iteration says what all earlier iterations have needed of each input. If the
new inputs meet those needs, those iterations would run exactly as they did, and the loop goes on from there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple

import jinja2
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace

from engine.backend.text.resuming.values import common_start, is_data, same

# A loop's body gets these attributes of `loop` as variables, in this order.
LOOP_ATTRIBUTES = ("index0", "index", "first", "last", "previtem", "nextitem")

_STOPS = 64  # A change that reaches further back than so many iterations makes the whole loop run again.
_KEY = "the rendering"  # No template can spell this variable's name.
_ABSENT, _MACRO = object(), object()
_COMPARISONS = {"eq": eq, "ne": ne, "gt": gt, "gteq": ge, "lt": lt, "lteq": le}


class Input(NamedTuple):
    """A value from outside a loop: a variable, one of its attributes, or the length of either."""

    name: str
    attribute: str | None = None
    is_length: bool = False


@dataclass(frozen=True, eq=False)
class Loop:
    """What the source of a loop shows."""

    names: tuple[str, ...]  # The inputs come from these variables.
    inputs: tuple[Input, ...]
    unwatched: tuple[int, ...]  # The uses of these inputs are not reported, so they must stay the same.
    carried: tuple[Input, ...]  # An iteration may set these attributes of namespaces.
    macros: frozenset[str]  # The loop's inputs include all that these macros read.


class _Between(NamedTuple):
    """An integer was only compared, and any other within these bounds gives the same answers."""

    low: float
    high: float


# An `int` says that only so many first items of a list were read. None says that the value must be the same.
_Need = _Between | int | None


class _Stop(NamedTuple):
    done: int  # So many iterations lie before it.
    written: tuple[str, ...]  # Stops share these pieces of text, so that a long text is seldom copied.
    needs: dict[int, _Need]
    carried: list[Any]


@dataclass
class Trace:
    """One run of a loop. It does not change once its rendering has ended."""

    items: Sequence[Any]
    is_over_messages: bool  # The items are the very list that the template was given.
    values: list[Any]  # The inputs had these values when the loop began.
    aliases: list[
        int | None
    ]  # For each carried attribute, this is the first one that has the same namespace.
    stops: list[_Stop] = field(default_factory=list)


Traces = Mapping[Loop, Trace]


class _Rendering:
    """The rewritten template calls the public methods, as filters."""

    def __init__(
        self,
        environment: jinja2.Environment,
        loops: Sequence[Loop],
        earlier: Traces,
        messages: object,
        kept: int,
    ) -> None:
        self._environment, self._loops, self._earlier = environment, loops, earlier
        self._messages, self._kept = messages, kept
        self.pieces: list[str] = []
        self.traces: dict[Loop, Trace] = {}
        self.is_repeatable = True  # It is false once the current loop has read the clock or drawn a number.
        self._items: Any = ()
        self._values: list[Any] = []
        self._needs: dict[int, _Need] = {}
        self._namespaces: list[Namespace | None] = []

    def hold(self, items: Any) -> bool:
        """Keeps what the next loop goes through. Returns whether that loop can be resumed."""
        self._items = items
        return type(items) in (list, tuple, range)

    def held(self, _: None) -> Any:
        return self._items

    def begin(self, number: int, *variables: Any) -> None:
        loop = self._loops[number]
        named = dict(zip(loop.names, variables, strict=True))
        self._values = [self._value(loop, each, named[each.name]) for each in loop.inputs]
        holders = (named[each.name] for each in loop.carried)
        self._namespaces = [each if isinstance(each, Namespace) else None for each in holders]
        self._needs, self.is_repeatable = dict.fromkeys(loop.unwatched), True

    def iterate(self, number: int) -> Iterator[tuple[Any, ...]]:
        """Yields each item that must be rendered, together with its `LOOP_ATTRIBUTES`."""
        loop, items, pieces, spaces = self._loops[number], self._items, self.pieces, self._namespaces
        aliases = [None if each is None else spaces.index(each) for each in spaces]
        self.traces[loop] = trace = Trace(items, items is self._messages, self._values, aliases)
        first, last, nothing = self._resume(loop, trace), len(items) - 1, self._environment.undefined
        counted, written = len(pieces), trace.stops[-1].written if trace.stops else ()
        for index in range(first, last + 1):
            if index > max(first, last - _STOPS) and self.is_repeatable:
                written += ("".join(pieces[counted:]),)
                written = ("".join(written),) if len(written) > _STOPS else written
                counted = len(pieces)
                pairs = zip(spaces, loop.carried, strict=True)
                carried = [
                    _ABSENT if at is None else getattr(at, each.attribute or "", _ABSENT)
                    for at, each in pairs
                ]
                if all(each is _ABSENT or is_data(each) for each in carried):
                    trace.stops = [
                        *trace.stops[-_STOPS:],
                        _Stop(index, written, self._needs.copy(), carried),
                    ]
            before = items[index - 1] if index else nothing("there is no previous item")
            after = items[index + 1] if index < last else nothing("there is no next item")
            yield items[index], index, index + 1, not index, index == last, before, after

    def read(self, value: Any, number: int) -> Any:
        self._needs[number] = None
        return value

    def item(self, value: Any, index: Any, number: int) -> Any:
        need = self._needs.get(number, 0)
        is_inside = type(value) is list and type(index) is int and 0 <= index < len(value)
        self._needs[number] = max(need, index + 1) if is_inside and type(need) is int else None
        return self._environment.getitem(value, index)

    def compare(self, left: Any, right: Any, operator: str, number: int, is_left: bool) -> Any:
        """One side is an input plus a constant. The answer stays as long as the other side is not passed."""
        need, value = self._needs.get(number, _Between(-inf, inf)), self._values[number]
        if isinstance(need, _Between) and type(value) is type(left) is type(right) is int:
            even = value + (right - left if is_left else left - right)  # This value makes the sides equal.
            low = even + 1 if value > even else even if value == even else -inf
            high = even - 1 if value < even else even if value == even else inf
            self._needs[number] = _Between(max(need.low, low), min(need.high, high))
        else:
            self._needs[number] = None
        return _COMPARISONS[operator](left, right)

    def _value(self, loop: Loop, wanted: Input, value: Any) -> Any:
        try:
            if wanted.attribute is not None:
                value = self._environment.getattr(value, wanted.attribute)
            if wanted.is_length:
                return len(value)
        except (TypeError, jinja2.TemplateError):
            return _ABSENT  # An iteration that reads this fails, and so is never skipped.
        is_known = isinstance(value, Macro) and wanted.attribute is None and wanted.name in loop.macros
        return _MACRO if is_known else value

    def _resume(self, loop: Loop, trace: Trace) -> int:
        """Does what the first iterations would do. Returns how many those are."""
        if not (old := self._earlier.get(loop)) or not old.stops or old.aliases != trace.aliases:
            return 0
        shared = common_start(
            old.items, trace.items, self._kept * (old.is_over_messages and trace.is_over_messages)
        )
        # For each input, this has the number of first items that are the same, or whether all of it is.
        starts: dict[int, int] = {}
        wholes: dict[int, bool] = {}

        def is_met(number: int, need: _Need) -> bool:
            was, now = old.values[number], trace.values[number]
            if isinstance(need, _Between):
                return type(now) is int and need.low <= now <= need.high
            if need is None:
                if number not in wholes:
                    wholes[number] = same(was, now)
                return wholes[number]
            if number not in starts:
                starts[number] = shared if was is old.items and now is trace.items else common_start(was, now)
            return need <= starts[number]

        for count in range(len(old.stops), 0, -1):
            stop = old.stops[count - 1]
            # The iteration before the stop has seen the item after it, as `loop.nextitem` and `loop.last`.
            if stop.done < shared and all(is_met(*each) for each in stop.needs.items()):
                for space, each, value in zip(self._namespaces, loop.carried, stop.carried, strict=True):
                    if space is not None and value is not _ABSENT:
                        space[each.attribute or ""] = value
                trace.stops, self._needs = old.stops[:count], stop.needs.copy()
                self.pieces += stop.written
                return stop.done
        return 0


def _as_filter(method: Callable[..., Any]) -> Callable[..., Any]:
    return jinja2.pass_context(lambda context, *arguments: method(context.parent[_KEY], *arguments))


def filter_name(method: str) -> str:
    return f"resuming {method}"


FILTERS = {
    filter_name(name): _as_filter(getattr(_Rendering, name))
    for name in ("hold", "held", "begin", "iterate", "read", "item", "compare")
}


def unrepeatable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that may answer differently next time. An iteration that calls it is never skipped."""

    @jinja2.pass_context
    def noting(context: Context, /, *arguments: Any, **options: Any) -> Any:
        if isinstance(rendering := context.get(_KEY), _Rendering):
            rendering.is_repeatable = False
        return context.call(function, *arguments, **options)

    return noting


class Resumable(NamedTuple):
    """A rewritten template."""

    template: jinja2.Template
    loops: Sequence[Loop]

    def render(self, variables: Mapping[str, Any], earlier: Traces, kept: int) -> tuple[str, Traces]:
        """The objects in `variables` must never change, since the traces refer to them."""
        rendering = _Rendering(self.template.environment, self.loops, earlier, variables["messages"], kept)
        for piece in self.template.generate({**variables, _KEY: rendering}):
            rendering.pieces.append(piece)  # A loop must find all that has been written so far.
        return "".join(rendering.pieces), rendering.traces
