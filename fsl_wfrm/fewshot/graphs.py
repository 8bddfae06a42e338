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


_WORKSPACES: WeakKeyDictionary[Encoder, _Workspace] = WeakKeyDictionary()


@contextmanager
def replaying(encoder: Encoder, step: Callable[[], Tensor]) -> Iterator[Callable[[], Tensor]]:
    """Yield a stand-in for `step`, which runs it once, records it once, and then replays that.

    All that changes from one step to the next must lie in tensors on the GPU.
    """
    if encoder not in _WORKSPACES:
        _WORKSPACES[encoder] = _Workspace(torch.cuda.Stream(encoder.device))
    workspace, results = _WORKSPACES[encoder], list[Tensor]()

    def replay() -> Tensor:
        if not results:  # Libraries and optimisers set themselves up in the first step.
            results.append(step())
            return results[0]
        if len(results) == 1:
            graph = torch.cuda.CUDAGraph()
            pool = None if workspace.graph is None else workspace.graph.pool()
            # torch.cuda.graph would also empty the allocator's cache, for every episode.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                results.append(step())
            finally:
                graph.capture_end()
            workspace.graph = graph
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
