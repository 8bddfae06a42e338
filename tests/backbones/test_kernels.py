import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_wfrm.backbones import kernels


@pytest.mark.parametrize("operation", ["linear", "attention"])
def test_widened_products_round_as_pytorchs_bfloat16_does(operation, monkeypatch):
    monkeypatch.setattr(kernels, "has_bfloat16", lambda device: False)
    widened = getattr(kernels.choose_kernels(torch.device("cpu"), torch.bfloat16), operation)
    native, shapes = F.linear, [(4, 9, 64), (48, 64), (48,)]
    if operation == "attention":
        native, shapes = kernels.plain_attention, [(2, 3, 9, 16), (2, 3, 11, 16), (2, 3, 11, 16)]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(s, generator=generator).bfloat16().requires_grad_() for s in shapes]
    results = []
    for function in (widened, native):
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output.float().sin().sum(), inputs)])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours == theirs).float().mean() > 0.9  # The order of a sum can tip a rounding.
        torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_plan_for_an_apple_gpu_counts_the_scores_that_plain_attention_keeps(dtype):
    """PyTorch trains on MPS through this same composite, which a CPU can be made to use."""
    chosen, tokens, kept = kernels.choose_kernels(torch.device("mps"), dtype), 50, {}
    inputs = [torch.randn(1, 1, tokens, 4, dtype=dtype, requires_grad=True) for _ in range(3)]

    def keep(tensor):
        if tensor.shape[-2:] == (tokens, tokens):
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        chosen.attention(*inputs)
    assert sum(kept.values()) == chosen.score_bytes * tokens**2 > 0
