"""A training that does not fit in memory."""

import pytest
import torch

from fsl_wfrm import InputError
from fsl_wfrm.dg.trainer import Trainer


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)]
)
def test_a_failed_allocation_says_what_to_lower(allocate, train, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: allocate())
    with pytest.raises(InputError, match=r"Memory ran out.*--batch-size"):
        train(target="a")


def test_other_failures_are_not_blamed_on_memory(train, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        train(target="a")
