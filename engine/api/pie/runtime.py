"""`inferlet:core/runtime` and `inferlet:core/kvs`: the run, the engine and its store."""

from engine.api.pie.common import TRAITS
from engine.runtime.model import ServedModel
from engine.runtime.results import Result
from engine.runtime.run import OUTPUT_LIMIT, Run
from engine.sandbox.interface import Interface

facts = Interface("what both worlds have of the runtime")


@facts.function
def get_instance_id(run: Run) -> str:
    return run.uuid


@facts.function
def get_arguments(run: Run) -> list[str]:
    return run.arguments or []


@facts.function
def get_model(run: Run, name: str) -> ServedModel | None:
    return run.model(name) if name in run.commons.models else None


@facts.function
def get_all_models(run: Run) -> list[str]:
    return list(run.commons.models)


@facts.function
def get_all_models_with_traits(run: Run, traits: list[str]) -> list[str]:
    return list(run.commons.models) if set(traits) <= set(TRAITS) else []


@facts.function
def debug_query(run: Run, query: str) -> Result[str]:
    runs = [each for each in run.commons.runs.values() if run.user in (None, each.user)]
    match query:
        case "ping":
            return Result("pong")
        case "get_instance_count":
            return Result(str(len(runs)))
        case "get_server_instance_count":
            return Result("0")  # HTTP inferlets are refused
        case "list_running_instances":
            return Result(
                "\n".join(f"Instance ID: {each.uuid}, Program Hash: {each.program.digest}" for each in runs)
            )
        case "list_in_memory_programs":
            return Result("\n".join(run.commons.programs.linked))
    return Result(f"Unknown query: {query[:1024]}")


interface = Interface("inferlet:core/runtime", facts)


@interface.function
def get_version(_: Run) -> str:
    return "0.2.0"


@interface.function
def set_return(run: Run, value: str) -> None:
    if len(value) > OUTPUT_LIMIT:
        raise ValueError(f"the value has {len(value):,} characters; the limit is {OUTPUT_LIMIT:,}")
    run.report.value = value


store = Interface("inferlet:core/kvs")


@store.function
def store_get(run: Run, key: str) -> str | None:
    return run.commons.store.entries.get(key)


@store.function
def store_set(run: Run, key: str, value: str) -> None:
    run.emit(run.commons.store.write(key, value))


@store.function
def store_delete(run: Run, key: str) -> None:
    run.emit(run.commons.store.write(key, None))


@store.function
def store_exists(run: Run, key: str) -> bool:
    return key in run.commons.store.entries


@store.function
def store_list_keys(run: Run) -> list[str]:
    return list(run.commons.store.entries)
