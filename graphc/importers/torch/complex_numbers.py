"""Complex tensors as pairs of values, for the few ops that rotary embeddings use on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from graphc import ops
from graphc.value import Value


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)


def _product(x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return Complex(a * c - b * d, a * d + b * c)


def _exp(x: Complex) -> Complex:
    return _polar(ops.exp(x.real), x.imag)


def _polar(size: Value, angle: Value) -> Complex:
    return Complex(size * ops.cos(angle), size * ops.sin(angle))


COMPLEX: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: ops.stack([x.real, x.imag], -1),
    "polar": _polar,
    "exp": _exp,
    "mul": _product,
}


def part_by_part(rule: Callable[..., Value]) -> Callable[..., Complex]:
    """For a rule that only moves entries."""

    def both(*args: Any, **options: Any) -> Complex:
        reals = pytree.tree_map_only(Complex, lambda x: x.real, args)
        imags = pytree.tree_map_only(Complex, lambda x: x.imag, args)
        return Complex(rule(*reals, **options), rule(*imags, **options))

    return both
