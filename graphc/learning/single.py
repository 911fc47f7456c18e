"""The short way through `run_one`: a call prepared once, on arrays that stay where they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Borrow, Borrower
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


def _declined(example: dict[str, Any]) -> bool:
    return True


class PreparedCall:
    """For examples with the same names as `data`. One thread uses it at a time."""

    def __init__(self, query: Query, compiled: Compiled, data: Dataset) -> None:
        self._model = query.model
        self._revision = query.model.revision
        self._latest = -1
        buffers = {field: np.zeros((1, *field.shape), field.dtype) for field in data.fields}
        rows = {field: buffer[0, ...] for field, buffer in buffers.items()}
        self._inputs = [(x.name, x.shape, _EXACT_KINDS[x.dtype.kind], rows[x]) for x in rows]
        self._bare_name = data.fields[0].name if len(rows) == len(query.inputs) == 1 else None
        block = compiled.block(Schedule(Dataset(buffers.items(), 1), 1, 0, 0).steps(0, 1), {})
        outputs = compiled.allocate(block, {})
        self._outputs = [(field.name, outputs[field.column][0, ...]) for field in query.results]
        self._fault = outputs.get(FAULT)
        self._runner = Runner(compiled)
        self._runner.load(self._model.variables)
        session = self._runner.session
        self._call = session.bind(block, outputs)
        self._borrow: Borrow = _declined
        if isinstance(session, Borrower):
            inputs = {field.name: (field.column, row) for field, row in rows.items()}
            self._borrow = session.borrower(inputs) or _declined

    def is_reusable(self, example: Any) -> bool:
        """False if a call prepared for this example would be of more use."""
        other_names = type(example) is dict and example.keys() != {x[0] for x in self._inputs}
        return self._revision == self._model.revision and not other_names

    def run(self, example: Any) -> dict[str, Array] | None:
        """The results, or None if anything is unusual: the general way converts or explains it."""
        model = self._model
        if type(example) is not dict:
            example = {self._bare_name: example}
        if self._revision != model.revision:
            return None
        if self._latest != Variable.latest:
            latest = Variable.latest
            self._runner.load(model.variables)
            self._latest = latest
        if self._borrow(example) and not self._run_on_copies(example):
            return None
        model.runs += 1
        results = {}
        for name, buffer in self._outputs:
            results[name] = buffer.copy()
        return results

    def _run_on_copies(self, example: dict[str, Any]) -> bool:
        if len(example) != len(self._inputs):
            return False
        for name, shape, kinds, buffer in self._inputs:
            x: Any = example.get(name)
            if type(x) not in _PLAIN or x.shape != shape or x.dtype.kind not in kinds:
                return False
            buffer[...] = x
        self._call()
        return self._fault is None or not self._fault[0]
