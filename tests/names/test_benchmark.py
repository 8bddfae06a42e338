import torch

from benchmarks import names
from fsl_wfrm.parts import Instant


def test_a_draw_shares_no_image_between_its_parts():
    labels = torch.arange(3).repeat_interleave(20)
    support, validation, queries = names.draw(labels, 16, seed=0)
    assert sorted(torch.cat([support, validation, queries]).tolist()) == list(range(60))
    counts = [labels[rows].bincount().tolist() for rows in (support, validation, queries)]
    assert counts == [[16] * 3, [2] * 3, [2] * 3]


def test_narrowing_the_taps_changes_no_logit():
    taps, labels = torch.randn(12, 68, generator=torch.manual_seed(0)), torch.arange(9) % 3
    logits = [
        Instant().fit(own[:9], widths, labels).readout().logits(own[9:])
        for own, widths in ((taps, [8, 20, 40]), names.narrowed(taps, [8, 20, 40]))
    ]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
