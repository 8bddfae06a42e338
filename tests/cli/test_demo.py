import tempfile
from pathlib import Path

import pytest

from fsl_wfrm.report import plots


@pytest.fixture
def demo(cli, tiny_backbone, monkeypatch):
    monkeypatch.setattr(plots, "plots", lambda *_: [])  # The README's test draws them.
    small = ("--backbone", tiny_backbone, "--image-size", 32, "--steps", 1, "--episodes", 1)
    return lambda *flags: cli("demo", *small, *flags)


def methods_in(outcome):
    assert outcome.status == 0, outcome.err
    return [line.split()[1] for line in outcome.out.splitlines()[1:]]


def test_it_ends_with_a_table_and_the_path_of_the_only_file_it_keeps(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = demo()
    assert methods_in(outcome) == ["protonet", "instant", "wfrm-plus"]
    report = Path(outcome.err.splitlines()[-1].partition(": ")[2])
    assert [path for path in tmp_path.iterdir() if path.is_file()] == [report]
    assert "wfrm-plus" in report.read_text(encoding="utf-8")


def test_the_report_never_replaces_another_kind_of_file(demo, tmp_path):
    (tmp_path / "notes.html").write_text("Mine")
    demo("--html", tmp_path / "notes.html").assert_refused("not an HTML page")
    demo("--html", tmp_path / "photo.jpg").assert_refused("ending in .html")
    assert (tmp_path / "notes.html").read_text() == "Mine"
