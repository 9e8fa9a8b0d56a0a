"""Turns the pending tokens of a context into passes, and submits those with their events."""

import numpy as np

from engine.protocol import events
from engine.protocol.values import WriteId
from engine.resources.patches import edits_of
from engine.runtime.contexts.history import History
from engine.runtime.contexts.paged_tokens import Computed, PagedTokens
from engine.runtime.contexts.visibility import Trial, Visibility, sight_of
from engine.runtime.reporting.pass_events import submission
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import EMBEDDED, LEVELS, Chunk, LogitRow, Pass, Ranges, Read, Sight, Vector

NO_TRIAL = Trial()


class PassBuilder(PagedTokens):
    """Each token has a view, which is a `Visibility`: the hidden ranges, the adapter and the steering."""

    def __init__(self, run: Run, model: ServedModel, source: Computed | None) -> None:
        super().__init__(run, model, source)
        self._view = source.view if source else Visibility()
        self._past_views: list[tuple[int, Visibility]] = []  # Each covers the pending tokens up to its index.
        self._history = source.history.copy() if source else History()  # It has the computed tokens' views.
        self._taps = False  # Once a hidden state has been read, every prediction keeps its hidden states.

    def _note_computed(self, end: int) -> None:
        self._computed = end
        while self._past_views and self._past_views[0][0] <= end:
            self._history.add(*self._past_views.pop(0))
        self._history.add(end, self._past_views[0][1] if self._past_views else self._view)

    def _submit(
        self,
        end: int,
        caller: Caller,
        trial: Trial,
        reads: tuple[Read, ...] = (),
        reuses: bool = True,
        lasting: bool = True,
    ) -> list[LogitRow]:
        """Submits one pass. Returns the logits of its last own token, if any, and of each trial token."""
        self._make_room(end, len(trial.tokens), end - 1 if reuses else 0, caller)
        model, table, first, start = self.model, self._table, self._computed, self._table.length
        tokens, positions = self.tokens[first:end].tolist(), np.arange(first, end, dtype=np.int32)
        own = len(tokens)
        if trial.tokens:
            tokens += trial.tokens
            positions = np.concatenate([positions, np.add(trial.depths(), end)], dtype=np.int32)
        has_vectors = bool(self._vectors) and EMBEDDED in tokens
        # The rest of `Backend.check` holds by construction.
        model.backend.check_tokens([each for each in tokens if each != EMBEDDED] if has_vectors else tokens)
        model.backend.check_position(reach := int(positions.max()) if trial.tokens else end - 1)
        after = self._last_write
        self._grow(len(tokens), caller)  # No later step may fail, since the guest may go on after an error.
        self.run.events.warn_of_length(model, reach + 1)

        views: list[tuple[int, Visibility]] = []
        for stop, view in self._past_views:
            views.append((stop - first, view))
            if stop >= end:
                break
        else:
            views.append((len(tokens), self._view))
        masked = any(view.hidden for _, view in views) or not trial.is_chain
        view, outputs = views[-1][1], tuple(range(max(own - 1, 0), len(tokens)))
        is_step = len(tokens) == 1  # A decode step needs only ranges, and not a whole mask.
        hidden = view.hidden_slots(self._slots_before, start) if masked and is_step else ()
        sight = sight_of(self._slot_indices(end), start, views, trial) if masked and not is_step else None
        layout = table.pages, start, np.array(tokens, np.int32), positions
        inputs = Chunk(*layout, outputs=outputs, adapter=view.adapter, hidden=hidden)
        pass_id = next(self.run.engine.ids.passes)
        rows = [LogitRow(pass_id, index, lasting=lasting) for index in outputs]
        is_special = reads or self._taps or view.steering or self.patches or has_vectors
        if is_special:
            inputs = self._reaching_in(inputs, view, reads, None if trial.tokens else rows[0])
        tiled = self._prefix.tiled_within(first, end)
        tiled += ((own, len(tokens)),) * (trial.tiled and model.backend.picks_kernel)
        work, submitted = self._enqueue(pass_id, inputs, rows, sight, tiled, after, caller)
        if own:
            self._keep_prediction(rows[0], view)
        self._note_computed(end)
        self._trial = len(trial.tokens)
        if self._indices is not None:
            submitted.spans = self._spans_before(work, after)
        submitted.trial, submitted.aside = self._trial, self._aside
        if is_special:
            self._name_inputs(submitted, view, reads)
        self._announce(submitted, caller)
        return rows

    def _submit_last(self, caller: Caller, lasting: bool) -> LogitRow:
        """Submits the only pending token, which must have the current view. Returns its logits.

        Most such tokens see all others and have room in the last page. They skip the questions of `_submit`.
        """
        table, view, position = self._table, self._view, self._computed
        is_special = self._taps or view.steering or self.patches or self._vectors
        is_usual = 0 < position < self.model.usual_length and self._indices is None and not view.hidden
        if is_special or not is_usual or table.lacks(1):
            return self._submit(position + 1, caller, NO_TRIAL, lasting=lasting)[0]
        self.model.backend.check_tokens(tokens := [self.tokens[position]])
        after, row = self._last_write, LogitRow(next(self.run.engine.ids.passes), lasting=lasting)
        table.grow(1)
        arrays = np.array(tokens, np.int32), np.array([position], np.int32)
        inputs = Chunk(table.pages, position, *arrays, None, (0,), None, view.adapter)
        tiled = self._prefix.tiled_within(position, position + 1)
        _, submitted = self._enqueue(row.pass_id, inputs, [row], None, tiled, after, caller)
        self._keep_prediction(row, view)
        self._note_computed(position + 1)
        self._announce(submitted, caller)
        return row

    def _enqueue(
        self,
        pass_id: int,
        inputs: Chunk,
        rows: list[LogitRow],
        sight: Sight | None,
        tiled: Ranges,
        after: WriteId | None,
        caller: Caller,
    ) -> tuple[Pass, events.PassSubmitted]:
        """Gives a pass to the model. Returns it with its event, which the caller must announce."""
        model, owner, level = self.model, self.run.id, LEVELS[self.priority]
        needs = inputs.adapter[:1] if inputs.adapter else ()
        work = Pass(
            pass_id, inputs, rows, sight, None, tiled, owner=owner, queue=self.id, priority=level, reads=needs
        )
        work.long_from = 0 if inputs.long else None
        model.submit(work)
        model.pool.note_write(inputs.pages, inputs.start, inputs.tokens, inputs.positions, pass_id)
        return work, submission(work, model.name, self.id, after, self.priority, caller.site)

    def _keep_prediction(self, row: LogitRow, view: Visibility) -> None:
        """Puts the logits after the context's last token into the cache, if they last."""
        if row.lasting:
            row.conditions = conditions(view)
            if not self._aside:
                self.model.logits.put((row.pass_id, row.index), row)

    def _reaching_in(
        self, inputs: Chunk, view: Visibility, reads: tuple[Read, ...], row: LogitRow | None
    ) -> Chunk:
        """Gives the inputs their vectors, edits and reads. `row` may get the last input's hidden states."""
        backend, first, last = self.model.backend, inputs.positions.item(0), int(inputs.positions.max())
        if reads and 0 < backend.original_length < len(self.tokens):
            inputs = inputs._replace(long=True)  # The whole text's length picks LongRoPE's factors.
        for read in reads if self._indices is not None else ():
            read.columns = self._slot_indices(last + 1)
        if self._taps and row:
            row.outputs = Read("resid_post", range(backend.layers), [last], (backend.hidden_size,))
            reads += (row.outputs,)
        if self._vectors and (embedded := (inputs.tokens == EMBEDDED).nonzero()[0].tolist()):
            given = {index: np.frombuffer(self._vectors[first + index].data, "<f4") for index in embedded}
            vectors = [
                Vector(given[index]) if index in given else None for index in range(len(inputs.tokens))
            ]
            inputs = inputs._replace(vectors=vectors)
        patched = edits_of(self.patches.reaching(first), range(first, last + 1))
        return inputs._replace(edits=(*(view.steering.edits if view.steering else ()), *patched), reads=reads)

    def _name_inputs(self, event: events.PassSubmitted, view: Visibility, reads: tuple[Read, ...]) -> None:
        define, first = self.run.events.definitions, event.position
        event.steering = define.of_steering(view.steering) if view.steering else None
        event.patches = define.of_patches(self.patches.reaching(first))
        rows = (row for row, token in enumerate(event.tokens) if token == EMBEDDED)
        event.given = [(row, define.of_values(self._vectors[first + row])) for row in rows]
        event.reads = [read.point for read in reads]


def conditions(view: Visibility) -> object:
    """Returns what a prediction depends on, besides the slot of its input."""
    return view, view.adapter and view.adapter[0].revision
