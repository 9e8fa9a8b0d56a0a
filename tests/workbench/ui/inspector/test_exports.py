"""What leaves the window as a file."""

import csv
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.support import in_main
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.compare import ComparePanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.inspector

HOSTILE = '=1+2 @x -3\t=4</b> "</p><script>a()</script>" <!-- &amp; \0 \'거'
PROGRAM = in_main(f"ctx = inferlet.Context()\nctx.fill({HOSTILE!r})\nawait ctx.generate(3, top_k=2, seed=1)")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.titles += [value for name, value in attributes if name == "title"]
        assert {name for name, _ in attributes} <= {
            "class",
            "style",
            "title",
            "lang",
            "charset",
            "http-equiv",
            "content",
        }

    def handle_data(self, data):
        self.text += data


def test_tables_and_the_page_hold_every_token_as_text(user, reference, tmp_path):
    tokens = user.run(PROGRAM).tree.branches[0].tokens
    ids = [token.id for token in tokens]
    probs = np.exp(reference.logprobs(ids))

    def table(command, name):
        return list(
            csv.DictReader(io.StringIO(user.save(command, tmp_path / name).decode("utf-8-sig"), newline=""))
        )

    rows = table("Export: Tokens as CSV…", "t.csv")
    assert b"".join(bytes.fromhex(row["bytes"]) for row in rows[:-3]).decode() == HOSTILE
    assert [row["text"] for row in rows[:4]] == ["'=", "1", "'+", "2"]
    assert [float(row["probability"]) for row in rows[-3:]] == pytest.approx(
        probs[[-4, -3, -2], ids[-3:]], abs=1e-4
    )
    rivals = table("Export: Distributions as CSV…", "d.csv")
    assert [int(row["id"]) for row in rivals[:32]] == np.argsort(-probs[-4])[:32].tolist()
    assert [row["removed_by"] for row in rivals[:3]] == ["", "", "top-k"]
    assert not [row for row in rows + rivals if row["text"].lstrip().startswith(tuple("=+-@"))]

    document = json.loads(user.save("Export: Tokens and distributions as JSON…", tmp_path / "t.json"))
    assert (document["version"], document["tokens"][0]["text"]) == (2, "=")
    assert [token["previous"] for token in document["tokens"][:2]] == [None, 1]
    last = document["tokens"][-1]
    assert [each["probability"] for each in last["distribution"]] == pytest.approx(
        np.sort(probs[-2])[::-1][:32], abs=1e-4
    )
    assert last["sampler"]["top_k"] == 2

    page = Page(user.save("Export: Coloured text as HTML…", tmp_path / "t.html").decode())
    assert page.tags <= {
        "html",
        "head",
        "meta",
        "title",
        "style",
        "body",
        "h1",
        "h2",
        "p",
        "span",
        "i",
        "br",
        "wbr",
        "footer",
    }
    assert '"</p><script>a()</script>"·<!--·&amp;·‹U+0000›' in page.text
    assert len(page.titles) == len(tokens)
    markup = next(token for token in tokens if token.piece == b"</")
    assert user.hover(user.window.panel(TokensPanel).view, markup).startswith("</ ")

    user.command("Export: Tokens as CSV…")
    (tmp_path / "gone").mkdir()
    user.choose_file(tmp_path / "gone" / "t.csv")
    (tmp_path / "gone").rmdir()
    (tmp_path / "gone").write_text("a file now")
    assert "Cannot save" in user.banner("file").text.text()


def test_the_chosen_measure_colours_every_view_and_the_page(user, reference, tmp_path):
    body = "ctx = inferlet.Context()\nctx.fill('A cup of')\nawait ctx.score(' tea with zeppelin')"
    tokens = user.run(in_main(body)).tree.branches[-1].tokens
    ids = reference.encode("A cup of tea with zeppelin")
    levels = 1 - reference.logprobs(ids)[range(2, len(ids) - 1), ids[3:]] / np.log(1e-8)
    user.pick(user.window.panel(TokensPanel).measure, "Surprise")
    for colouring in (user.show(BranchesPanel).view.colouring, user.show(ComparePanel).runs.colouring):
        assert colouring.low.text() == "Surprise: 1e-6%"
        assert [colouring.shade(token).bar for token in tokens] == pytest.approx(levels, abs=1e-3)
    page = user.save("Export: Coloured text as HTML…", tmp_path / "t.html").decode()
    assert "Surprise 1e-6%" in Page(page).text
    bars, opacities = zip(*re.findall(r"100%/(\d+)% 2px no-repeat,#\w{6}(\w\w)", page), strict=True)
    assert list(map(int, bars)) == pytest.approx(100 * levels, abs=0.6)
    assert int(opacities[levels.argmin()], 16) > 2 * int(opacities[levels.argmax()], 16)
