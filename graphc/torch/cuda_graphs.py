"""Replays steps as CUDA graphs, so that small models are not bound by launching their kernels.

What a step launches depends only on the shapes of its tensors and on the values that the host
holds. Steps in which all of those recur are captured once, and later cost a single launch.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from graphc.torch import devices
from graphc.torch.compiler import global_settings
from graphc.torch.stages import Values

Function: TypeAlias = Callable[[Sequence[Values]], Sequence[Tensor]]
"""A pure function that launches kernels and never waits for one."""

_CALLS_TO_CAPTURE = 3
"""A capture costs as much as several plain calls, which a form that is rare would not repay."""
_MOST_GRAPHS = 256
_MOST_FORMS = 4096
_MOST_BYTES = 1 << 30
"""Of device memory, for all the graphs of one function."""
_LAUNCH_BYTES = 4 << 20
"""A kernel that writes more than this outlasts its launch, so replaying it gains nothing."""

_capturing = threading.Lock()
"""Torch allows one capture at a time."""


class Replayed:
    """Calls a function, or a CUDA graph of it once it has often met arguments of the same form."""

    def __init__(self, function: Function, device: torch.device) -> None:
        self._function, self._device = function, device
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, arguments: Sequence[Values]) -> Sequence[Tensor]:
        given = [x for values in arguments for x in values.values()]
        shapes = [x.shape if isinstance(x, Tensor) else x.tobytes() for x in given]
        form = global_settings(), torch.backends.cuda.matmul.fp32_precision, *shapes
        if graph := self._graphs.get(form):
            return graph.replay([x for x in given if isinstance(x, Tensor)])
        if len(self._calls) >= _MOST_FORMS:
            self._calls.clear()
        self._calls[form] += 1
        if self._calls[form] != _CALLS_TO_CAPTURE or len(self._graphs) >= _MOST_GRAPHS:
            return self._function(arguments)
        with _capturing, torch.cuda.device(self._device):
            return self._capture(form, arguments)

    def _capture(self, form: Hashable, arguments: Sequence[Values]) -> Sequence[Tensor]:
        """Make the call on the stream of captures, which warms that up, and capture if it pays."""
        stream, current = _capture_stream(self._device), torch.cuda.current_stream()
        count_before, bytes_before = _allocations()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                results = self._function(arguments)
        finally:
            current.wait_stream(stream)
        for result in results:
            result.record_stream(current)
        count, size = _allocations()
        count, size = count - count_before, size - bytes_before
        size += sum(x.nbytes for x in _tensors(arguments))
        held = sum(graph.nbytes for graph in self._graphs.values())
        room = min(_MOST_BYTES - held, devices.free_bytes(self._device) // 4)
        if size < min(room, count * _LAUNCH_BYTES):
            sibling = next(iter(self._graphs.values()), None)
            self._graphs[form] = _Graph(self._function, arguments, stream, sibling)
        return results


class _Graph:
    """One captured call, on tensors of its own. It shares its work space with a `sibling`."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Values],
        stream: torch.cuda.Stream,
        sibling: _Graph | None,
    ) -> None:
        own: list[Values] = [
            {key: torch.empty_like(x) if isinstance(x, Tensor) else x for key, x in values.items()}
            for values in arguments
        ]
        self._graph = torch.cuda.CUDAGraph()
        pool = sibling._graph.pool() if sibling else None
        # In any stricter mode, what another thread or the garbage collector does could spoil it.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="relaxed"):
            self._outputs = list(function(own))
        self._inputs = _tensors(own)
        self.nbytes = sum(x.nbytes for x in (*self._inputs, *self._outputs))
        self._input_groups, self._output_groups = _by_dtype(self._inputs), _by_dtype(self._outputs)

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        _copy(self._inputs, inputs, self._input_groups)
        self._graph.replay()
        results = [torch.empty_like(x) for x in self._outputs]
        _copy(results, self._outputs, self._output_groups)
        return results


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One serves all, since cuBLAS keeps a work space for each stream that it has run on."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _allocations() -> tuple[int, int]:
    """How many tensors the current device has ever been asked for, and their bytes."""
    statistics = torch.cuda.memory_stats()
    return statistics["allocation.all.allocated"], statistics["allocated_bytes.all.allocated"]


def _tensors(arguments: Sequence[Values]) -> list[Tensor]:
    return [x for values in arguments for x in values.values() if isinstance(x, Tensor)]


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.dtype].append(place)
    return list(places.values())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], groups: list[list[int]]) -> None:
    """One launch copies a whole group of tensors, provided that they have one dtype."""
    for group in groups:
        torch._foreach_copy_([targets[i] for i in group], [sources[i] for i in group])
