"""Runs a program's steps on a device, without waiting for any of them until a block ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from graphc.ir.arrays import fixed_size
from graphc.ir.elementwise import cast, where
from graphc.ir.leaves import EXAMPLES, Placeholder, placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import Block, Column, Program
from graphc.torch import devices
from graphc.torch.cuda_graphs import Function, Replayed
from graphc.torch.devices import Residents, download, plain_settings, upload
from graphc.torch.lowering import Host, Key, node_of
from graphc.torch.pipeline import Pipeline
from graphc.torch.stages import Values

_HALTED = placeholder("variable", "torch:halted", "bool")
_APPLIED = placeholder("variable", "torch:applied", "int64")
_MOST_STEPS = 4096
"""Each step in a chunk holds a few small tensors, so their number is limited as well."""
_REPLAYED_TOGETHER = 16
"""Steps in one CUDA graph, where they are alike. They share the cost of feeding it."""


def _masked_updates(program: Program) -> dict[Node, Node]:
    """The host goes on past a halt that it has not seen, so a flag voids the later updates."""
    if program.halt is None:
        return dict(program.updates)
    halted = _HALTED | program.halt
    updates = {old: where(halted, old, new) for old, new in program.updates.items()}
    return updates | {_HALTED: halted, _APPLIED: _APPLIED + cast(~halted, "int64")}


def _has_graphs(compiled: bool, device: torch.device) -> bool:
    """Only the compiled mode replays its steps: "torch-eager" is there to be followed op by op."""
    return compiled and device.type == "cuda"


class TorchProgram:
    """An `Executable` for a program whose gradients have not been expanded."""

    def __init__(self, program: Program, *, compiled: bool, device: torch.device) -> None:
        self.device = device
        self.outputs = program.outputs
        self.variables = program.placeholders("variable")
        self.updates = _masked_updates(program)
        roots = [*(output.node for output in self.outputs.values()), *self.updates.values()]
        self.pipeline = Pipeline(roots, compiled=compiled)
        with plain_settings(device):
            self.constants = self.pipeline.constants(device)
        self.fed: dict[Key, Placeholder] = {}
        """What changes from step to step, apart from the variables."""
        for key in self.pipeline.inputs:
            op = node_of(key).op
            if isinstance(op, Placeholder) and op.role != "variable":
                self.fed[key] = op
        self.is_replayed = _has_graphs(compiled, device) and self.pipeline.only_launches
        is_ragged = bool(program.placeholders("size").keys() - {EXAMPLES})
        is_plain = not is_ragged and not self.pipeline.has_loops
        self.span = _REPLAYED_TOGETHER if self.is_replayed and is_plain else 1
        """How many steps are taken as one."""

    def take(self, arguments: Sequence[Values]) -> list[Tensor]:
        """Steps as a pure function of the variables, followed by what each step is fed.

        It gives the variables that change, and then the rows that the steps add to each output.
        """
        variables, *steps = arguments
        rows = []
        for given in steps:
            values = {**self.constants, **variables, **given}
            self.pipeline.run(values, self.device)
            rows.append(
                [
                    values[x][None] if axis is None else values[x]
                    for x, axis in self.outputs.values()
                ]
            )
            # Data may be the caller's memory, which a variable must not be.
            variables = variables | {
                old: values[new].clone() if new in given else values[new]
                for old, new in self.updates.items()
            }
        return [*(variables[x] for x in self.updates), *map(_joined, zip(*rows, strict=True))]

    def start(self) -> TorchSession:
        return TorchSession(self)


class TorchSession:
    def __init__(self, program: TorchProgram) -> None:
        self._program = program
        self._device = program.device
        self._residents = Residents(program.device)
        # One tuple of tensors that are never changed in place, so an interrupt finds whole steps.
        self._state: tuple[int, Values] = (0, {})
        self._take: Function = program.take
        if program.is_replayed:
            self._take = Replayed(program.take, program.device)

    @property
    def completed(self) -> int:
        taken, variables = self._state
        return int(variables[_APPLIED]) if taken and _APPLIED in variables else taken

    def rewind(self) -> None:
        self._state = (0, self._state[1])

    def write(self, variables: Mapping[str, Array]) -> None:
        with plain_settings(self._device):
            for name, array in variables.items():
                if node := self._program.variables.get(name):
                    copy = np.array(array, node.dtype, order="C")
                    self._state[1][node] = upload(copy, self._device)

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        variables = self._program.variables
        return {name: download(self._state[1][variables[name]]).copy() for name in names}

    def bind(self, block: Block, outputs: Mapping[str, Array]) -> Callable[[], object]:
        return partial(self._run, block, outputs, self._copied_rows)

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        try:
            self._run(block, outputs, self._residents.rows)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error).splitlines()[0]) from error
            raise

    def _copied_rows(self, column: Column, dtype: str) -> Tensor:
        return upload(column.take(dtype), self._device)

    def _run(
        self, block: Block, outputs: Mapping[str, Array], rows: Callable[[Column, str], Tensor]
    ) -> None:
        with plain_settings(self._device):
            self._begin()
            for first, stop in self._chunks(block, outputs):
                feed, results = self._feed(block, first, stop, rows), []
                while steps := list(islice(feed, self._program.span)):
                    results.append(self._advance(steps))
                self._deliver(block, first, stop, results, outputs)

    def _begin(self) -> None:
        self.rewind()
        variables = self._state[1]
        if _HALTED in self._program.updates:
            variables[_HALTED] = torch.zeros((), dtype=torch.bool, device=self._device)
            variables[_APPLIED] = torch.zeros((), dtype=torch.int64, device=self._device)

    def _chunks(self, block: Block, outputs: Mapping[str, Array]) -> Iterable[tuple[int, int]]:
        """Spans of steps whose data and results take a bounded amount of memory."""
        if block.steps == 1:
            return [(0, 1)]
        size = sum(array.nbytes for array in outputs.values())
        for key, op in self._program.fed.items():
            if op.axis is not None:
                width = fixed_size(node_of(key).shape)
                size += int(block.bounds[op.axis][-1] * width) * np.dtype(op.dtype).itemsize
        count = min(max(1, block.steps * devices.CHUNK_BYTES // max(1, size)), _MOST_STEPS)
        return pairwise([*range(0, block.steps, count), block.steps])

    def _feed(
        self, block: Block, first: int, stop: int, rows: Callable[[Column, str], Tensor]
    ) -> Iterator[Values]:
        """The placeholders' values for each of these steps."""
        series: dict[Key, Iterable[object]] = {}
        for key, op in self._program.fed.items():
            if op.role == "size":
                series[key] = np.diff(block.bounds[op.name][first : stop + 1])
            elif op.role == "step":
                scalars = np.asarray(block.scalars[op.name][first:stop], op.dtype)
                series[key] = scalars if isinstance(key, Host) else upload(scalars, self._device)
            else:
                assert op.axis is not None
                ends = block.bounds[op.axis][first : stop + 1]
                column = block.data[op.name].part(int(ends[0]), int(ends[-1]))
                if isinstance(key, Host):
                    series[key] = np.split(column.take(op.dtype), ends[1:-1] - ends[0])
                else:
                    series[key] = rows(column, op.dtype).split_with_sizes(np.diff(ends).tolist())
        steps = {key: iter(values) for key, values in series.items()}
        for _ in range(first, stop):
            yield {key: next(values) for key, values in steps.items()}

    def _advance(self, steps: Sequence[Values]) -> Sequence[Tensor]:
        """Take these steps, and return their outputs."""
        (taken, variables), updated = self._state, self._program.updates
        results = self._take([variables, *steps])
        self._state = taken + len(steps), variables | dict(zip(updated, results, strict=False))
        return results[len(updated) :]

    def _deliver(
        self,
        block: Block,
        first: int,
        stop: int,
        results: Sequence[Sequence[Tensor]],
        outputs: Mapping[str, Array],
    ) -> None:
        """Copy out the results of the steps from `first` to `stop`. Here the host waits."""
        columns = zip(*results, strict=True)
        for (name, (_, axis)), parts in zip(self._program.outputs.items(), columns, strict=True):
            ends = (first, stop) if axis is None else block.bounds[axis][[first, stop]]
            outputs[name][slice(*ends)] = download(_joined(parts))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]
