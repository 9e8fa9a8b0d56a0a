"""Components from the command line: other languages, other versions, and what is refused."""

import os
import shutil

import pytest
import wasmtime

from benchmarks.components import javascript_example, python_example
from engine.protocol.errors import EngineError
from engine.protocol.values import Program
from tests.engine.api.pie.support import arguments
from tests.support import EXACT_MODEL, MODEL, cli

PROMPT = "The three primary colours are"


def test_the_python_example_runs_from_the_command_line_and_repeats_with_its_seed(quantized_gguf):
    first, second = (
        cli("run", python_example(), "--model", MODEL, "--seed", 3, "--", PROMPT, 20) for _ in range(2)
    )
    assert (first.returncode, first.stdout) == (0, second.stdout)
    assert first.stdout.startswith(PROMPT)
    assert len(first.stdout.split()) > 12


def test_a_component_gets_help_as_its_own_argument_and_its_error_is_the_exit_status(quantized_gguf):
    result = cli("run", python_example(), "--model", MODEL, "--", "--help")
    assert result.returncode == 1
    assert result.stderr.endswith("app.wasm: expected two arguments: PROMPT and TOKENS\n")


@pytest.mark.skipif(not shutil.which("npm") and not os.environ.get("CI"), reason="needs Node.js")
def test_a_javascript_guest_generates_what_transformers_does(exact_gguf, reference):
    result = cli("run", javascript_example(), "--model", EXACT_MODEL, "--kv-type", "f32", "--", PROMPT, 14)
    prompt = reference.encode(PROMPT)
    expected = reference.tokenizer.decode(prompt + reference.greedy(prompt, 14))
    assert result.stdout == f"{len(prompt)} tokens in, 2 pages\n{expected}\n", result.stderr


def test_stdin_and_files_go_in_and_blobs_are_saved_without_overwriting(small, tmp_path):
    (tmp_path / "in").write_bytes(b"\0\xff")
    (tmp_path / "blob-1.bin").write_bytes(b"older")
    script = """
        message.send_blob(wait(message.receive_blob()).get())
        message.broadcast("void", "")
        message.send(wait(message.receive()).get())
        wait(message.receive_blob())
    """
    options = ["--model", MODEL, "--blob", tmp_path / "in", "--save-blobs", tmp_path]
    result = cli("run", small.path, *options, "--", *arguments(script), stdin="hello\n")
    assert (result.returncode, result.stdout) == (1, "hello\n")
    assert [(tmp_path / f"blob-{n}.bin").read_bytes() for n in (1, 2)] == [b"older", b"\0\xff"]
    assert "warning: Dropped 1 message on the topic 'void': nobody subscribes to it." in result.stderr
    assert "would wait for ever for a blob" in result.stderr
    missing = cli("run", small.path, "--blob", tmp_path / "none")
    assert (missing.returncode, missing.stderr) == (
        2,
        f"pie-workbench: Cannot read {tmp_path}/none: No such file or directory.\n",
    )


def component(
    export="inferlet:core/run", imports="", lowered="", core="", body="", result="(result (error string))"
):
    """A small component, written by hand as a Rust compiler might have it. `lowered` names one import."""
    return wasmtime.wat2wasm(f"""
        (component {imports}
            {f'(core func $call (canon lower (func $host "{lowered}")))' if lowered else ""}
            (core module $main {f'(import "host" "call" (func $call {core}))' if lowered else ""}
                (memory (export "memory") 1)
                (func (export "run") (result i32) {body} i32.const 0))
            (core instance $main (instantiate $main
                {'(with "host" (instance (export "call" (func $call))))' if lowered else ""}))
            (func $run (result {result}) (canon lift (core func $main "run") (memory (core memory $main "memory"))))
            (instance $run (export "run" (func $run)))
            (export "{export}" (instance $run)))
    """)


def calling(interface, function, type_="", core="", body="call $call"):
    imports = f'(import "{interface}" (instance $host (export "{function}" (func {type_}))))'
    return Program("a.wasm", bytes(component(imports=imports, lowered=function, core=core, body=body)))


@pytest.mark.parametrize("export", ["inferlet:core/run", "pie:inferlet/run", "pie:nbi/run"])
def test_each_known_export_is_run(engine, export):
    assert engine.run(Program("a.bin", bytes(component(export)))).events[-1].status == "finished"


@pytest.mark.parametrize("version", ["0.2.0", "0.2.4", "0.2.17"])
def test_any_wasi_0_2_resolves(engine, version):
    guest = calling(
        f"wasi:random/random@{version}", "get-random-u64", "(result u64)", "(result i64)", "call $call drop"
    )
    assert engine.run(guest).failure is None


@pytest.mark.parametrize(
    ("guest", "reason"),
    [
        (
            calling("wasi:http/outgoing-handler@0.2.4", "handle"),
            "wasi:http/outgoing-handler@0.2.4#handle, which is not supported",
        ),
        (calling("inferlet:core/runtime", "get-version"), None),
        (
            calling(
                "inferlet:core/kvs", "store-get", '(param "key" u32)', "(param i32)", "i32.const 1 call $call"
            ),
            "store-get, as (u32), but its type here is (string) -> option<string>",
        ),
        (
            Program("a.wasm", bytes(component(body="unreachable"))),
            "crashed in the sandbox: wasm `unreachable`",
        ),
    ],
    ids=["http", "without the result", "another type", "trap"],
)
def test_imports_link_whatever_they_are_and_only_a_call_can_fail(engine, guest, reason):
    failure = engine.run(guest).failure
    assert reason in failure.message if reason else failure is None


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (wasmtime.wat2wasm("(module)"), "a core WebAssembly module, not a component"),
        (component()[:-30], "it is truncated"),
        (b"", "it is truncated"),
        (b"<html>", "it is not WebAssembly"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (component("pie:core/run"), "built for Pie 0.3 or later (it exports pie:core/run)"),
        (component("wasi:cli/run@0.2.0"), "a WASI command-line program"),
        (component("wasi:http/incoming-handler@0.2.4"), "an HTTP server"),
        (component("my:own/world"), "a component of another world (it exports my:own/world)"),
        (component(result="u32"), "has no function run: () -> result<_, string>"),
    ],
    ids=range(10),
)
def test_what_cannot_run_is_refused_with_what_it_is_and_what_can(engine, data, what):
    with pytest.raises(EngineError) as refusal:
        engine.launch(Program("a.WASM", bytes(data)))
    assert what in str(refusal.value)
    assert "inferlet:core/run (Pie 0.2) or pie:inferlet/run (Pie 0.1.1)" in str(refusal.value)


def test_a_damaged_component_is_refused_with_exit_status_2(tmp_path, quantized_gguf):
    (tmp_path / "a.wasm").write_bytes(bytes(component()).replace(b"\x41\0\x0b", b"\x42\0\x0b"))
    result = cli("run", tmp_path / "a.wasm", "--model", MODEL)
    assert result.returncode == 2
    assert "Cannot run a.wasm: it is not a valid component (" in result.stderr
    assert "type mismatch" in result.stderr


def test_blobs_that_make_the_run_wait_for_its_reader_all_arrive_with_the_texts_between_them(small, tmp_path):
    (tmp_path / "in").write_bytes(bytes(40 << 20))
    script = """
        blobs = [wait(message.receive_blob()).get() for _ in range(5)]
        for number, blob in enumerate(blobs):
            message.send(str(number))
            message.send_blob(blob)
    """
    options = ["--model", MODEL, *["--blob", tmp_path / "in"] * 5, "--save-blobs", tmp_path]
    assert cli("run", small.path, *options, "--", *arguments(script)).stdout.split() == [*"01234", "null"]
    assert [file.stat().st_size for file in tmp_path.glob("blob-*")] == [40 << 20] * 5


@pytest.mark.parametrize("kind", ["stream", "future"])
def test_an_import_that_takes_a_stream_ends_only_its_run(engine, kind):
    guest = wasmtime.wat2wasm(f"""
        (component
            (type $carrier ({kind} u8))
            (import "wasi:cli/stdout@0.3.0" (instance $host (export "write" (func (param "data" ({kind} u8))))))
            (core func $write (canon lower (func $host "write")))
            (core func $new (canon {kind}.new $carrier))
            (core module $main
                (import "host" "write" (func $write (param i32)))
                (import "host" "new" (func $new (result i64)))
                (memory (export "memory") 1)
                (func (export "run") (result i32) call $new i32.wrap_i64 call $write i32.const 0))
            (core instance $main (instantiate $main
                (with "host" (instance (export "write" (func $write)) (export "new" (func $new))))))
            (func $run (result (result (error string)))
                (canon lift (core func $main "run") (memory (core memory $main "memory"))))
            (instance $run (export "run" (func $run)))
            (export "inferlet:core/run" (instance $run)))
    """)
    assert "stdout@0.3.0#write; streams" in engine.run(Program("a.wasm", bytes(guest))).failure.message
