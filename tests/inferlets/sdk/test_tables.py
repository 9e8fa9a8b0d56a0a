"""Tables as people save them give the rows of a clean file, or a message that names the line."""

import csv
import importlib.util
import io
import json
import random
import sys
from unittest import mock

import pytest

from engine.protocol.commands import Launch
from engine.protocol.values import InputFile, Supplies
from tests.support import ROOT, Engine, program


def _module(name):
    """The SDK's package imports only in the sandbox, so its modules are loaded one by one."""
    spec = importlib.util.spec_from_file_location(name, ROOT / f"inferlets/sdk/inferlet/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


with mock.patch.dict(sys.modules, {"inferlet._headers": _module("_headers")}):
    tables = _module("_tables")

CLEAN = 'question,answer\n"Größe, in m?",1.5\n"two\nlines",\n'
ROWS = [{"question": "Größe, in m?", "answer": "1.5"}, {"question": "two\nlines", "answer": ""}]
SEMICOLONS = 'question;answer\nGröße, in m?;1.5\n"two\nlines";\n'


def read(content, name="t.csv", header_line=None):
    data = content if isinstance(content, bytes) else content.encode()
    return tables.rows(name, tables.decode(name, data), header_line)


SAVED = {
    **{each: CLEAN.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep": "sep=|\r\n" + SEMICOLONS.replace(";", "|"),
    "blank rows": "\n,\n" + CLEAN.replace("1.5\n", "1.5\n\n , \n") + "\n\n",
    "title": "Quiz of March\n" + CLEAN,
    "padded title": "Quiz,\n" + CLEAN,
    "titles and a gap": "Quiz\nby Ann\n\n" + CLEAN,
    "title as wide as the header": "Exported,2024\n" + CLEAN,
    "title wider than the header": "Report,March 2024,Ann\n" + CLEAN,
    "two wide titles": "Title:,Quiz\nDate:,2024-03-01\n\n" + CLEAN,
    "title in prose": "Quiz, March\n" + CLEAN,
    "title of one word": "Quiz\n" + CLEAN,
    "many notes": "# Made by Ann\n" * 300 + CLEAN,
    "Markdown fences": f"```csv\n{CLEAN}```\n",
    "title with a comma": "Quiz, March\n" + SEMICOLONS,
    "empty columns": ',question,,answer,,\n,"Größe, in m?",,1.5,,\n,"two\nlines",,,,\n',
    "spaces after commas": 'question, answer\n"Größe, in m?", "1.5"\n"two\nlines", \n',
    "spaces around names": CLEAN.replace("question,answer", " question , answer "),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(how):
    assert read(SAVED[how], "Quiz.CSV") == ROWS


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("t.csv", "a;b\n1,5;2,5\n007;3\n", [{"a": "1,5", "b": "2,5"}, {"a": "007", "b": "3"}]),
        ("t.csv", 'prompt\n"Yes, or no"\n', [{"prompt": "Yes, or no"}]),
        ("t.csv", "prompt\nYes, or no\na; b\n", [{"prompt": "Yes, or no"}, {"prompt": "a; b"}]),
        ("t.csv", "prompt\nYes, or no\nHi, you", [{"prompt": "Yes, or no"}, {"prompt": "Hi, you"}]),
        ("t.csv", "Score (%)\n\n2.5\n30\n", [{"Score (%)": "2.5"}, {"Score (%)": "30"}]),
        ("t.csv", "prompt,,\nHello,,\n", [{"prompt": "Hello"}]),
        ("t.csv", ",text\n0,Hello\n", [{"": "0", "text": "Hello"}]),
        ("t.csv", 'a,b\n5" nail,x\u2028y\n', [{"a": '5" nail', "b": "x\u2028y"}]),
        ("t.csv", "a,b\n", []),
        ("t.csv", "", []),
        ("t.tsv", "a,b\tc\n1,2\t3\n", [{"a,b": "1,2", "c": "3"}]),
        ("t.json", ' [{"a": 1},\n{"b": [null]}] ', [{"a": 1}, {"b": [None]}]),
        ("t.json", '{"a": 1}\n{"a": 2}\n', [{"a": 1}, {"a": 2}]),
        ("t.JSONL", '{"a": "x\u2028y\x85"}\r\n\r\n{"a": 2}', [{"a": "x\u2028y\x85"}, {"a": 2}]),
    ],
)
def test_cells_keep_their_text(name, text, expected):
    assert read(text, name) == expected


def clean_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


ORDINARY = [
    "first name|Alice|Bob",
    "Name of the student|Alice|Mary Ann|Bob",
    "Q1: Your town|Paris|Rome",
    "What did you think?|Good|I liked it a lot.|It was too long.",
    "# of pets|two|three",
    "2024|1.5|2.5",
    "prompt|Hello|Tell me a story|Count to three",
    "my prompts|Tell me a story|Count to three|Hello|Why is the sky blue?|Name a bird.",
    "English words|apple|name|pear",
    "modality|text|image|audio",
    "country,2023,2024|France,1,2|Spain,3,4",
    "Land,2024|France,n/a|Spain,4|Italy,5",
    "team,2024|Reds,promoted|Blues,relegated|Greens,promoted",
    "name,2024-05-03|Ann,absent|Bob,4|Cy,5",
    "2023,2024|1,2|3,4",
    "0,1,2|a,b,c|d,e,f",
    "Timestamp,How old are you?,What is your job?|2024-01-01 10:00,31,Cook|2024-01-02 11:00,45,Pilot",
    "Where do you live?,How many pets?|Paris,several|Rome,2|Oslo,0",
    "question,answer|Capital,Paris|2 and 2?,4|3 and 3?,6",
    "time,length|s,m|1,2|3,4",
    "created,updated|2020,2021|2022,2023",
    "Source,2020,2021|Coal,1,2|Wind,3,4",
    "Name:,City:|Ann,Paris|Bob,Rome",
    "Date:,Town|2024-01-01,Paris|2024-01-02,Rome",
    "Notes:,2024|Good,no|It was fine.,yes|It was too long.,no",
    "Created by,Title|Ann,Plan|Bob,Budget",
    "#,town|1,Paris|2,Rome",
    "# x,y|1,2|3,4",
    "field,meaning|id,label|name,text",
]


@pytest.mark.parametrize("title", ["", "Survey of March\n\n", "# Exported: 2016-05-03\n# Source: a survey\n"])
@pytest.mark.parametrize("table", ORDINARY)
def test_an_ordinary_header_is_taken_and_a_title_above_it_never_is(table, title):
    text = table.replace("|", "\n")
    try:
        found = read(title + text)
    except ValueError as error:
        found = str(error)
    assert found == clean_rows(text) or (title and str(found).startswith("t.csv, line 1: "))


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Exported,2024", "question,answer|Why?,4|How?,5"),
        ("Exported,2024", "Frage,Punkte|Warum?,4|Wie?,5"),
        ("Exported,2024,", "id,text,label|a,b,c"),
        ("# Exported: 2016-05-03|# Source: a survey", "prompt|Tell me a story|Count to three"),
        ("# Made by Ann, in May", "prompt|Hello|Goodbye"),
        ("# Made by Ann|" * 300, "prompt|Hello"),
        ("Quiz of March", "prompt|Tell me a story|Count to three"),
        ("Quiz of March|", "prompt|Hello"),
        ("Population", "country,2023,2024|France,1,2"),
        ("Survey of March", "Timestamp,How old are you?|2024-01-01,31"),
    ],
    ids=lambda text: text[:30],
)
def test_titles_and_notes_are_skipped(title, table):
    text = table.replace("|", "\n")
    assert read(title.replace("|", "\n") + "\n" + text) == clean_rows(text)


@pytest.mark.parametrize(
    ("text", "first_row"),
    [
        ("colours|red,green|blue,pink", {"colours": "red,green"}),
        ("my prompts|Yes, or no|Hi, you", {"my prompts": "Yes, or no"}),
        ("amount due|1,5|2,5", {"amount due": "1,5"}),
        ("Quiz, March|a,b|1,2", {"Quiz": "a", "March": "b"}),
        ("Report,March|question,answer|a,b", {"Report": "question", "March": "answer"}),
        ("Pupil,2024|Ann,absent|Bob,4|Cy,5", {"Pupil": "Ann", "2024": "absent"}),
        ("Exported,2024|Land,2023|France,4", {"Exported": "Land", "2024": "2023"}),
        ("Quiz of March|prompt|Hello", {"Quiz of March": "prompt"}),
        ("Staff list||Surname|Smith", {"Staff list": "Surname"}),
        ("# Staff list|Surname|Smith", {"# Staff list": "Surname"}),
    ],
)
def test_a_line_that_may_be_a_title_or_the_header_is_refused_with_advice_that_works(text, first_row):
    text = text.replace("|", "\n")
    with pytest.raises(ValueError, match=r"^t.csv, line 1: .* delete .* call rows\(header_line=1\)"):
        read(text)
    assert read(text, header_line=1)[0] == first_row


def test_notes_below_a_table_are_skipped_only_after_a_blank_row_at_the_end():
    assert read(CLEAN + ",\nSource: Ann,\nNote: a draft,\n") == ROWS
    assert len(read(CLEAN + "Source: Ann,\n")) == 3
    assert len(read(CLEAN + ",\nSource: Ann,\nWhy?,1\n")) == 4


def test_the_header_can_be_named_by_its_line():
    assert read("Quiz,March\n\nx;y\n1;2\n", header_line=3) == [{"x": "1", "y": "2"}]
    with pytest.raises(ValueError, match="line 4: it has 1 cell, but the header on line 2 has 2"):
        read("Quiz,March\nx,y\n1,2\n3\n", header_line=2)
    for line in (2, 9):
        with pytest.raises(ValueError, match=f"line {line}: it has no header"):
            read("x,y\n\n1,2", header_line=line)


def test_a_cell_can_be_larger_than_the_csv_modules_limit_which_stays_as_it_was():
    limit = csv.field_size_limit()
    assert read(f"a,b\n{'x' * 2 * limit},1\n") == [{"a": "x" * 2 * limit, "b": "1"}]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'a,b\n"1\n1",2\n3,4,5\n', "line 4: it has 3 cells, but the header on line 1 has 2"),
        ("t.csv", "a;b\n1,5;2\n3,5\n", "line 3: it has 1 cell,"),
        ("t.csv", "Quiz of March\na;b\n1;2\n3\n", "line 4: it has 1 cell,"),
        ("t.csv", 'a,b\n1,2\n"3,4\n5,6\n', "line 3: a quote opens a cell and is never closed"),
        ("t.csv", 'a,"b\n1,2\n', "line 1: a quote opens"),
        ("t.csv", 'a,b\n"1,2\n"3",4\n', "line 2: a quote opens a cell and closes on line 3"),
        ("t.csv", "\na,b,a\n1,2,3\n", "line 2: two columns are named 'a'"),
        ("t.csv", "a,,c\n1,,3\n1,2,3\n", "line 1: column 2 has no name, but has a value on line 3"),
        ("t.csv", "question,\nWhy?,yes\nHow?,no\n", "line 1: .* a header that lacks names"),
        ("t.csv", "Frage,,\nWhy?,yes,1\nHow?,no,2\n", "line 1: .* a header that lacks names"),
        (
            "t.csv",
            "Eval set,v2\nFrage,Antwort\nWie?,ja\nWo?,da\n",
            "line 1: .* a title above a header on line 2",
        ),
        ("t.csv", "a;b,c\n1;2,5\n", "line 1: commas and semicolons each divide"),
        (
            "t.csv",
            "a,b\r\n1,é\r\n".encode("cp1252"),
            "line 2: the bytes e9 are not UTF-8.*1252.*Save it as UTF-8",
        ),
        ("t.csv", "a,b\n1,2".encode("utf-16")[:-1], "line 2: .* not UTF-16"),
        ("t.csv", b"a,b\n1,\0\n", "line 2: it has a zero byte"),
        ("t.csv", b"PK\x03\x04\x14\0", "xlsx.*Save it as UTF-8"),
        ("t.txt", "a,b\n", "does not end in .csv"),
        ("t.json", '[{"a": 1},\n 2]', "line 2: item 2 is a number"),
        ("t.json", '{"data": [{"a": 1}]}', r"line 1: it holds an object.*\['data'\]"),
        ("t.json", '[{"a": 1},\n{"a": }]', "line 2: it is not JSON at column 7"),
        ("t.json", '[{"a": 1}\n{"a": 2}]', "line 2: a comma"),
        ("t.json", '[{"a": 1}]\n[]', "line 2: there is more"),
        ("t.jsonl", '{"a": 1}\n\n[1]\n', "line 3: item 2 is a list"),
        ("t.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: an object has the key 'a' twice"),
        ("t.jsonl", '{"a": 1\n{"a": 2}', "line 2: it is not JSON.*the row that begins on line 1"),
        ("t.jsonl", '{"a": 1}\n{"a": "cut', "line 2: it is not JSON"),
    ],
)
def test_what_is_broken_or_has_two_readings_is_refused(name, content, message):
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        read(content, name)


def test_random_tables_come_back_whole_in_any_dialect():
    rng = random.Random(10)
    parts = ["a", "Zoë", "漢", "1", "2,5", " ", ",", ";", "\t", '"', "\n", "\u2028", "?"]
    for _ in range(1500):
        names = rng.sample(["id", "question", "right answer", "größe"], rng.randint(2, 4))
        cells = [
            ["".join(rng.choices(parts, k=rng.randint(0, 4))) for _ in names]
            for _ in range(rng.randint(1, 5))
        ]
        cells = [["x" + row[0], *row[1:]] for row in cells]
        out, padding = io.StringIO(), [""] * rng.randint(0, 2)
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(out, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
        for row in [["Results of March"]] * rng.randint(0, 1) + [names, *cells]:
            writer.writerows([row + padding] + [[]] * rng.randint(0, 1))
        text = out.getvalue().replace("\n", rng.choice(["\n", "\r\n"]))
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]))
        assert read(data) == [dict(zip(names, row, strict=True)) for row in cells], text


def test_an_inferlet_gets_the_rows_and_the_messages():
    source = """
        import inferlet
        async def main(files: list[inferlet.File]):
            found = []
            for file in files:
                try:
                    found.append(file.rows())
                except ValueError as error:
                    found.append(str(error))
            return [files[3].rows(header_line=2), *found]
    """
    contents = {
        "a.csv": ("Quiz, March\n" + SEMICOLONS).replace("\n", "\r\n").encode("utf-16"),
        "b.csv": CLEAN.encode("utf-32"),
        "c.json": json.dumps(ROWS).encode("utf-16-be"),
        "d.csv": b"first name\nAlice\nBob\n",
        "e.csv": CLEAN.encode("cp1252"),
    }
    supplies = Supplies(files=[InputFile(name, name, data) for name, data in contents.items()])
    with Engine() as engine:
        result = engine.finish(engine.ask(Launch(program(source), ["--files", *contents], supplies=supplies)))
    *found, message = result.value
    assert found == [[{"Alice": "Bob"}], ROWS, ROWS, ROWS, [{"first name": "Alice"}, {"first name": "Bob"}]]
    assert message.startswith("e.csv, line 2: the bytes f6 are not UTF-8. Code pages such as Windows-1252")
