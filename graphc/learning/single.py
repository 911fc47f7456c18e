"""The short way through `run_one`: a call prepared once, on arrays that stay where they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.compiled import NOISE, Compiled, Runner
from graphc.learning.data import Dataset
from graphc.learning.programs import FAULT
from graphc.learning.query import Query
from graphc.learning.schedule import Schedule
from graphc.model import Variable

_PLAIN = frozenset({np.ndarray, np.memmap, *np.sctypeDict.values()})
_EXACT_KINDS = {"f": "fiub", "i": "ib", "b": "b"}


def can_prepare(query: Query, compiled: Compiled, data: Dataset) -> bool:
    is_dense = all(field.axis == EXAMPLES for field in [*data.fields, *query.results])
    return is_dense and not query.states and NOISE not in compiled.columns


class PreparedCall:
    """For examples with the same names as `data`. One thread uses it at a time."""

    def __init__(self, query: Query, compiled: Compiled, data: Dataset) -> None:
        self._model = query.model
        self._revision = query.model.revision
        self._latest = -1
        buffers = {field: np.zeros((1, *field.shape), field.dtype) for field in data.fields}
        self._inputs = [
            (field.name, field.shape, _EXACT_KINDS[field.dtype.kind], buffer[0, ...])
            for field, buffer in buffers.items()
        ]
        self._count = len(buffers)
        block = compiled.block(Schedule(Dataset(buffers.items(), 1), 1, 0, 0).steps(0, 1), {})
        outputs = compiled.allocate(block, {})
        self._outputs = [(field.name, outputs[field.column][0, ...]) for field in query.results]
        self._fault = outputs.get(FAULT)
        self._runner = Runner(compiled)
        self._runner.load(self._model.variables)
        self._call = self._runner.session.bind(block, outputs)

    def is_reusable(self, example: Any) -> bool:
        """False if a call prepared for this example would be of more use."""
        other_names = type(example) is dict and example.keys() != {x[0] for x in self._inputs}
        return self._revision == self._model.revision and not other_names

    def run(self, example: Any) -> dict[str, Array] | None:
        """The results, or None if anything is unusual: the general way converts or explains it."""
        model = self._model
        if type(example) is not dict:
            example = dict.fromkeys(model.inputs, example) if len(model.inputs) == 1 else {}
        if not example or len(example) != self._count or self._revision != model.revision:
            return None
        for name, shape, kinds, buffer in self._inputs:
            x = example.get(name)
            if type(x) not in _PLAIN or x.shape != shape or x.dtype.kind not in kinds:
                return None
            buffer[...] = x
        if self._latest != Variable.latest:
            latest = Variable.latest
            self._runner.load(model.variables)
            self._latest = latest
        self._call()
        if self._fault is not None and self._fault[0]:
            return None
        model.runs += 1
        results = {}
        for name, buffer in self._outputs:
            results[name] = buffer.copy()
        return results
