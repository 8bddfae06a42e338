"""Repeating a small step as a CUDA graph, since launching its kernels takes longer than they do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fsl_wfrm.adapters.vit import Encoder

MAX_TOKENS = 2**15
MIN_STEPS = 4


@dataclass
class _Workspace:
    stream: torch.cuda.Stream
    graph: torch.cuda.CUDAGraph | None = None
    """The last episode's, kept so that the next can take over its memory."""
    pool_bytes: int = 0


_WORKSPACES: WeakKeyDictionary[Encoder, _Workspace] = WeakKeyDictionary()


def pool_bytes(encoder: Encoder) -> int:
    """What graphs keep for themselves, though the allocator counts it as unused."""
    return _WORKSPACES[encoder].pool_bytes if encoder in _WORKSPACES else 0


@contextmanager
def replaying(encoder: Encoder, step: Callable[[], Tensor]) -> Iterator[Callable[[], Tensor]]:
    """Yield a stand-in for `step`, which runs it once, records it once, and then replays that.

    All that changes from one step to the next must lie in tensors on the GPU.
    """
    if encoder not in _WORKSPACES:
        _WORKSPACES[encoder] = _Workspace(torch.cuda.Stream(encoder.device))
    workspace, results = _WORKSPACES[encoder], list[Tensor]()
    # Destroying a graph frees its stream's cuBLAS workspace, so the last one outlives our replays.
    previous = workspace.graph

    def replay() -> Tensor:
        if not results:  # Libraries and optimisers set themselves up in the first step.
            results.append(step())
            return results[0]
        if len(results) == 1:
            graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(encoder.device)
            pool = None if previous is None else previous.pool()
            # torch.cuda.graph would also empty the allocator's cache, for every episode.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                results.append(step())
            finally:
                graph.capture_end()
            workspace.graph = graph
            workspace.pool_bytes += max(0, torch.cuda.memory_reserved(encoder.device) - before)
        assert workspace.graph is not None
        workspace.graph.replay()
        return results[1]

    outer = torch.cuda.current_stream(encoder.device)
    workspace.stream.wait_stream(outer)
    try:
        with torch.cuda.stream(workspace.stream):  # The default stream cannot be recorded.
            yield replay
    finally:
        outer.wait_stream(workspace.stream)
