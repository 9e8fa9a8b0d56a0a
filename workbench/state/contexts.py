"""Folds the events of a run's contexts into its tree of tokens."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from engine.protocol import events
from engine.protocol.values import ModelInfo
from workbench.state.branches import Branch, Pieces, Reading, Token
from workbench.state.combinations import Combinations
from workbench.state.traces import Trace, Traces, Write
from workbench.traffic.calls import answering, asking

if TYPE_CHECKING:
    from workbench.state.runs import RunState


class Contexts:
    def __init__(self, run: "RunState", models: Mapping[str, ModelInfo], traces: Traces) -> None:
        self.by_id: dict[int, Branch] = {}
        self.steerings: dict[int, tuple[list[int], bytes]] = {}
        self._run = run
        self._models = models
        self._traces = traces
        self.by_model: dict[str, Pieces] = {}
        self._checked: dict[Branch, events.DraftsChecked] = {}  # by its last pass
        self._combinations = Combinations()

    def pieces(self, model: str) -> Pieces:
        if model not in self.by_model:
            self.by_model[model] = Pieces(self._models.get(model))
        return self.by_model[model]

    def open(self, event: events.ContextOpened) -> None:
        run, parent = self._run, self.by_id.get(event.parent or 0)
        number, pieces = len(run.branches) + 1, self.pieces(event.model)
        self.by_id[event.context] = Branch(run, number, pieces, parent, event.length, event.site, event.time)
        run.branches.append(self.by_id[event.context])
        run.moments.open(event, run.branches[-1])

    def apply(self, branch: Branch, event: events.Event) -> None:
        match event:
            case events.TokenChosen():
                self._choose(branch, event)
            case events.TokensAdded():
                content = range(*event.content or (0,))
                for index, token_id in enumerate(event.tokens):
                    token = branch.add(
                        token_id, "message" if index in content else event.origin, event.site, event.time
                    )
                    if event.origin == "appended":
                        self._combinations.claim(token, event)
                    self._run.moments.place(token, event.moment)
                    if token.distribution or token.combination:
                        self._run.note_pick(token)
            case events.DistributionRead():
                source = self._traces.write(event.pass_id, event.row)
                reading = Reading(event.distribution, event.pass_id, source, event.moment)
                branch.note_read(event.length, reading)
                self._combinations.read(event, reading, branch.at((event.length or branch.length) - 1))
                if (graft := self._run.graft) and not graft.anchor:
                    graft.settle(branch.at((event.length or branch.length) - 1))
            case events.DraftsChecked():
                self._checked[branch] = event
            case events.Rewound():
                branch.rewind(event.count, event.moment)
            case events.VisibilityChanged():
                branch.toggle_hidden(event.start, event.end)

    def note(self, event: events.LogitsCombined | events.ToolCalled | events.ToolReturned) -> None:
        """An event of the run that names no single context. Call it before the traffic gets the event."""
        transcript = self._run.transcript
        match event:
            case events.LogitsCombined():
                self._combinations.combine(
                    event, [self.by_id.get(each.context or 0) for each in event.operands]
                )
            case events.ToolCalled():
                transcript.add("tool", asking(event))
            case events.ToolReturned() if call := self._run.activity.open_calls.get(event.call):
                transcript.add("tool" if event.error is None else "tool error", answering(call.event, event))

    def submit(self, event: events.PassSubmitted) -> Trace:
        trace, row = self._traces.add(event, self.steerings), 0
        self._checked.pop(self.by_id[event.queue], None)
        self._combinations.go_on(event.task)
        self.by_id[event.queue].steered |= event.steering is not None
        for context, first, count in event.places or [
            (event.queue, event.position, len(event.tokens) - event.trial)
        ]:
            if (branch := self.by_id.get(context)) and (token := branch.at(first + count - 1)) and count:
                branch.last_write = Write(trace, row + count - 1)
                for offset in reversed(range(count)):
                    if token:
                        self._bind(token, Write(trace, row + offset), token.branch.number == branch.number)
                        token = token.previous
            row += count
        self._trace_imports(trace)
        return trace

    @staticmethod
    def _bind(token: Token, write: Write, anew: bool) -> None:
        write.trace.inputs[write.row] = token
        token.pass_id = token.pass_id or write.trace.event.pass_id
        if anew or not token.write:
            token.write = write

    @staticmethod
    def _trace_imports(trace: Trace) -> None:
        """Imported tokens were the inputs of another run's passes."""
        token, write = trace.inputs[0] and trace.inputs[0].previous, trace.after
        while token and not token.write and write and write.trace.event.tokens[write.row] == token.id:
            token.write = write
            token, write = token.previous, write.before

    def _choose(self, branch: Branch, event: events.TokenChosen) -> None:
        choice, before = event.choice, branch.tip
        source = self._traces.write(event.pass_id, event.row)
        reading = Reading(choice.distribution, event.pass_id, source, event.moment)
        branch.note_read(None, reading)
        if before and reading.source and not reading.source.trace.inputs[event.row]:  # it ran on trial
            self._bind(before, reading.source, False)
        token = branch.add(choice.token, "generated" if choice.sampler else "scored", event.site, event.time)
        token.note_pick(reading, choice)
        self._run.moments.place(token, event.moment)
        self._run.note_pick(token)
        if checked := self._checked.get(branch):
            self._add_rejected(checked, token)

    def _add_rejected(self, checked: events.DraftsChecked, chosen: Token) -> None:
        """The drafts that began in its place with another token."""
        branch, run = chosen.branch, self._run
        if not (checked.tokens and (start := self._traces.write(checked.pass_id, 0))):
            return
        first_row = len(start.trace.inputs) - len(checked.tokens)
        on_trial = chosen.source and chosen.source.trace is start.trace
        node = max(chosen.source.row - first_row, -1) if chosen.source and on_trial else -1
        made = {node: chosen.previous}
        for index, (parent, token_id) in enumerate(zip(checked.parents, checked.tokens, strict=True)):
            if parent in made and (parent, token_id) != (node, chosen.id):
                if branch not in run.drafts:
                    run.drafts[branch] = Branch(
                        run, branch.number, branch.pieces, None, 0, branch.site, branch.opened
                    )
                made[index] = draft = run.drafts[branch].sprout(
                    made[parent], token_id, "draft", chosen.site, chosen.time
                )
                draft.rewound = True
                self._bind(draft, Write(start.trace, first_row + index), True)
