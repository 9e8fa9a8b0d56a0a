"""Answers the routes that need no run: the models, the tokenizer and the server's health."""

import time
from typing import Any

from msgspec import Struct

from engine.protocol.commands import Detokenize, ReadTokenizer, Tokenize
from workbench.server.endpoint.bodies import decode, wrong
from workbench.server.endpoint.call import Call
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.models import Served
from workbench.server.endpoint.settings import Count

_STARTED = int(time.time())


async def health(call: Call) -> object:
    if trouble := call.models.trouble() or (
        None if call.models.listed() else "The server has no model loaded."
    ):
        raise ApiError(503, trouble, code="engine_unavailable")
    return {"status": "ok"}


async def models(call: Call) -> object:
    await call.models.ready()
    listed = call.models.listed()
    return {
        "object": "list",
        "data": [_described(each) for each in listed.values()],
        "has_more": False,
        "first_id": next(iter(listed), None),
        "last_id": next(reversed(listed), None),
    }


async def model(call: Call) -> object:
    return _described(await call.model(""))


def _described(served: Served) -> dict[str, Any]:
    """It has the fields of both APIs. Clients look for the context's length under three names."""
    return {
        "id": served.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "pie-workbench",
        "type": "model",
        "display_name": served.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
        **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), served.context_length),
    }


class _Text(Struct):
    prompt: str
    model: str = ""
    add_special_tokens: bool = True


class _Tokens(Struct):
    tokens: list[Count]
    model: str = ""


async def tokenize(call: Call) -> object:
    body = decode(call.body, _Text)
    served = await _tokenizer(call, body.model)
    tokens = await call.ask(
        Tokenize(served.info.name, body.prompt, body.add_special_tokens), served, "prompt"
    )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.context_length}


async def detokenize(call: Call) -> object:
    body = decode(call.body, _Tokens)
    served = await _tokenizer(call, body.model)
    return {"prompt": await call.ask(Detokenize(served.info.name, body.tokens), served, "tokens")}


async def tokenizer_info(call: Call) -> object:
    served = await _tokenizer(call, "")
    return await call.ask(ReadTokenizer(served.info.name), served)


async def _tokenizer(call: Call, name: str) -> Served:
    """lm-eval names no model here. With the default model's ids, it would score another model on nonsense."""
    served = await call.model(name)
    names = list(dict.fromkeys(each.info.name for each in call.models.listed().values()))
    if len(names) > 1 and not (name or call.named):
        raise wrong("model", f"is required, since several are loaded: {', '.join(names)}")
    return served


async def embeddings(_: Call) -> object:
    message = "This server gives no embeddings, because it runs only models that generate text."
    raise ApiError(400, message, code="unsupported")
