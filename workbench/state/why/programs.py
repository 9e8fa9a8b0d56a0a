"""Writes the inferlets that answer the Why panel's questions. Each runs as it is, without arguments."""

import textwrap
from collections.abc import Iterator

import numpy as np

from workbench.state.why.question import Cell, Map, Plan
from workbench.state.why.subject import Setting, Stretch, Subject, text_of

_TILE = 64  # This many tokens, if they are added together, take the tiled attention kernel.
_MOST_AT_ONCE = 16
_GENERATED = 32
_QUOTED = 80  # A comment quotes at most this many characters.

_CONTEXT = '''
def context(changes: dict[int, list[int]]) -> inferlet.Context:
    """Builds the run's context. `changes` puts other tokens, or none, at some positions."""

    def part(start: int, end: int) -> list[int]:
        return [token for at in range(start, end) for token in changes.get(at, [PROMPT[at]])]

    ctx = inferlet.Context(inferlet.model(MODEL))
    ctx.priority = "low"
{steps}
    return ctx
'''
_MEASURE = """
async def measure(ctx: inferlet.Context) -> float:
    return sum(await ctx.score(ANSWER)){rival}
"""
_MEASURE_LONG = """
async def measure(ctx: inferlet.Context) -> float:
    total = 0.0
    with ctx.fork() as twin:
        for tokens in itertools.batched(ANSWER, 63):  # More at once would round differently.
            total += sum(await twin.score(tokens))
            twin.extend(tokens)
    return total{rival}
"""
_LEAVE_OUT = """
async def main() -> float:
    whole = context({{}})
    baseline = await measure(whole)
    inferlet.log(text="(the whole prompt)", value=baseline)

    async def leave_out(column: int) -> None:
        start, end = SPANS[column]
        with context(dict.fromkeys(range(start, end), [])) as ctx:  # It reuses the pages before `start`.
            value = await measure(ctx)
        text = whole.model.detokenize(PROMPT[start:end], continues=True)
        inferlet.log(column=column, text=text, value=value, change=value - baseline)

    await inferlet.map(leave_out, range(len(SPANS))[::-1], limit={limit})
    return baseline
"""
_MAP = """
async def main() -> float:
    whole{second} = context({{}}){second_context}
    layers, columns = {layers}, {columns}
    baseline = await measure(whole)
    inferlet.log(value=baseline, {second_value}layers=layers, columns=columns)

    async def try_out({column}: int) -> None:
        with whole.fork() as ctx:
            change(ctx, layer, {column}{source})
            value = await measure(ctx)
        inferlet.log(layer=layer, {column}={column}, value=value, change=value - baseline)

    for done, layer in enumerate(reversed(layers)):
        inferlet.progress(done * columns, len(layers) * columns){read}
        await inferlet.map(try_out, range(columns), limit={limit})
    return baseline
"""
_PARTNERS = """
# Each position is patched from the last token that stands in its place.
ENDS = itertools.accumulate(len(SECOND.get(at, [token])) for at, token in enumerate(PROMPT))
PARTNERS = {at: end - 1 for at, end in enumerate(ENDS) if SECOND.get(at) != []}"""
_GENERATE = """
async def main() -> str:
{steps}
    before, after = await asyncio.gather(*(ctx.generate({count}, temperature=0) for ctx in (whole, changed)))
    inferlet.log(before=before, after=after)
    return after
"""


def measuring(plan: Plan) -> str:
    """The program logs the baseline, and then a row for each span or cell."""
    subject, parts, rival = plan.subject, plan.question.parts, plan.question.rival
    data = [*_listed("ANSWER", [token.id for token in subject.answer], text_of(subject.answer))]
    if rival is not None:
        data += _listed("RIVAL", [rival], subject.pieces[rival].decode(errors="replace"))
    measure = (_MEASURE_LONG if len(subject.answer) >= _TILE else _MEASURE).format(
        rival=" - sum(await ctx.score(RIVAL))" * (rival is not None)
    )
    # The contexts that run at once take at most half of the pool.
    length = len(subject.prompt) + len(subject.answer) + subject.model.page_size
    limit = min(max(subject.model.pages * subject.model.page_size // (2 * length), 1), _MOST_AT_ONCE)
    effect = "logs how the log-probability of ANSWER" + " against RIVAL" * (rival is not None) + " changes"
    if not isinstance(parts, Map):
        data += _listed("SPANS", plan.spans)
        main = _LEAVE_OUT.format(limit=limit)
        return _program(f"Leaves out each {parts} in turn, and {effect}.", subject, data, measure, main)
    patches = plan.second is not None
    main = _MAP.format(
        second=", second" * patches,
        second_context=", context(SECOND)" * patches,
        second_value="second=await measure(second), " * patches,
        layers="whole.model.attention_layers"
        if parts.point in ("z", "attn_out")
        else "list(range(whole.model.layers))",
        columns="whole.model.heads" if parts.of_heads else "len(SPANS)",
        column="head" if parts.of_heads else "column",
        source=", source" * patches,
        read=f'\n        source = await second.read("{parts.point}", layer)' * patches,
        limit=limit,
    )
    what = "each head" if parts.of_heads else f"{parts.point} at each position"
    deed = f"Patches {what} from a second prompt" if patches else f"Sets {what} to zero"
    data += _map_data(plan, parts)
    return _program(f"{deed}, and {effect}.", subject, data, measure, _change(plan, parts), main)


def generating(plan: Plan, cell: Cell) -> str:
    """The program generates greedily in the answer's place: first as it is, and then with one change."""
    subject, parts, (layer, column) = plan.subject, plan.question.parts, cell
    if isinstance(parts, Map):
        source = f', await context(SECOND).read("{parts.point}", {layer})' * (plan.second is not None)
        steps = ["whole, changed = context({}), context({})", f"change(changed, {layer}, {column}{source})"]
        data, functions, deed = _map_data(plan, parts), [_change(plan, parts)], "with one patch"
    else:
        start, end = plan.spans[column]
        steps = [
            f"left_out = range({start}, {end})  # {_quoted(text_of(subject.prompt[start:end]))}",
            "whole, changed = context({}), context(dict.fromkeys(left_out, []))",
        ]
        data, functions, deed = [], [], f"without one {parts}"
    main = _GENERATE.format(steps=_indented(steps), count=max(_GENERATED, len(subject.answer)))
    return _program(f"Continues the prompt greedily, as it is and {deed}.", subject, data, *functions, main)


def _map_data(plan: Plan, parts: Map) -> list[str]:
    lines = [] if parts.of_heads else [*_listed("SPANS", plan.spans)]
    if plan.second:
        lines += ["# In the second prompt, these tokens stand in the place of those positions.", "SECOND = {"]
        for position, ids in plan.second.changes.items():
            old = text_of(plan.subject.prompt[position : position + 1])
            new = b"".join(plan.subject.pieces[each] for each in ids).decode(errors="replace")
            lines.append(f"    {position}: {ids},  # {_quoted(old)} becomes {_quoted(new)}")
        lines.append("}" + _PARTNERS)
    return lines


def _change(plan: Plan, parts: Map) -> str:
    """Writes the function that applies one cell's patch."""
    column, head = ("head", ", head") if parts.of_heads else ("column", "")
    positions = "range(*SPANS[column])"
    if parts.last_only:
        positions = "[len(PROMPT) - 1]"
    elif parts.of_heads:
        positions = "range(min(SECOND), len(PROMPT))" if plan.second else "None"
    if plan.second:
        steps = [
            f"positions = [at for at in {positions} if at in PARTNERS]",
            f"values = source[[PARTNERS[at] for at in positions]]{'[:, head]' * parts.of_heads}",
            f'ctx.patch("{parts.point}", layer, values, positions{head})',
        ]
    else:
        steps = [
            f'ctx.patch("{parts.point}", layer, 0, positions={positions}{", head=head" * parts.of_heads})'
        ]
    source = ", source: inferlet.Array" * (plan.second is not None)
    return (
        f"def change(ctx: inferlet.Context, layer: int, {column}: int{source}) -> None:\n{_indented(steps)}"
    )


def _program(purpose: str, subject: Subject, data: list[str], *functions: str) -> str:
    vectors = list(dict.fromkeys(v for each in subject.stretches for _, v in each.setting.steering))
    steps, setting = [], Setting()
    for stretch in subject.stretches:
        steps += [*_set_up(setting, stretch.setting, vectors), *_add(stretch)]
        setting = stretch.setting
    prompt = _listed("PROMPT", [token.id for token in subject.prompt], text_of(subject.prompt))
    blocks = [
        "\n".join([f"MODEL = {subject.model.name!r}", *prompt, *data]),
        _CONTEXT.format(steps=_indented(steps)),
        *functions,
    ]
    for number, vector in enumerate(vectors, 1):
        values = ", ".join(map(str, np.frombuffer(vector, np.float32)))
        blocks.append("\n".join(_listed(f"STEERING_{number}", f"[{values}]")))
    body = "\n\n\n".join(block.strip("\n") for block in blocks)
    modules = "".join(f"import {name}\n" for name in ("asyncio", "itertools") if f"{name}." in body)
    return f'"""{purpose}"""\n\n{modules}{chr(10) * bool(modules)}import inferlet\n\n{body}\n'


def _set_up(old: Setting, new: Setting, vectors: list[bytes]) -> Iterator[str]:
    kept = old.hidden
    if not all(any(a <= low and high <= b for a, b in new.hidden) for low, high in old.hidden):
        kept = ()
        yield "ctx.reveal()"
    for low, high in sorted(set(new.hidden) - set(kept)):
        yield f"ctx.hide(len(part(0, {low})), len(part(0, {high})))"
    if new.lora != old.lora:
        yield f"ctx.use_adapter({new.lora!r})"
    for layer in sorted(dict(old.steering).keys() - dict(new.steering).keys()):
        yield f"ctx.steer({layer}, None)"
    for layer, vector in sorted(set(new.steering) - set(old.steering)):
        yield f"ctx.steer({layer}, inferlet.Vector(STEERING_{vectors.index(vector) + 1}, ctx.model))"


def _add(stretch: Stretch) -> Iterator[str]:
    """Each token gets the attention kernel that it had in the run, so that the baseline rounds as the run did."""
    part, long = f"part({stretch.start}, {stretch.end})", stretch.end - stretch.start >= _TILE
    if stretch.tiled and not long:
        yield f"ctx.extend({part} + [0] * {_TILE})  # The run added these in a long text, which rounds differently."
        yield f"ctx.rewind({_TILE})"
    elif long and not stretch.tiled:
        yield f"for tokens in itertools.batched({part}, {_TILE - 1}):  # More at once would round differently."
        yield "    ctx.extend(tokens)"
    elif stretch.start < stretch.end:
        yield f"ctx.extend({part})"


def _listed(name: str, value: object, text: str | None = None) -> Iterator[str]:
    if text is not None:
        yield f"# {_quoted(text)}"
    yield from textwrap.wrap(f"{name} = {value}", 100, subsequent_indent="    ", break_on_hyphens=False)


def _quoted(text: str) -> str:
    """`repr` escapes line ends, so the text cannot leave its comment."""
    return repr(text if len(text) <= _QUOTED else f"{text[: _QUOTED // 2]} … {text[-_QUOTED // 2 :]}")


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)
