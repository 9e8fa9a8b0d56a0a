"""Makes a chat of a request that a server's endpoint has answered."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from engine.protocol.values import ModelInfo
from workbench.client.chat import Part, Request
from workbench.state.chat.reply import Reply
from workbench.state.chat.setup import Imported, Responder, Setup, Thinking
from workbench.state.chat.tree import ROOT, Chat, Head, Origin, Turn
from workbench.state.session.run_state import RunState
from workbench.state.workspace.samplers import CONTROLS, Chosen, arguments_of

_SWITCHES = "enable_thinking", "thinking"
_IN_THE_FORM = {*CONTROLS, "stop", "thinking_budget"}


def model_of(run: RunState, request: Request) -> ModelInfo | None:
    return next((each for each in run.models if request.model in (None, each.name)), None)


def samplers_of(settings: Mapping[str, Any], model: ModelInfo | None) -> Chosen:
    """What the window would turn on by itself is set as `generate` has it, unless the request has set it."""
    usual = arguments_of({}, model.recommended if model else {})
    chosen: Chosen = {"temperature": 1.0}
    chosen |= {name: off for name in usual if (off := CONTROLS[name].off) is not None}
    chosen |= {name: settings[name] for name in CONTROLS if isinstance(settings.get(name), int | float)}
    stop = settings.get("stop")
    return chosen | ({"stop": [stop] if isinstance(stop, str) else list(stop)} if stop else {})


def _setup(request: Request, system: str, model: ModelInfo | None, program: str) -> Setup:
    switch = request.template.get(_SWITCHES[0])
    thinking: Thinking = "default" if switch is None else "on" if switch else "off"
    samplers, budget = samplers_of(request.settings, model), request.settings.get("thinking_budget")
    name, source = (model.name, model.source) if model else (None, "")
    imported = Imported(
        request.tools,
        {key: value for key, value in request.settings.items() if key not in _IN_THE_FORM},
        {key: value for key, value in request.template.items() if switch is None or key not in _SWITCHES},
    )
    responder = Responder(name, source, samplers, thinking, budget)
    return Setup(system, program=program, first=responder, imported=imported)


def chat_of(run: RunState, request: Request, program: str) -> Chat:
    """`program` is the file of the chat program, or empty for the default one."""
    assert run.request
    model = model_of(run, request)
    system = [each.content for each in itertools.takewhile(lambda it: it.role == "system", request.messages)]
    chat = Chat(
        Head(
            title=run.request.words[:60],
            setup=_setup(request, "\n\n".join(system), model, program),
            from_request=True,
        )
    )
    last, begun = ROOT, None
    for message in request.messages[len(system) :]:
        turn = Turn(parent=last, role=message.role, content=message.content, reasoning=message.reasoning)
        if message.open:
            begun = turn
            continue
        if message.role == "assistant":  # With an ending, the turn is not taken for one that the user typed.
            turn = replace(turn, ending="tool_calls" if message.tool_calls else "stop")
        calls = chat.pending_calls(last) if message.role == "tool" else []
        last = chat.add(replace(turn, tool_calls=message.tool_calls, tool=calls[0].name if calls else "")).id
    reply = Reply(begun or Turn(parent=last, role="assistant"))
    reply.run, reply.answer = run, run.request.answer
    if begun and request.only_new:  # A turn's tokens must cover all of it, so this one keeps none.
        reply.answer = whole = copy.copy(reply.answer)
        whole.parts, whole.ids = [Part(begun.reasoning, begun.content), *whole.parts], []
    if model:
        own = run.program * bool(program), program
        reply.begin(Origin(model.name, model.digest, request.settings, request.template, run.seed, 0, *own))
    chat.add(reply.finished())
    return chat
