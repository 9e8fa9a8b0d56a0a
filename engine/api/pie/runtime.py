"""`inferlet:core/runtime` and `inferlet:core/kvs`: the run, the engine and its store."""

from engine.api.pie.common import TRAITS
from engine.protocol.values import MAX_VALUE, check_text
from engine.runtime.pending_result import Result
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait

facts = Interface("what both worlds have of the runtime")


@facts.function(Replay.SKIP)
def get_instance_id(run: Run) -> str:
    return run.uuid


@facts.function(Replay.REPEAT)
def get_arguments(run: Run) -> list[str]:
    return run.arguments or []


@facts.function(Replay.REPEAT)
def get_model(run: Run, name: str) -> ServedModel | None:
    return run.resources.model(name) if name in run.engine.models else None


@facts.function(Replay.SKIP)
def get_all_models(run: Run) -> list[str]:
    return list(run.engine.models)


@facts.function(Replay.SKIP)
def get_all_models_with_traits(run: Run, traits: list[str]) -> list[str]:
    return list(run.engine.models) if set(traits) <= set(TRAITS) else []


@facts.function(Replay.REPEAT)
def debug_query(run: Run, query: str) -> Result[str]:
    runs = [each for each in run.manager.live.values() if run.account in (None, each.account)]
    match query:
        case "ping":
            return Result("pong")
        case "get_instance_count":
            return Result(str(len(runs)))
        case "get_server_instance_count":
            return Result("0")  # HTTP inferlets are refused
        case "list_running_instances":
            lines = (f"Instance ID: {each.uuid}, Program Hash: {each.program.digest}" for each in runs)
            return Result("\n".join(lines))
        case "list_in_memory_programs":
            return Result("\n".join(run.engine.programs.linked))
    return Result(f"Unknown query: {query[:1024]}")


interface = Interface("inferlet:core/runtime", facts)
interface.add(Replay.REPEAT, get_version=lambda _: "0.2.0")


@interface.function(Replay.LOCAL)
def set_return(run: Run, value: str) -> None:
    check_text(value, "value", MAX_VALUE)
    run.report.value = value


store = Interface("inferlet:core/kvs")


@store.function(Replay.SKIP, Trait.HARMLESS)
def store_get(run: Run, key: str) -> str | None:
    return run.engine.store.get(run.space, key)


@store.function(Replay.SKIP)
def store_set(run: Run, key: str, value: str) -> None:
    run.events.emit(run.engine.store.write(run.space, key, value))


@store.function(Replay.SKIP)
def store_delete(run: Run, key: str) -> None:
    run.events.emit(run.engine.store.write(run.space, key, None))


@store.function(Replay.SKIP)
def store_exists(run: Run, key: str) -> bool:
    return run.engine.store.get(run.space, key) is not None


@store.function(Replay.SKIP)
def store_list_keys(run: Run) -> list[str]:
    return list(run.engine.store.open_to(run.space))
