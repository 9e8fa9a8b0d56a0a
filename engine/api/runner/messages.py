"""`workbench:runner/messages`: text between a run and whoever launched it."""

from engine.protocol.events import MessageReceived
from engine.runtime.run import Run
from engine.sandbox.interface import Interface, Refusal

interface = Interface("workbench:runner/messages")


@interface.function
def send(run: Run, text: str, caller: tuple[int, int]) -> None:
    run.send(text, run.caller(caller))


@interface.function
def await_mail(run: Run) -> int:
    def arrived() -> None:
        run.tickets.resolve(ticket, None)

    ticket = run.tickets.issue(lambda: run.mailbox.forget(arrived))
    run.mailbox.listen(arrived)
    return ticket


@interface.function
def take(run: Run, caller: tuple[int, int]) -> str | None:
    mail = run.mailbox.take()
    if mail is None:
        if run.mailbox.closed:
            raise Refusal(None)
        return None
    run.emit(MessageReceived(mail.content), run.caller(caller), mail.cause)
    return mail.content
