"""Gives a route what it may use of one HTTP request and of the server."""

from typing import NamedTuple

from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Sender
from workbench.server.endpoint.errors import ApiError, engine_lost, model_gone
from workbench.server.endpoint.models import Models, Served
from workbench.server.users import Identity


class Call(NamedTuple):
    route: str
    client: str  # This is the `User-Agent` header.
    body: bytes
    named: str  # The URL names this model, in its path or its query.
    identity: Identity
    connection: int
    models: Models

    @property
    def sender(self) -> Sender:
        return self.identity.sender(self.connection)

    async def model(self, name: str) -> Served:
        return await self.models.find(name or self.named)

    async def ask(self, command: Command[Result], served: Served, field: str | None = None) -> Result:
        """The command is about the `served` model. If the engine refuses it, the request's `field` is at fault."""
        try:
            return await self.models.ask(command, self.sender)
        except EngineDied as error:
            raise engine_lost(str(error)) from None
        except EngineError as error:
            if not self.models.is_loaded(served.info.name):
                raise model_gone(served.info.name) from None
            raise ApiError(400, str(error), field) from None
