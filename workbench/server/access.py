"""Decides which commands a remote client may send. Any that is not listed here needs an administrator."""

from collections.abc import Callable
from typing import Any

from engine.protocol import commands
from engine.protocol.errors import EngineError
from engine.protocol.spaces import Name
from workbench.server.users import Identity

_FOR_ALL = (
    *(commands.Tokenize, commands.Detokenize, commands.ReadTokenizer),
    *(commands.Describe, commands.Launch, commands.Revisit, commands.StartWhatIf),
    *(commands.CheckBreakpoint, commands.ListHostCalls, commands.ReadVocabulary, commands.ReadAdapter),
    *(commands.ReadLogits, commands.ReadAttention, commands.ReadLens, commands.Score),
    *(commands.ForgetPrefixes, commands.DebugRequests, commands.UploadFile),
)
_ON_A_RUN = (
    *(commands.Stop, commands.SendMessage, commands.SendBlob, commands.CloseInput, commands.SetPriority),
    *(commands.SetBreakpoints, commands.Pause, commands.Resume, commands.ReadCalls, commands.ReadTasks),
    *(commands.ReadScopes, commands.ReadChildren, commands.Evaluate, commands.Execute),
    *(commands.AnswerTool, commands.AnswerModule),
)
_THE_SERVERS_OWN = (
    *(commands.HoldRun, commands.Cancel, commands.TouchWorkers, commands.ClearSpace),
    *(commands.ReportRefusal, commands.GiveUpWorkers),
)


def permits(command: commands.Command[Any], who: Identity, owns: Callable[[int], bool]) -> bool:
    """Raises EngineError for a forbidden command. Returns False for a `Stop` of another user's run.

    That `Stop` is ignored, because it must look like one for a run that has ended.
    """
    if isinstance(command, _THE_SERVERS_OWN):
        raise EngineError("That command is the server's own.")
    if isinstance(command, commands.Launch) and command.request:
        raise EngineError("Only the server's endpoint launches a run for a request.")
    if who.admin or isinstance(command, _FOR_ALL):
        return True
    match command:
        # A client's own template would run as code on the server.
        case commands.RenderChat(chat_template=None):
            return True
        case (
            commands.Publish(topic=name)
            | commands.ReadStore(key=name)
            | commands.WriteStore(key=name)
            | commands.ReleaseExport(name=name)
        ):
            if command.space is None or Name(name, command.space).is_open_to(who.space):
                return True
            raise EngineError("Only the server's administrator may reach into another user's space.")
        case commands.Stop(run):
            return owns(run)
        case commands.PauseEngine() | commands.StepEngine():
            raise EngineError("Only the server's administrator may pause its whole engine.")
    if not isinstance(command, _ON_A_RUN):
        raise EngineError("Only the server's administrator may manage its models and read its files.")
    if not owns(command.run):
        raise EngineError(
            f"Run {command.run} is not running." if command.run > 0 else "That visit to the past has ended."
        )
    return True
