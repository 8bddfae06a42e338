"""Runs side by side, seconds, and LaTeX."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.picture import SCORES
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.report.latex import as_latex, readable
from fsl_wfrm.report.tables import Table
from fsl_wfrm.results.log import Score, as_line
from fsl_wfrm.results.manifest import Manifest

DATA = Path(__file__).parents[1] / "data"
ODD = '*[1] <b>$x_1 & 5% #{~^\\}| "é" --'
OFFSETS = {"protonet": 0, "ett": 9, "lora+wfrm@rho=5": 10}


@pytest.fixture
def write(tmp_path):
    """Six episodes on which eTT and LoRA take turns to lead, and ProtoNet always trails."""

    def run(name, datasets=("dtd", "cu_birds"), methods=OFFSETS, launch=(), **changes):
        settings = {"way": 5, "shot": 1, "query": 100, "seed": 0, "image_size": 84, "weights": "a"}
        settings |= changes
        backbone = {"a": "dino-vits16", "b": "/home/me/mine.pth"}[settings["weights"]]
        manifest = Manifest(
            settings,
            {dataset: {"official": True} for dataset in datasets},
            {method: {"adapter": None if method == "protonet" else {}} for method in methods},
            {dataset: dict.fromkeys(methods, 6) for dataset in datasets},
            [{"backbone": backbone, "device": "CPU A", **dict(launch)}],
        )
        manifest.write(tmp_path / name)
        with (tmp_path / name / "episodes-0.jsonl").open("w") as log:
            for dataset in datasets:
                for method, offset in methods.items():
                    for index in range(6):
                        turn = (3, -3)[index % 2] if method == "ett" else 0
                        right = (20 + 2 * settings["shot"] + 8 * index + offset + turn,) * 5
                        seconds = offset + index**2
                        score = Score(dataset, method, index, (1,) * 5, 100, right, seconds)
                        log.write(as_line(score, manifest))
        return tmp_path / name

    return run


@pytest.fixture
def four(write):
    return [write(f"{w}{shot}", weights=w, shot=shot) for w in "ab" for shot in (1, 5)]


def test_runs_that_differ_in_shot_and_backbone_go_side_by_side(cli, four):
    text = cli("report", *four, "--format", "markdown", "--baseline", "protonet").out
    accuracies, gains = (
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        for table in re.findall(r"(?m)(?:^\|.*\n)+", text)[:2]
    )
    assert accuracies[0][:6] == [
        "Backbone",
        "Method",
        *(f"{name}, 5-way {shot}-shot" for name in ("dtd", "cu_birds") for shot in (1, 5)),
    ]
    assert [line[:2] for line in accuracies[2:]] == [
        [backbone, method] for backbone in ("dino-vits16", "mine.pth") for method in OFFSETS
    ]
    assert [line[3].split(" ")[0] for line in accuracies[2:5]] == ["50.00", "**59.00", "**60.00"]
    assert [line[2].split(" ")[0] for line in gains[2:]] == ["+9.00", "+10.00"] * 2
    assert text.count("Published, not measured here: Lei") == 1
    datasets, samplings = cli("report", *four[:2]).out.splitlines()[1:3]
    assert datasets.split()[:3] == ["dtd", "dtd", "cu_birds"]
    assert samplings.split()[:5] == ["Method", "5-way", "1-shot", "5-way", "5-shot"]
    page = cli("report", *four[:2], "--format", "html").out
    assert "Settings (5-way 5-shot)" in page
    assert page.count('class="best"') == 2 * 6


def test_programs_get_each_runs_own_rows_with_its_setting(cli, four):
    rows = cli("report", *four, "--format", "json", "--overall").json()
    alone = cli("report", four[3], "--format", "json", "--overall").json()
    own = [row for row in rows if (row["backbone"], row["way"], row["shot"]) == ("mine.pth", 5, 5)]
    assert len(rows) == 4 * len(alone)
    assert [{key: row[key] for key in alone[0]} for row in own[:6]] == alone[:6]
    table = list(csv.DictReader(cli("report", *four, "--format", "csv").out.splitlines()))
    assert (table[-1]["backbone"], table[-1]["shot"]) == ("mine.pth", "5")


def test_other_weights_under_one_name_are_not_mixed(cli, write):
    runs = write("a"), write("b", weights="b", launch={"backbone": "dino-vits16"})
    rows = cli("report", *runs, "--format", "json").json()
    assert {row["backbone"] for row in rows} == {"dino-vits16", "dino-vits16 (2)"}


def test_dg_runs_on_two_backbones_go_side_by_side(cli, tmp_path):
    first = Manifest.read(DATA / "v2/run")
    other = shutil.copytree(DATA / "v2/run", tmp_path / "other")
    settings, launches = first.settings | {"weights": "other"}, [{"backbone": "alexnet"}]
    replace(first, settings=settings, launches=launches).write(other)
    lines = cli("report", DATA / "v2/run", other).out.splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["Backbone", "Method", "b"],
        ["tiny", "erm+wfrm", "50.00"],
        ["alexnet", "erm+wfrm", "50.00"],
    ]
    assert "Sensitivity (alexnet)" in lines


def test_shards_still_merge_and_other_differences_are_refused(cli, write):
    parts = write("a", datasets=["dtd"]), write("b", datasets=["cu_birds"])
    assert cli("report", *parts).out == cli("report", write("whole")).out
    cli("report", parts[0], write("c", shot=5, seed=1)).assert_refused("seed is 0 in one and 1")
    cli("report", parts[0], "--interval", "wide").assert_refused("student, meta-dataset")


def test_a_mean_over_fewer_datasets_is_not_set_beside_a_whole_one(cli, write):
    runs = write("a"), write("b", datasets=["dtd"], methods={"ett": 0}, weights="b")
    text = cli("report", *runs, "--no-published", "--baseline", "protonet").out
    counts = [line.count("±") for line in text.splitlines() if " ett " in line]
    assert counts == [3, 1, 3]  # The second run has no gains, since it lacks the baseline.


def test_seconds_are_medians_from_one_machine(cli, write):
    first, other = write("a"), write("b", shot=5, launch={"device": "GPU B"})
    rows = cli("report", first, "--seconds", "--format", "json").json()
    assert [row["seconds"] for row in rows[:3]] == [6.5, 15.5, 16.5]
    for style in ("table", "latex"):
        text = cli("report", first, "--seconds", "--format", style).out.replace("$>$", ">")
        assert "> 6.50" in text
        assert "> 15.50" not in text
    cli("report", first, other, "--seconds").assert_refused('"CPU A", "GPU B"')
    cli("report", DATA / "v2/run", "--seconds").assert_refused("Leave it out")


def test_the_latex_has_a_row_a_method_and_the_setting_in_its_caption(cli):
    lines = cli("report", SCORES / "5-shot", "--format", "latex").out.split("\n\n")[0].splitlines()
    assert "5-way 5-shot episodes" in lines[2]
    assert "on DINO ViT-S/16 at 112 pixels. A result has 6 episodes." in lines[2]
    header, *rows = (line.split(" & ") for line in lines if " & " in line)
    assert header[:6] == ["Method", "Omniglot", "Quick Draw", "Traffic Sign", "VGG Flower", "Mean"]
    assert [row[0] for row in rows if "textbf" in row[3]] == ["DIPA", "WFRM-plus"]
    assert [row[0] for row in rows if "textbf" in row[5]] == [
        "DIPA",
        "WFRM-plus",
        r"WFRM-plus ($\alpha$ = 0)",
    ]
    assert rows[2][0] == r"FGSM-F ($\rho$ = 0.51)"


def test_no_best_is_claimed_from_one_episode(cli):
    text = cli("report", SCORES / "timing", "--format", "latex").out
    assert "A result has 1 episode." in text
    assert "textbf" not in text
    assert "Bold" not in text


def test_every_built_in_method_has_a_readable_name():
    assert [name for name in (*METHODS, *ALGORITHMS) if readable(name) == name] == []
    assert readable("lora+wfrm@lr=0.001@rho=5") == "LoRA + WFRM (lr = 0.001, ρ = 5)"
    assert readable("my c++ port") == "my c++ port"


def test_latex_escapes_names():
    text = as_latex(Table("~", [["a", "b"], ["[1]\\^{#}", "|\n\n"]], note="50%"))
    assert r"\caption{\textasciitilde{}. 50\%}" in text
    assert (
        r"{[}1]\textbackslash{}\textasciicircum{}\{\#\} & $|$\textbackslash{}n\textbackslash{}n \\"
    ) in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(packages, cli, four, write, tmp_path):
    odd = write("odd", datasets=[ODD], methods={ODD: 0, "ett": 1})
    reports = (
        [*four, "--baseline", "ett", "--seconds"],
        [odd, "--baseline", ODD],
        [SCORES / "5-shot"],
        [DATA / "v2/run"],
    )
    body = "\\clearpage\n".join(cli("report", *own, "--format", "latex").out for own in reports)
    opening = f"\\documentclass{{article}}\\usepackage{{{packages}}}\\begin{{document}}"
    (tmp_path / "t.tex").write_text(f"{opening}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stdout[-500:]
    assert body.count(r"\toprule") == 12
    assert (b"Overfull" in result.stdout) == ("graphicx" not in packages)
