import base64
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fsl_wfrm.report import charts
from fsl_wfrm.report.published import departures
from fsl_wfrm.report.render import FORMATS, render
from fsl_wfrm.report.tables import Table, aligned
from fsl_wfrm.results import Run
from fsl_wfrm.results.log import Score
from fsl_wfrm.results.manifest import Manifest

ODD = "<b>$x_1 & 5%"
RIGHT = {
    "dtd": {"ett": [6, 8], "wfrm": [8, 10], "late": [5, 5]},
    ODD: {"ett": [1, 1], "wfrm": [4, 6]},
}
MANIFEST = Manifest(
    settings={"image_sampling": "buffer", "resize": "paper", "image_size": 224, "way": None},
    datasets={"dtd": {"official": True}, ODD: {}},
    methods={
        "ett": {"adapter": "ETT", "schedule": {"steps": 40, "lr": "paper"}},
        "wfrm": {},
        "late": {},
    },
    planned={dataset: dict.fromkeys(methods, 2) for dataset, methods in RIGHT.items()},
    launches=[{"authors_checkpoint": True}],
)
SCORES = [
    Score(dataset, method, index, (1, 4), 5, (right // 2, -(-right // 2)), 0.1)
    for dataset, methods in RIGHT.items()
    for method, counts in methods.items()
    for index, right in enumerate(counts)
]
RUN = Run(MANIFEST, SCORES)


def test_programs_get_only_measured_rows_unless_they_ask():
    assert json.loads(render(RUN, "json")) == RUN.summary()
    rows = json.loads(render(RUN, "json", "ett", overall=True, published=True))
    ett, wfrm = (row for row in rows if row["dataset"] == "overall")  # "late" lacks a dataset.
    assert (ett["accuracy"], ett["rank"], wfrm["rank"]) == (40, 1.75, 1.25)
    assert (wfrm["accuracy"], wfrm["gain"], wfrm["episodes"]) == (70, 30, 4)
    assert wfrm["ci95"] == pytest.approx(4.3027 * (100 + 100) ** 0.5 / 2, abs=1e-3)  # 2 degrees.
    customary = json.loads(render(RUN, "json", overall=True, interval="meta-dataset"))[-1]
    assert customary["ci95"] == pytest.approx(1.96 * (50 + 50) ** 0.5 / 2)
    published = [row for row in rows if "published" in row]
    assert {row["dataset"] for row in published} == {"dtd"}
    assert [(r["accuracy"], r["differs"]) for r in published if r["method"] == "WFRM"] == [
        (89.04, [])
    ]
    assert [row["method"] for row in published if "not rerun" in row.get("note", "")] == ["eTT"]


@pytest.mark.parametrize("style", ["table", "markdown", "latex", "html"])
def test_people_get_published_figures_marked_and_flagged(style):
    text = render(Run(replace(MANIFEST, launches=[]), SCORES), style, "ett")
    for expected in ("90.00", "+20.00", "Published, not measured", "89.04", "712-class"):
        assert expected in text
    assert "not rerun" in text
    assert "interval over 600 episodes" in text
    unofficial = Run(replace(MANIFEST, datasets={"dtd": {}, ODD: {}}), SCORES)
    assert "89.04" not in render(unofficial, style)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"way": 5}, "way 5"),
        ({"protocol": "5-way-1-shot"}, "protocol"),
        ({"image_sampling": "uniform"}, "buffer"),
        ({"image_size": 112}, "preprocessing"),
    ],
)
def test_each_departure_is_named(change, word):
    (reason,) = departures(replace(MANIFEST, settings=MANIFEST.settings | change))
    assert word in reason


def test_the_page_is_self_contained_and_keeps_names_as_text():
    page = render(RUN, "html")
    assert "<b>" not in page
    assert "&lt;b&gt;$x_1 &amp; 5%" in page
    sources = re.findall(r'(?:src|href)="([^,]*),([^"]*)"', page)
    assert [kind for kind, _ in sources] == ["data:image/svg+xml;base64"] * 3
    assert all(ElementTree.fromstring(base64.b64decode(s)).tag.endswith("svg") for _, s in sources)


def test_only_a_shot_or_a_way_that_varies_is_plotted():
    fixed = [replace(score, shots=(4, 4)) for score in SCORES]
    wider = replace(fixed[0], shots=(4, 4, 4), correct=(1, 2, 3))
    pages = [render(Run(MANIFEST, own), "html") for own in (SCORES, [wider, *fixed[1:]])]
    shown = [re.findall(r"<h2>Accuracy by (\w+)", page) for page in pages]
    assert shown == [["shot"], ["way"]]


def test_the_curves_bin_by_doubling():
    score = Score("d", "m", 0, (1, 2, 3, 4, 9), 10, (1, 2, 3, 5, 10), 0)
    assert charts.binned(charts.by_shot(score)) == [(1, 10), (2, 20), (3.5, 40), (9, 100)]
    assert charts.binned(charts.by_way(score)) == [(5, 42)]


PIECES = [*"\\`*_[]()<>&~$|!#:ax1 é", "**", "<img src=x>", "[a](http://b.c)", "&amp;", "www.a.bc"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join).map(str.strip))
@example(r"a\|b")
@example("**a** _b_ `c` ~~d~~ <http://e.f>")
def test_a_markdown_parser_reads_every_name_back_as_plain_text(name):
    text = Table(f"A {name}.", [["Name", "Value"], [name, "1"]], note=f"B {name}.").as_markdown()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    runs = [token.children for token in tokens if token.type == "inline"]
    assert {piece.type for run in runs for piece in run} == {"text"}
    found = ["".join(piece.content for piece in run) for run in runs]
    assert found == [f"A {name}.", "Name", "Value", name, "1", f"B {name}."]


def test_markdown_breaks_bare_links_and_leaves_plain_names_readable():
    cells = ["http://a.bc", "www.a.bc", "ilsvrc_2012", "wfrm@rho=0.5"]
    header = Table("", [cells]).as_markdown().splitlines()[0]
    assert header == r"| http\://a.bc | www\.a.bc | ilsvrc_2012 | wfrm@rho=0.5 |"


def test_text_tables_align_wide_characters_and_obey_no_markup():
    lines = [["Class", "n"], ["猫", "10"], ["[/b]:cat:", "2"], ["\x1b[2J", "3"]]
    assert aligned(lines, left=1).splitlines() == [
        "Class       n",
        "猫         10",
        "[/b]:cat:   2",
        "\\x1b[2J     3",
    ]


def test_a_run_with_no_scores_yet_has_headers_and_says_what_it_lacks():
    text = {style: render(Run(MANIFEST, []), style, "ett", overall=True) for style in FORMATS}
    assert (text["json"], text["csv"]) == ("[]", "dataset,method,episodes,accuracy,ci95")
    assert text["table"] == "Dataset  Method  Episodes  Accuracy (%)  Gain over ett  Pairs"
    assert text["markdown"].splitlines()[1:] == [
        "| ------- | ------ | -------: | -----------: | ------------: | ----: |"
    ]
    for style in ("latex", "html"):
        assert "wfrm on dtd has 0 of its 2 episodes, and lacks 0, 1." in text[style]
        assert not re.search("Published|<img|<td", text[style])


def test_the_rivals_that_we_do_not_run_have_published_rows():
    rows = json.loads(render(RUN, "json", published=True))
    (row,) = (row for row in rows if row["method"] == "CTX")
    assert (row["dataset"], row["accuracy"], row["ci95"]) == ("dtd", 75.57, 0.64)


def test_our_mean_and_the_published_one_cover_the_same_datasets():
    official = {name: {"official": True} for name in ("dtd", "fungi", "mnist", "aircraft")}
    manifest = replace(MANIFEST, datasets=official, planned={name: {"ett": 1} for name in official})
    scores = [
        Score(d, "ett", 0, (1,), 10, (n,), 0) for d, n in (("dtd", 8), ("fungi", 6), ("mnist", 1))
    ]
    rows = json.loads(render(Run(manifest, scores), "json", overall=True, published=True))
    means = {row["dataset"]: row["accuracy"] for row in rows if "rank" in row}
    assert means == {"overall": 50, "overall, published datasets": 70}
    assert {row["dataset"] for row in rows if "published" in row} == {"dtd", "fungi"}
    differs = [row["differs"] for row in rows if row["method"] == "DIPA"]
    assert differs == [["it has another backbone"]] * 2
    text = render(Run(manifest, scores), "table", "ett")
    assert "The overall rows lack aircraft, not yet scored." in text
    # The paper's table, on DTD and Fungi alone: (68.80 + 40.70) / 2, and so on.
    paper = next(line for line in text.split("Lei et al.")[1].splitlines() if "overall" in line)
    assert re.findall(r"([\d.]+) ±", paper)[:3] == ["54.75", "74.71", "76.46"]
