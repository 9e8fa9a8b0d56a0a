"""Whatever a parser is given, it gives the right value or its own kind of error."""

import codecs
import copy
import encodings.aliases
import io
import itertools
import sqlite3
import zlib
from contextlib import closing, suppress

import msgpack
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.models.header import read_header
from engine.protocol import commands, events, wire
from engine.protocol.source import decode_source, encode_source
from engine.protocol.wasm import check_component
from engine.resources import masks
from tests.engine.api.pie.support import CURRENT, Guest
from tests.inferlets.sdk.test_tables import CLEAN, read
from tests.support import Engine, program
from tests.workbench.state.test_recordings import BUSY, record, replayed, state
from workbench.recordings.format import RecordingError
from workbench.remote import frames
from workbench.state.workspace.launch_form import LaunchForm

EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 20), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=4
)


def edited(data, edits, within=1 << 20):
    for at, cut, new in edits:
        at %= min(len(data), within) + 1
        data = data[:at] + new + data[at + cut :]
    return data


def pieces_of(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=30).map("".join)


@pytest.fixture(scope="module")
def small(tiny):
    with Engine(tiny, kv_tokens=1024, threads=1) as engine:
        yield engine


RUNS = st.lists(st.integers(0, 6) | st.just(2**32 - 1), max_size=6)


@given(
    st.lists(RUNS, min_size=1, max_size=6),
    st.lists(st.booleans(), min_size=12, max_size=12),
    st.integers(0, 6),
)
def test_run_lengths_and_their_record_give_the_mask_that_they_spell(rows, known, start):
    size, known = start + len(rows), np.array(known[: start + len(rows)])
    expected = np.zeros((len(rows), size), bool)
    for index, runs in enumerate(rows):
        flags = [number % 2 == 0 for number, run in enumerate(runs) for _ in range(min(run, size))]
        flags = flags[: start + index + 1]
        expected[index, : len(flags)] = flags
    causal = np.tri(len(rows), size, start, dtype=bool)
    sight = masks.by_runs(rows, start, known)
    assert ((sight(0, len(rows)) if sight else causal) == expected & known).all()
    recorded = causal.copy()
    for first, edges in masks.flips(sight, start, len(rows), None) if sight else ():
        recorded[first:] = causal[first:] ^ (np.searchsorted(edges, range(size), "right") % 2 == 1)
    assert (recorded == expected & known).all()


def test_texts_bytes_and_lists_cross_into_a_guest_and_back_unchanged(small):
    guest = Guest(small, CURRENT)
    run = guest.launch("""
        while True:
            text, blob = wait(message.receive()).get(), wait(message.receive_blob()).get()
            kvs.store_set(text[:9], text)
            message.send_blob(common.Blob(blob.read(0, blob.size())))
            message.send(kvs.store_get(kvs.store_list_keys()[0]))
            kvs.store_delete(text[:9])
    """)

    @given(st.text(), st.binary(max_size=70) | st.binary(min_size=60, max_size=5000))
    def check(text, data):
        small.take_events()
        small.client.request(commands.SendBlob(run, data))
        small.ask(commands.SendMessage(run, text))
        assert small.wait_for(events.MessageSent, run).text == text
        assert small.wait_for(events.BlobSent, run).data == data

    check()
    small.ask(commands.Stop(run))


@given(st.lists(st.text(), max_size=4), st.integers(0, 200))
def test_a_stream_that_is_cut_anywhere_gives_its_whole_frames_and_no_more(errors, cut):
    sent = [wire.framed(wire.Reply(1, error=text)) for text in errors]
    stream = io.BytesIO(b"".join(sent)[:cut])
    found = [wire.decode_frame(data).error for data in iter(lambda: wire.read_frame(stream), None)]
    assert found == errors[: sum(end <= cut for end in itertools.accumulate(map(len, sent)))]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-1, 1)), max_size=3))
def test_pieces_join_into_the_frames_that_were_cut(sizes):
    sent = [bytes(range(251)) * 2100 for _ in sizes]
    sent = [
        data[: max(1, count * frames.PIECE + more)] for data, (count, more) in zip(sent, sizes, strict=True)
    ]
    joiner = frames.Joiner()
    assert list(filter(None, (joiner.add(piece) for data in sent for piece in frames.pieces(data)))) == sent


TYPES = st.recursive(
    st.sampled_from(
        ["int", "str", "float", "bool", "None", "inferlet.File", "dict", "A", "B", "...", "'A'", "1"]
    )
    | st.sampled_from(["Literal[1, 'a']", "Literal[()]", "Literal[None]", "Literal[[1]]", "Literal[1e999]"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["list[{}]", "Optional[{}]", "{} | None", "{!r}", "list[{0}, {0}]"]),
        inner,
    ),
    max_leaves=4,
)
VALUES = st.recursive(
    st.sampled_from(
        ["None", "True", "-1", "2**70", "1" * 30, "1e999", "1j", "b''", "'\\ud800'", "'田'", "A", "f()"]
    ),
    lambda inner: st.builds(
        str.format, st.sampled_from(["[{}]", "({},)", "{{{}}}", "-{}", "[{0}, 'a']"]), inner
    ),
    max_leaves=3,
)
WORDS = (
    st.sampled_from(["--a", "--no-a", "--a=", "--", "-", "1", "1,", "nan", "true", "a", "9" * 5000])
    | st.text()
)


def test_any_signature_and_arguments_give_a_form_or_a_reason(small):
    @given(TYPES | VALUES, st.none() | TYPES, st.none() | VALUES, VALUES, st.lists(WORDS, max_size=3))
    def check(alias, kind, default, doc, words):
        parameter = "a" + (f": {kind}" if kind else "") + (f" = {default}" if default else "")
        source = f"A = {alias}\nB = B\nasync def main({parameter}):\n    {doc}\n"
        found = small.ask(commands.Describe(program(f"{doc}\n{source}"), words))
        assert found.signature or found.failure
        if found.failure:
            assert found.failure.kind in ("arguments", "syntax"), found.failure
        if found.signature:
            assert len(LaunchForm().settings(found.signature.parameters)) == 1

    check()


@given(
    st.sampled_from(["t.csv", "t.tsv", "t.json", "t.jsonl", "t.txt"]),
    pieces_of(*',;\t"\r\n|a1 []{}:\\\0', '"a"', "sep=", "\ufeff", "null", "NaN", "9" * 5000, "[" * 2000).map(
        str.encode
    )
    | st.builds(
        edited, st.sampled_from([CLEAN.encode(each) for each in ("utf-8", "utf-16", "utf-32")]), EDITS
    )
    | st.builds(edited, st.just(b'[{"a": 1, "b": [2]},\n{"a": "x"}]'), EDITS),
)
def test_any_file_is_rows_or_an_error_that_names_it(name, data):
    try:
        rows = read(data, name)
    except ValueError as error:
        rows = error
    assert name in str(rows) if isinstance(rows, ValueError) else all(isinstance(row, dict) for row in rows)


CODINGS = sorted(
    {*encodings.aliases.aliases.values(), "unicode_escape", "raw_unicode_escape", "idna", "undefined"}
)


@given(
    st.sampled_from(
        [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, *(f"# coding: {c}\n".encode() for c in CODINGS)]
    ),
    pieces_of("\\ud800", "+2AA-", "\r", "\n", "x = 1", "é").map(str.encode) | st.binary(),
)
@example(b"# coding: unicode_escape\n", b"\\ud800")
@example(b"# coding: utf_7\n", b"+2AA-")
def test_any_source_is_text_that_events_can_carry_or_is_refused(head, body):
    try:
        text, form = decode_source(head + body)
    except ValueError:
        return
    assert msgpack.unpackb(wire.encode(text)) == text
    with suppress(ValueError):
        assert decode_source(encode_source(text, form))[0] == text


def test_a_damaged_header_of_a_model_or_a_component_is_read_or_refused(tiny, tmp_path):
    model, path = tiny.read_bytes()[:20_000], tmp_path / "a.gguf"

    @given(EDITS, st.booleans())
    def check(edits, whole):
        path.write_bytes(edited(model, edits, 900))
        if header := read_header(path, whole):
            assert (header.is_model, header.problem, header.lacks)[0] in (True, False)
        with suppress(ValueError):
            check_component(edited(b"\0asm\r\0\1\0\0\2ab\1\x81\0c", edits))

    check()


def places(value):
    """Every list or dict within it, with each of its keys."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner if isinstance(inner, dict) or len(inner) < 9 else [])


ODD = [0, 1, -1, 7, 2**31, 2**62, 1e300, -1.0, float("nan"), float("inf"), "", None, [], [0], b"", True]


def test_a_damaged_recording_opens_or_is_refused_by_name(tiny, tmp_path):
    with Engine(tiny, kv_tokens=1024, threads=1) as engine:
        assert engine.run(BUSY).failure is None
    record(engine.events, path := tmp_path / "a.pierec")
    sound = path.read_bytes()

    @given(
        st.lists(st.tuples(st.integers(0, 1 << 20), st.sampled_from(ODD)), max_size=3), st.just([]) | EDITS
    )
    def check(changes, edits):
        path.write_bytes(sound)
        with closing(sqlite3.connect(path)) as file, file:
            batch = msgpack.unpackb(zlib.decompress(file.execute("SELECT events FROM batches").fetchone()[0]))
            for number, odd in changes:
                owner, key = (found := list(places(batch)))[number * 7919 % len(found)]
                with suppress(LookupError):
                    owner[key] = copy.copy(odd)
            file.execute(
                "UPDATE batches SET events = ? WHERE number = 1", (zlib.compress(msgpack.packb(batch)),)
            )
        path.write_bytes(edited(path.read_bytes(), [(at, len(new), new) for at, _, new in edits]))
        try:
            outcome = state(replayed(path).session)
        except RecordingError as error:
            outcome = str(error)
        assert isinstance(outcome, tuple) or str(path) in outcome

    check()


@pytest.mark.parametrize("field", ["page_size", "pages"])
def test_a_recording_cannot_make_its_reader_allocate_without_bound(tiny, tmp_path, field):
    with Engine(tiny, kv_tokens=64, threads=1) as engine:
        engine.do("pass")
    loaded = engine.wait_for(events.ModelLoaded)
    loaded.model = replace(loaded.model, **{field: 2**31})
    record(engine.events, path := tmp_path / "a.pierec")
    with pytest.raises(RecordingError, match=rf"a\.pierec.*{field}"):
        replayed(path)


def test_a_recorded_distribution_that_lacks_probabilities_is_refused(tiny, tmp_path):
    with Engine(tiny, kv_tokens=64, threads=1) as engine:
        result = engine.do("ctx = inferlet.Context()\nctx.fill('a')\nawait ctx.generate(1)")
    result.of(events.TokenChosen)[0].choice.distribution.probs.pop()
    record(engine.events, path := tmp_path / "a.pierec")
    with pytest.raises(RecordingError, match=r"a\.pierec.*a probability for each token"):
        replayed(path)
