"""Drives the engine's debugger as the window does."""

from engine.protocol import commands, events
from engine.protocol.debugging import Breakpoints, LineBreakpoint, ModelBreakpoint, Moment, TapedRun
from engine.protocol.values import Program, Supplies
from tests.support import program


def breakpoints(*points):
    """A number is a line, and a pair is a trigger with its value."""
    lines = [
        LineBreakpoint(each) if isinstance(each, int) else each
        for each in points
        if not isinstance(each, tuple)
    ]
    return Breakpoints(lines, [ModelBreakpoint(*each) for each in points if isinstance(each, tuple)])


def record_of(engine, run):
    own = [event for event in engine.events if event.run == run]
    started = own[0]
    chunks = [event.data for event in own if isinstance(event, events.Taped)]
    fields = started.program, started.source, started.arguments, started.seed, started.component
    return TapedRun(run, started.time, *fields, chunks)


def tokens_of(result):
    return [event.choice.token for event in result.of(events.TokenChosen) if event.choice.sampler]


class Standing:
    """A run or a visit."""

    def ask(self, command, *arguments, **fields):
        return self.engine.ask(command(self.number, *arguments, **fields))

    @property
    def frame(self):
        return self.halt.task, 0

    def variables(self, frame=None):
        return {each.name: each for each in self.ask(commands.ReadScopes, frame or self.frame).locals}

    def locals(self, frame=None):
        return {name: each.text for name, each in self.variables(frame).items()}

    def tasks(self):
        return {each.task: each for each in self.ask(commands.ReadTasks)}

    def evaluate(self, source):
        return self.ask(commands.Evaluate, self.frame, source)

    def execute(self, source):
        return self.ask(commands.Execute, self.frame, source)


class Live(Standing):
    def __init__(self, engine, number):
        self.engine, self.number, self._seen = engine, number, 0

    @classmethod
    def launch(cls, engine, source, *points, arguments=(), step="continue", seed=0):
        source = source if isinstance(source, Program) else program(source)
        return cls(
            engine, engine.ask(commands.Launch(source, list(arguments), seed, breakpoints(*points), step))
        )

    @classmethod
    def branch(cls, engine, run, moment, *points, files=()):
        moment = Moment(moment) if isinstance(moment, int) else moment
        record, supplies = record_of(engine, run), Supplies(files=list(files))
        number = engine.ask(commands.StartWhatIf(record, moment, breakpoints(*points), supplies))
        return cls(engine, number).paused()

    def halts(self):
        """Waits for its next halt, or its end."""
        kinds = events.RunPaused, events.RunEnded
        self.latest = self.engine.wait_for(kinds, self.number, lambda each: each.seq > self._seen)
        self._seen, self.halt = self.latest.seq, getattr(self.latest, "halt", None)
        return self.halt

    def paused(self):
        assert self.halts(), self.latest
        return self

    def step(self, step="continue", **fields):
        self.ask(commands.Resume, step, **fields)
        return self.paused().halt

    def finish(self, **fields):
        self.ask(commands.SetBreakpoints, Breakpoints(exceptions=False))
        self.ask(commands.Resume, **fields)
        return self.engine.finish(self.number)

    def stop(self):
        self.ask(commands.Stop)
        return self.engine.finish(self.number)


class Past(Standing):
    def __init__(self, engine, record, moment=None, back=None, points=()):
        self.engine = engine
        self.record = record_of(engine, record) if isinstance(record, int) else record
        moment = Moment(moment) if isinstance(moment, int) else moment
        self._take(engine.ask(commands.Revisit(self.record, moment, back, breakpoints(*points))))

    def _take(self, visit):
        self.visit, self.number, self.halt = visit, visit.number, visit.halt

    def back(self, how="line"):
        return Past(self.engine, self.record, self.halt.moment, how)

    def step(self, step="continue", **fields):
        self._take(self.ask(commands.Resume, step, **fields))
        return self.halt
