"""A training that does not fit in memory."""

import pytest
import torch

from fsl_wfrm import InputError
from fsl_wfrm.dg.network.extractor import Features
from fsl_wfrm.dg.trainer import Trainer


@pytest.fixture(params=["cpu", "gpu", "python"])
def exhaust(request):
    def fail(*_, **__):
        if request.param == "gpu":
            raise torch.OutOfMemoryError
        return torch.empty(2**60, dtype=torch.uint8) if request.param == "cpu" else bytearray(2**60)

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "phrase"),
    [(Trainer, "step", "training.*--batch-size"), (Features, "__init__", "building.*--image-size")],
)
def test_a_failed_allocation_says_what_to_lower(owner, name, phrase, exhaust, train, monkeypatch):
    monkeypatch.setattr(owner, name, exhaust)
    with pytest.raises(InputError, match=f"Memory ran out in {phrase}"):
        train(target="a")


def test_a_checkpoint_that_does_not_fit_is_kept(exhaust, train, tmp_path, monkeypatch):
    def interrupt(progress):
        if progress.task == "training" and progress.done >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(target="a", checkpoint_seconds=0, progress=interrupt)
    (path,) = (tmp_path / "run/checkpoints").iterdir()
    before = path.read_bytes()
    monkeypatch.setattr(torch, "load", exhaust)
    with pytest.raises(InputError, match="Memory ran out in reading"):
        train(target="a", checkpoint_seconds=0)
    assert path.read_bytes() == before


def test_other_failures_are_not_blamed_on_memory(train, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        train(target="a")
