"""What the strict build of the site cannot see. It checks the links between pages itself."""

import inspect
import re
from importlib import import_module

import pytest

from tests.helpers import ROOT

MODULES = re.findall(r"`(fsl_wfrm[\w.]*)`", (ROOT / "docs/reference/api.md").read_text())
PUBLIC = [
    getattr(module, name) for module in map(import_module, MODULES) for name in module.__all__
]
CALLED = [own for own in PUBLIC if inspect.isfunction(own)]
CALLED += [
    own for own in PUBLIC if own.__name__ in ("FewShotClassifier", "LabelProject", "Sampler")
]


@pytest.mark.parametrize("function", CALLED, ids=lambda function: function.__name__)
def test_public_functions_document_their_arguments(function):
    text = inspect.getdoc(function)
    mentioned = {*re.findall(r"(?m)^    (\w+): ", text), *re.findall(r"`(\w+)`", text)}
    assert set(inspect.signature(function).parameters) <= mentioned


def test_the_pages_that_the_code_points_to_exist():
    folders = ("fsl_wfrm", "episodes", "adapters", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    pages = {
        page
        for path in files
        for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert "docs/formats.md" in pages
    assert [page for page in pages if not (ROOT / page).exists()] == []
