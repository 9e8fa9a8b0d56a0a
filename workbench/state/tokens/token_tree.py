"""Folds the events of a run's contexts into its tree of tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from engine.protocol import events
from engine.protocol.values import ModelInfo
from workbench.state.run_info import RunInfo
from workbench.state.tokens.branches import Branch, Origin, Pieces, Reading, Token, Trace, Write
from workbench.state.tokens.combinations import Combinations
from workbench.state.tokens.moments import Moments
from workbench.state.tokens.traces import Definitions, Traces


@dataclass(eq=False)
class Graft:
    """Ties an exploration to the explored run's token, `stock`. `anchor` is the exploration's copy of it."""

    stock: Token
    anchor: Token | None = None

    def settle(self, anchor: Token | None) -> None:
        """Gives the tokens that the exploration has repeated the kinds and values of their originals."""
        self.anchor = own = anchor
        other: Token | None = self.stock
        while own and other and own.id == other.id:
            own.repeats, own.kind = other.original, other.kind
            own.total, own.bounded, own.combination = other.total, other.bounded, other.combination
            own.distribution, own.choice, own.rescored = other.distribution, other.choice, other.rescored
            own.exact = other.exact
            own, other = own.previous, other.previous


class TokenTree:
    """`on_pick` is called for each token that has a distribution."""

    def __init__(
        self, run: RunInfo, models: Mapping[str, ModelInfo], traces: Traces, on_pick: Callable[[Token], None]
    ) -> None:
        self.run = run
        self.branches: list[Branch] = []
        self.by_id: dict[int, Branch] = {}
        self.drafts: dict[Branch, Branch] = {}  # For each context, a branch holds its rejected drafts.
        self.vocabularies: dict[str, Pieces] = {}
        self.moments = Moments()
        self.graft: Graft | None = None
        self.latest: Token | None = None  # This is the last token that has a distribution.
        self.generated = 0
        self.edition = 0  # It counts the changes to the tokens.
        self.scorings = 0  # It counts those changes that gave old tokens new values.
        self._models, self._traces, self._on_pick = models, traces, on_pick
        self._defined = Definitions()
        self._checked: dict[Branch, events.DraftsChecked] = {}  # Each is from a context's last pass.
        self._combinations = Combinations()

    def pieces(self, model: str) -> Pieces:
        if model not in self.vocabularies:
            self.vocabularies[model] = Pieces(self._models.get(model))
        return self.vocabularies[model]

    def all_branches(self) -> list[Branch]:
        return [*self.branches, *self.drafts.values()]

    def note_scores(self) -> None:
        """Call this when the probabilities of some old tokens have become known."""
        tokens = (token for branch in self.all_branches() for token in branch.tokens)
        for token in sorted(tokens, key=lambda token: token.position):
            token.add_up()
        self.scorings += 1
        self.edition += 1

    def apply(self, event: events.Event) -> bool:
        """Returns whether the event concerns tokens."""
        match event:
            case (
                events.TokenChosen()
                | events.TokensAdded()
                | events.DistributionRead()
                | events.Rewound()
                | events.VisibilityChanged()
                | events.PatchesChanged()
                | events.DraftsChecked()
                | events.PrefixMissed()
            ):
                if branch := self.by_id.get(event.context):  # It is unknown only after a gap.
                    self._change(branch, event)
                    self.edition += 1
            case events.PassSubmitted():
                pass  # The traffic calls `submit`.
            case events.PagesChanged():
                self.moments.change_pages(event)
            case events.Vocabulary():
                self.pieces(event.model).known.update(zip(event.ids, event.pieces, strict=True))
                self.pieces(event.model).special.update(event.special)
            case events.ContextOpened():
                parent, number = self.by_id.get(event.parent or 0), len(self.branches) + 1
                pieces = self.pieces(event.model)
                branch = Branch(self.run, number, pieces, parent, event.length, event.site, event.time)
                self.branches.append(branch)
                self.by_id[event.context] = branch
                self.moments.open(event, branch)
            case events.SteeringDefined() | events.ValuesDefined() | events.PatchDefined():
                self._defined.add(event)
            case events.LogitsCombined():
                branches = [self.by_id.get(each.context or 0) for each in event.operands]
                self._combinations.combine(event, branches)
            case _:
                return False
        return True

    def _note_pick(self, token: Token) -> None:
        self.generated += token.origin != "scored"
        self.latest = token
        self._on_pick(token)

    def _change(self, branch: Branch, event: events.Event) -> None:
        match event:
            case events.TokenChosen():
                self._choose(branch, event)
            case events.TokensAdded():
                content, given = range(*event.content or (0,)), dict(event.given)
                for index, token_id in enumerate(event.tokens):
                    origin: Origin = "message" if index in content else event.origin
                    token = branch.add(token_id, origin, event.site, event.time)
                    if index in given:
                        token.vector = self._defined.values.get(given[index])
                    elif event.origin == "appended":
                        self._combinations.claim(token, event)
                    self.moments.place(token, event.moment)
                    if token.distribution or token.combination:
                        self._note_pick(token)
            case events.DistributionRead():
                source = self._traces.write(event.pass_id, event.row)
                reading = Reading(event.distribution, event.pass_id, source, event.moment)
                branch.note_read(event.length, reading)
                self._combinations.read(event, reading, branch.at((event.length or branch.length) - 1))
                if (graft := self.graft) and not graft.anchor:
                    graft.settle(branch.at((event.length or branch.length) - 1))
            case events.DraftsChecked():
                self._checked[branch] = event
            case events.PrefixMissed():
                branch.note_miss(event.position, event.reason)
            case events.Rewound():
                branch.rewind(event.count, event.moment)
            case events.VisibilityChanged():
                branch.toggle_hidden(event.start, event.end)
            case events.PatchesChanged():
                branch.note_patches(event, self._defined.patches(event.added))

    def submit(self, event: events.PassSubmitted) -> Trace:
        trace, row = self._traces.add(event, self._defined), 0
        self._checked.pop(self.by_id[event.queue], None)
        self._combinations.go_on(event.task)
        self.by_id[event.queue].note_pass(trace)
        if event.aside:
            token = self.by_id[event.queue].at(event.position + len(event.tokens) - 1)
            for row in reversed(range(len(event.tokens))):
                trace.inputs[row], token = token, token and token.previous
            return trace
        places = event.places or [(event.queue, event.position, len(event.tokens) - event.trial)]
        for context, first, count in places:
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
        if write.trace.event.reused and not token.write:
            token.reused = True
            token.branch.reused += 1
        if anew or not token.write:
            token.write = write

    @staticmethod
    def _trace_imports(trace: Trace) -> None:
        """Links imported tokens to their writes, which were inputs of another run's passes."""
        token, write = trace.inputs[0] and trace.inputs[0].previous, trace.after
        while token and not token.write and write and write.trace.event.tokens[write.row] == token.id:
            token.write = write
            token, write = token.previous, write.before

    def _choose(self, branch: Branch, event: events.TokenChosen) -> None:
        choice, before = event.choice, branch.tip
        source = self._traces.write(event.pass_id, event.row)
        reading = Reading(choice.distribution, event.pass_id, source, event.moment)
        branch.note_read(None, reading)
        if before and reading.source and not reading.source.trace.inputs[event.row]:  # It was a trial input.
            self._bind(before, reading.source, False)
        token = branch.add(choice.token, "generated" if choice.sampler else "scored", event.site, event.time)
        token.note_pick(reading, choice)
        self.moments.place(token, event.moment)
        self._note_pick(token)
        if checked := self._checked.get(branch):
            self._add_rejected(checked, token)

    def _add_rejected(self, checked: events.DraftsChecked, chosen: Token) -> None:
        """Adds the drafts that proposed another token in place of `chosen`, and their continuations."""
        branch = chosen.branch
        if not (checked.tokens and (start := self._traces.write(checked.pass_id, 0))):
            return
        first_row = len(start.trace.inputs) - len(checked.tokens)
        on_trial = chosen.source and chosen.source.trace is start.trace
        node = max(chosen.source.row - first_row, -1) if chosen.source and on_trial else -1
        made = {node: chosen.previous}
        for index, (parent, token_id) in enumerate(zip(checked.parents, checked.tokens, strict=True)):
            if parent in made and (parent, token_id) != (node, chosen.id):
                if branch not in self.drafts:
                    self.drafts[branch] = Branch(
                        self.run, branch.number, branch.pieces, None, 0, branch.site, branch.opened
                    )
                draft = self.drafts[branch].sprout(made[parent], token_id, "draft", chosen.site, chosen.time)
                draft.rewound = True
                made[index] = draft
                self._bind(draft, Write(start.trace, first_row + index), True)
