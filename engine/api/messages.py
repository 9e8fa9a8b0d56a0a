"""`workbench:runner/messages`: text between a run and whoever launched it."""

from engine.protocol.events import MessageReceived, MessageSent
from engine.runtime.run import Run
from engine.sandbox.interface import Interface, Refusal

interface = Interface("workbench:runner/messages")


@interface.function
def send(run: Run, text: str, caller: tuple[int, int]) -> None:
    run.charge_output(len(text))
    run.emit(MessageSent(text), run.caller(caller))


@interface.function
def await_mail(run: Run) -> int:
    return run.mailbox.watch()


@interface.function
def take(run: Run, caller: tuple[int, int]) -> str | None:
    mail = run.mailbox.take()
    if mail is None:
        if run.mailbox.closed:
            raise Refusal(None)
        return None
    run.emit(MessageReceived(mail.text), run.caller(caller), mail.cause)
    return mail.text
