import pytest
import torch

from fsl_wfrm import evaluate_dg
from tests.dg.helpers import QUICK, write_domains


@pytest.fixture(autouse=True)
def one_thread():
    """These networks are too small to gain from more."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Domains a, b and c, each with 8 images of three classes."""
    return write_domains(tmp_path_factory.mktemp("tree"))


@pytest.fixture
def train(tree, tmp_path):
    """Runs a quick training in a folder of tmp_path."""

    def run(out="run", data=tree, **options):
        return evaluate_dg(data, tmp_path / out, **QUICK | {"device": "cpu"} | options)

    return run
