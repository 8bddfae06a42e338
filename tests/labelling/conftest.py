from contextlib import ExitStack

import pytest

from fsl_wfrm import LabelProject
from tests.helpers import write_classes


@pytest.fixture
def folder(tmp_path):
    """45 images. A name starts with the true class, which only the tests look at."""
    return write_classes(tmp_path / "images", {"ant": 15, "bee": 15, "cow": 15}, noise=45)


@pytest.fixture
def launch(folder, tiny_backbone, tmp_path):
    """Opens the project of `folder`, and closes it after the test."""
    with ExitStack() as stack:

        def open_project(images=folder, out=tmp_path / "project", **flags):
            flags = {"backbone": tiny_backbone, "image_size": 32} | flags
            return stack.enter_context(LabelProject(images, out, **flags))

        yield open_project
