"""Applies each op's rule to an exported graph, checking that examples stay apart."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from graphc import ops
from graphc.errors import ShapeError, TraceError
from graphc.importers.torch.blame import PYTHON_NUMBER, blaming, line_of
from graphc.importers.torch.complex_numbers import COMPLEX, Complex, part_by_part
from graphc.importers.torch.derivatives import pull_back
from graphc.importers.torch.examples import (
    DTYPES,
    HALF,
    Site,
    Traced,
    size_at,
    value_dtype,
)
from graphc.importers.torch.pointwise import POINTWISE
from graphc.importers.torch.rules import RULES
from graphc.importers.torch.totals import is_total, total
from graphc.importers.torch.watcher import tensors_in
from graphc.ir.graph import walk
from graphc.value import Value, asarray

_STORAGE_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_RESHAPES = {"view", "_unsafe_view"}
_SLICES = {"slice", "slice_scatter"}
_TAKE_SIZES = {*_RESHAPES, *_SLICES, "expand", "repeat", "native_group_norm"}
_KEEP_COUNTS = {
    *_RESHAPES,
    "expand",
    "unsqueeze",
    "clone",
    "alias",
    "_to_copy",
    "permute",
    "repeat",
}
_MOVE_ENTRIES = {*_KEEP_COUNTS, "squeeze", "slice", "select", "cat", "index", "embedding"}


def replay(
    results: Sequence[fx.Node], given: Mapping[fx.Node, Traced], site: Callable[[fx.Node], Site]
) -> list[Traced]:
    """The results' values. Ops that they do not need are left out, supported or not."""
    known: dict[fx.Node, Any] = dict(given)
    needed: set[Any] = set(walk(results, lambda node: node.all_input_nodes))
    for node in sorted(needed - known.keys()):
        with blaming(line_of(node)):
            if node.target is operator.getitem:
                source, position = node.args
                if position >= len(known[source]) or known[source][position] is None:
                    raise site(source).unsupported()
                known[node] = known[source][position]
            elif isinstance(node.meta.get("val"), Tensor | tuple | list):
                known[node] = _apply(site(node), known)
            elif node.target is torch.ops.aten._local_scalar_dense.default:
                if not (lengths := site(node).lengths):
                    raise TraceError(PYTHON_NUMBER)
                lengths.bind(node.meta["val"].node.expr, known[node.all_input_nodes[0]].value)
    return [known[node] for node in results]


def _apply(site: Site, known: Mapping[fx.Node, Any]) -> Traced | Sequence[Traced | None]:
    node, name = site.node, site.name
    operands = {x: known[x] for x in node.all_input_nodes if x in known}
    if name == "pull_back":
        return pull_back(site, operands)
    call = partial(_call, site, _rule(site))
    _check_dtype(site)
    if is_total(site, operands):
        return total(site, operands, call)
    inner = site.inner(
        [(x.meta["val"], traced.inner) for x, traced in operands.items()],
        reshapes=name in _RESHAPES,
    )
    counts = _counts_examples(site, operands)
    found = call({x: traced.value for x, traced in operands.items()})
    if name == "repeat" and inner is None and (axis := site.batch_axis(site.result)) is not None:
        inner = site.shape[axis]

    def fitted(value: Any, fake: Tensor) -> Any:
        if isinstance(value, Complex):
            return Complex(fitted(value.real, fake), fitted(value.imag, fake))
        value = ops.astype(asarray(value), value_dtype(fake.dtype))
        if site.lengths:
            value = site.lengths.fitted(value, fake, f"the length that reaches {site}")
        return _wrapped(value, fake.dtype) if name in POINTWISE else value

    if isinstance(node.meta["val"], Tensor):
        return Traced(fitted(found, site.result), inner, counts)
    pairs = zip(found, node.meta["val"], strict=False)
    return [None if x is None else Traced(fitted(x, fake), inner, counts) for x, fake in pairs]


def _rule(site: Site) -> Callable[..., Any]:
    name = site.name
    rule = partial(RULES[name], site) if name in RULES else POINTWISE.get(name)
    fakes = tensors_in([x.meta["val"] for x in (site.node, *site.node.all_input_nodes)])
    if any(x.is_complex() for x in fakes):
        is_move = name in _MOVE_ENTRIES and all(x.is_complex() for x in fakes[:2])
        rule = part_by_part(rule) if rule and is_move else COMPLEX.get(name)
        if rule is None:
            raise TraceError(
                f"{site} is not supported on complex numbers, which may only be multiplied and "
                "moved about. Compute with their real and imaginary parts."
            )
    if rule is None:
        raise site.unsupported()
    return rule


def _call(site: Site, rule: Callable[..., Any], values: Mapping[fx.Node, Any]) -> Any:
    def argument(x: fx.Node) -> Any:
        if x in values:
            return values[x]
        if site.lengths:
            number = x.meta["val"]
            return site.lengths.number(number.node.expr) if hasattr(number, "node") else number
        if not isinstance(x.meta["val"], int | torch.SymInt) or not _gives_a_shape(x, site):
            raise site.mixes()
        return size_at(x.meta["val"], 1)

    options = {key: x for key, x in site.node.kwargs.items() if key not in _STORAGE_OPTIONS}
    args, kwargs = fx.node.map_arg((site.node.args, options), argument)
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:  # an option that the rule does not know
        raise site.unsupported() from None
    try:
        return rule(*args, **kwargs)
    except ShapeError as error:
        if site.lengths is None:
            raise
        cause = str(error).partition(": ")[2].partition(".\n")[0]
        raise TraceError(
            f"{site} is not supported on a ragged axis: {cause}. Rewrite that part with other ops."
        ) from None


def _check_dtype(site: Site) -> None:
    """A narrow float may be moved about and widened, but nothing may be rounded to one."""
    dtype = site.result.dtype
    if site.node.target is torch.ops.aten.view.dtype and dtype != site.operand().dtype:
        raise TraceError(
            f"{site} reads the bits of {site.operand().dtype} as {dtype}, which graphc cannot. "
            "To convert the values, use `to`."
        )
    given = {x.dtype for x in tensors_in([x.meta["val"] for x in site.node.all_input_nodes[:1]])}
    is_exact = site.name in _MOVE_ENTRIES and given <= {dtype, torch.bool}
    if dtype.to_real() not in DTYPES or (dtype in HALF and not is_exact):
        raise TraceError(
            f"{site} rounds to {dtype}, and graphc computes in float32 or float64. Remove the "
            "cast or the `autocast`, and give the example inputs in float32."
        )


def _gives_a_shape(number: fx.Node, site: Site) -> bool:
    """That is all that a symbolic number may do: as a value, it would be taken for 1."""
    first, *rest = site.node.args
    if site.name == "arange":
        return site.batch_axis(site.result) is not None
    return site.name in _TAKE_SIZES or (
        isinstance(first, list) and number in first and number not in rest
    )


def _wrapped(value: Value, dtype: torch.dtype) -> Value:
    """All integers are held in 64 bits, but torch's narrower ones overflow sooner."""
    if value_dtype(dtype) != "int64" or dtype.itemsize == 8:
        return value
    limits = torch.iinfo(dtype)
    return ((value - limits.min) & (limits.max - limits.min)) + limits.min


def _counts_examples(site: Site, operands: Mapping[fx.Node, Traced]) -> bool:
    """Whether the result is `arange(examples)`. Its one use is as in `x[arange(examples), i]`."""
    name = site.name
    counters = [x for x, traced in operands.items() if traced.counts_examples]
    if name == "arange" and site.batch_axis(site.result) is not None:
        start, _, *step = site.node.args
        if site.shape != (1,) or start != 0 or step not in ([], [1]):
            raise site.mixes()
        return True
    if name in ("index", "index_put") and site.lengths is None:
        axis = site.batch_axis(site.operand())
        source, indices, *values = cast(Any, site.node.args)
        for place, index in enumerate(indices):
            is_mask = index is not None and index.meta["val"].dtype == torch.bool
            if index is not None and not is_mask and (index in counters) != (place == axis):
                raise site.mixes()
        if not any(x in counters for x in (source, *values)):
            return False
    if counters and name not in _KEEP_COUNTS:
        raise site.mixes()
    return bool(counters)
