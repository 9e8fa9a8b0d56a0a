"""Serves one connection of a Pie client. Each request with a `corr_id` gets one answer."""

import asyncio
import base64
import json
import secrets
import uuid
from collections.abc import Coroutine
from functools import partial
from typing import Any

from engine.protocol import commands
from engine.protocol.errors import EngineError
from engine.protocol.values import ResourceKind, Sender
from workbench.server import log
from workbench.server.auth import Auth, guest, is_guest
from workbench.server.gateway import Gateway
from workbench.server.limits import MALFORMED, Refused
from workbench.server.peer import Peer
from workbench.server.pie import messages
from workbench.server.pie.instances import Instance, Instances
from workbench.server.pie.messages import Envelope, message
from workbench.server.pie.programs import ProgramStore
from workbench.server.pie.uploads import Upload
from workbench.server.users import Identity

_UNLOCKED = "Authenticated (Engine disabled authentication)"  # Clients take any other text for a challenge.
_LOGINS = (messages.Identification, messages.Signature, messages.InternalAuthenticate, messages.Authenticate)
_RESOURCE_TYPES: tuple[ResourceKind, ...] = ("pages", "embeddings", "adapters")
_UNSUPPORTED = {
    messages.LaunchInstanceFromRegistry: "This server has no registry. Upload the program, and launch that.",
    messages.LaunchServerInstance: "This server runs no server inferlets: inferlets have no network.",
    messages.AttachRemoteService: "This server takes no remote services. Its models come from its command line.",
}


class PieSession:
    def __init__(
        self, peer: Peer, gateway: Gateway, auth: Auth, instances: Instances, programs: ProgramStore
    ) -> None:
        self._peer = peer
        self._gateway = gateway
        self._auth = auth
        self._instances = instances
        self._programs = programs
        self._dialect_b = False
        self._claim = secrets.token_urlsafe()  # Without a login, this connection is an account of its own.
        self._challenge: tuple[str, bytes] | None = None  # This is the user's name and the data to sign.
        self._uploads: dict[tuple[int | None, str], Upload] = {}
        self._unanswered: dict[asyncio.Task[None], Envelope] = {}

    @property
    def _who(self) -> Identity:
        return self._peer.identity or guest("", self._claim)

    @property
    def _sender(self) -> Sender:
        return self._who.sender(self._peer.number)

    async def serve(self, data: bytes | str) -> None:
        try:
            while await self._take(data):
                data = await self._peer.receive()
            await self._peer.close(1008, "The login has failed.")
        finally:
            self._peer.open = False
            for upload in self._uploads.values():
                upload.discard()
            for instance in list(self._instances.by_id.values()):
                if instance.peer is self._peer:
                    self._detach(instance)

    def give_up(self, reason: str) -> None:
        """Fails the requests that are under way, because a client would wait for their answers for ever."""
        for task, asked in self._unanswered.items():
            if task.cancel():
                self._answer(asked, False, reason)

    async def _take(self, data: bytes | str) -> bool:
        """Handles one message. Returns False if the session must end."""
        if isinstance(data, str):
            self._answer(Envelope(), False, "Messages must be binary MessagePack, not text.")
            return True
        asked = messages.envelope(data)
        try:
            try:
                request = messages.decode(data)
            except MALFORMED as error:
                raise Refused(f"The request is malformed: {str(error)[:200]}") from None
            if isinstance(request, _LOGINS):
                self._answer(asked, True, await self._log_in(request))
            elif self._auth.locked and not self._peer.identity:
                raise Refused("Log in first: this server requires authentication.")
            elif (result := await self._execute(request, asked)) is not None:
                self._answer(asked, True, result)
        except (Refused, EngineError) as error:
            self._answer(asked, False, str(error))
            return bool(self._peer.identity) or not self._dialect_b
        return True

    def _answer(self, asked: Envelope, successful: bool, text: str) -> None:
        text = text[: messages.LARGEST // 4]
        kind, fields = "response", {"successful": successful, "result": text}
        if asked.corr_id is None:
            if not successful:
                self._post(message("server_event", message=text))
            return
        b = self._dialect_b or asked.detached is not None
        if asked.type == "launch_instance_from_registry" or (asked.type == "launch_instance" and b):
            kind, fields = "instance_launch_result", {"successful": successful, "message": text}
        elif asked.type == "attach_instance":
            kind, fields = "instance_attach_result", {"successful": successful, "message": text}
        self._post(message(kind, corr_id=asked.corr_id, **fields))
        if asked.type == "list_instances":  # A client waits for this list even after a failure.
            self._post(message("live_instances", corr_id=asked.corr_id, instances=[]))

    def _post(self, data: bytes) -> None:
        self._peer.post([data], len(data))

    async def _log_in(self, request: messages.Request) -> str:
        peer, auth = self._peer, self._auth
        dialect_a = isinstance(request, messages.Authenticate)
        if peer.identity:
            return peer.identity.name if dialect_a else "Already authenticated"
        self._dialect_b |= not dialect_a
        match request:
            case messages.Authenticate(token):
                peer.identity = await auth.by_token(token)
                return self._who.name
            case messages.InternalAuthenticate(token):
                peer.identity = await auth.by_secret(token)
            case messages.Identification(name) if not auth.locked:
                peer.identity = guest(name, self._claim)
                return _UNLOCKED
            case messages.Identification(name):
                self._challenge = name, await auth.challenge(name)
                return base64.b64encode(self._challenge[1]).decode()
            case messages.Signature(text) if self._challenge:
                try:
                    signature = base64.b64decode(text, validate=True)
                except ValueError:
                    raise Refused("The signature is not in base64.") from None
                peer.identity = await auth.by_signature(self._challenge[0], signature, self._challenge[1])
            case _:
                raise Refused("A signature must follow an identification.")
        return "Authenticated"

    async def _execute(self, request: messages.Request, asked: Envelope) -> str | None:
        """Returns the answer's text, or None if the request is answered elsewhere or needs no answer."""
        match request:
            case messages.Ping():
                return "Pong"
            case messages.Query(subject, record):
                return await self._query(subject, record)
            case messages.UploadProgram() | messages.UploadBlob():
                return self._upload(request, asked)
            case messages.LaunchInstance():
                self._check_room()
                self._later(asked, self._launch(request, asked))
            case messages.AttachInstance(name):
                self._attach(self._find(name), asked)
            case messages.ListInstances():
                own = [each for each in self._instances.by_id.values() if self._owns(each)]
                room = messages.LARGEST // 8 // (len(own) or 1)
                listed = [
                    {"id": each.id, "arguments": _within(each.arguments, room), "status": each.status}
                    for each in own
                ]
                self._post(message("live_instances", corr_id=asked.corr_id, instances=listed))
            case messages.SignalInstance(name, text):
                await self._attached(name).signal(text)
            case messages.TerminateInstance(name):
                await self._terminate(self._find(name), asked)
                return "Instance terminated"
            case _:
                raise Refused(_UNSUPPORTED[type(request)])
        return None

    def _check_room(self) -> None:
        if len(self._unanswered) + len(self._uploads) >= (most := self._gateway.limits.requests):
            raise Refused(f"A connection can have {most} launches and uploads under way.")

    def _later(self, asked: Envelope, work: Coroutine[Any, Any, str | None]) -> None:
        """Does slow work in a task, and then answers. The work goes on if the connection closes."""

        async def answer() -> None:
            try:
                if (result := await work) is not None:
                    self._answer(asked, True, result)
            except (Refused, EngineError) as error:
                self._answer(asked, False, str(error))
            except Exception:
                log.exception("A request of connection %d has failed.", self._peer.number)
                self._answer(asked, False, "Internal error.")

        self._unanswered[task := self._gateway.spawn(answer())] = asked
        task.add_done_callback(self._unanswered.pop)
        task.add_done_callback(lambda _: work.close())  # The task may be cancelled before the work has begun.

    async def _query(self, subject: str, record: str) -> str:
        if subject == "program_exists":
            return "true" if await self._programs.exists(record, self._who) else "false"
        if subject not in ("model_status", "backend_stats"):
            raise Refused(
                f"There is no subject {subject[:80]!r}; there are program_exists, model_status and backend_stats."
            )
        facts: dict[str, str] = {}
        for model, pools in (await self._gateway.send(commands.ReadStatus())).pools.items():
            for number, (used, capacity) in enumerate(pools[kind] for kind in _RESOURCE_TYPES):
                values = {"capacity": capacity, "available": capacity - used, "used": used}
                facts |= {f"{model}.resource.{number}.{name}": str(value) for name, value in values.items()}
        if subject == "model_status":
            return json.dumps(facts)
        width = max(map(len, facts), default=0)
        return "\n".join(f"{key:{width}}  {value}" for key, value in facts.items())

    def _upload(self, chunk: messages.UploadProgram | messages.UploadBlob, asked: Envelope) -> str | None:
        digest = chunk.program_hash if isinstance(chunk, messages.UploadProgram) else chunk.blob_hash
        if (key := (asked.corr_id, digest[:80])) not in self._uploads:
            self._check_room()
            abandon, gateway = partial(self._abandon, key, asked), self._gateway
            self._uploads[key] = Upload(
                chunk.total_chunks,
                key[1],
                self._who.name,
                gateway.incoming,
                gateway.limits.upload_pause,
                abandon,
            )
        try:
            if (data := self._uploads[key].add(chunk)) is None:
                return None
        except Refused:
            self._uploads.pop(key).discard()
            raise
        upload = self._uploads.pop(key)
        if isinstance(chunk, messages.UploadProgram):
            self._later(asked, self._store(chunk, data, upload))
            return None
        upload.discard()
        self._attached(chunk.instance_id).post(data)
        return "Blob sent to instance"

    def _abandon(self, key: tuple[int | None, str], asked: Envelope) -> None:
        (upload := self._uploads.pop(key)).discard()
        pause = self._gateway.limits.upload_pause
        reason = upload.failure or f"The upload was given up after {pause:g} s without a chunk."
        self._answer(asked, False, reason)

    async def _store(self, last: messages.UploadProgram, data: bytes, upload: Upload) -> str:
        try:
            await self._programs.add(last.program_hash, data, last.manifest, self._who, self._sender)
        finally:
            upload.discard()
        return last.program_hash

    async def _launch(self, request: messages.LaunchInstance, asked: Envelope) -> None:
        launching = partial(self._programs.launch, request, self._who, self._sender)
        instance = await self._instances.launch(launching)
        instance.streams = self._dialect_b or request.detached is not None
        self._answer(asked, True, instance.id)
        if not self._peer.open:
            self._detach(instance)
        elif not request.detached:
            instance.attach(self._peer)
        if instance.streams:
            instance.release()
        else:  # Release 0.1.0 discards a blob that it reads together with the answer.
            catching_up = self._gateway.spawn(self._peer.caught_up())
            catching_up.add_done_callback(lambda _: instance.release())

    def _owns(self, instance: Instance) -> bool:
        return (
            instance.account == self._who.account or instance.peer is self._peer
        ) and not instance.unwanted

    def _find(self, name: str) -> Instance | None:
        """Another user's instance is treated as missing. Without a login, to hold its id is proof enough."""
        try:
            instance = self._instances.by_id.get(str(uuid.UUID(name)))
        except ValueError:
            raise Refused(f"{name[:80]!r} is not an instance's id.") from None
        if not instance or instance.unwanted:
            return None
        return instance if is_guest(instance.account) or self._owns(instance) else None

    def _attached(self, name: str) -> Instance:
        if not (instance := self._find(name)) or instance.peer is not self._peer:
            raise Refused(f"The instance {name[:80]} is not attached to this connection.")
        return instance

    def _attach(self, instance: Instance | None, asked: Envelope) -> None:
        if not instance:
            raise Refused("There is no such instance.")
        if instance.peer:
            raise Refused("The instance is already attached.")
        self._answer(asked, True, "Instance attached")
        instance.attach(self._peer)
        self._instances.settle(instance)

    def _detach(self, instance: Instance) -> None:
        instance.peer = None
        if not instance.streams:  # In dialect A, an instance ends with its connection.
            instance.unwanted = True
            self._gateway.stop(instance.run)

    async def _terminate(self, instance: Instance | None, asked: Envelope) -> None:
        if instance and (self._dialect_b or asked.corr_id is not None or instance.peer is self._peer):
            instance.unwanted = True
            if not instance.end:
                await self._gateway.send(commands.Stop(instance.run))
            self._instances.settle(instance)


def _within(arguments: list[str], room: int) -> list[str]:
    """Cuts the arguments short if necessary, so that the list of instances fits in one message."""
    text = "\0".join(arguments)
    return arguments if len(text) <= room else (text[:room] + "…").split("\0")
