"""Two processes, which talk over the loopback interface."""

import gc
import os
import subprocess
import sys
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from fsl_wfrm import wfrm_loss


def head_gradients(head, rank, perturbation):
    for step in range(3):
        head.zero_grad()
        features = torch.randn(8, 5, generator=torch.Generator().manual_seed(2 * step + rank))
        loss_fn = lambda h: F.cross_entropy(head(h), torch.arange(8) % 4)  # noqa: E731
        wfrm_loss(loss_fn, features, 1.5, perturbation=perturbation).backward()
        yield next(head.parameters()).grad.clone()


def check_rank(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=90), 2, rank)
    modes = [{}, {"static_graph": True}, {"find_unused_parameters": True}]
    for mode, perturbation in product(modes, ["wfrm", "pgd"]):
        torch.manual_seed(0)
        head = torch.nn.Linear(5, 4)
        alone = [torch.stack([*head_gradients(head, r, perturbation)]) for r in (0, 1)]
        shared = head_gradients(DistributedDataParallel(head, **mode), rank, perturbation)
        torch.testing.assert_close(torch.stack([*shared]), sum(alone) / 2)
    # A wrapper that outlives the group keeps its threads running, and they abort at exit.
    del shared
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_distributed_head_gets_the_mean_of_the_ranks_gradients(tmp_path):
    meeting = (tmp_path / "meeting").as_uri()
    ranks = [subprocess.Popen([sys.executable, __file__, rank, meeting]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    check_rank(int(sys.argv[1]), sys.argv[2])
