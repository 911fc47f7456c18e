"""Keeps a density's formula, and so its gradient, finite wherever the formula does not apply.

`where` alone would not: the cotangent of 0 that it sends to a NaN comes back as NaN. So an argument
that is out of range is first replaced with a harmless one, and the result is set right at the end.
"""

from __future__ import annotations

import math

from graphc import ops
from graphc.ops.arguments import common_shape
from graphc.value import Value, ValueLike, asarray, promoted, retyped


class Support:
    """Records, element by element, where one call's density is undefined, zero or infinite.

    `arguments` has the given ones as floats of one dtype. With `is_wide` that is float64, for
    formulas whose terms are far larger than their sum.
    """

    def __init__(self, *given: ValueLike, is_wide: bool = False) -> None:
        values = promoted(*given, at_least="float")
        self._dtype = values[0]._node.dtype
        self.arguments = [retyped(asarray(x), "float64") for x in given] if is_wide else values
        common_shape("take a density of", values)
        self._is_defined = self._is_possible = self._is_finite = asarray(True)

    def valid(self, x: Value, condition: Value, otherwise: float) -> Value:
        """A parameter. Where the condition fails, as any comparison with NaN does, it gives NaN."""
        self._is_defined &= condition
        return ops.where(condition, x, otherwise)

    def positive(self, x: Value) -> Value:
        return self.valid(x, x > 0, 1)

    def within(self, x: Value, condition: Value, otherwise: float) -> Value:
        """An outcome. Where the condition fails the density is 0, or for NaN undefined."""
        self._is_defined &= x == x
        self._is_possible &= condition
        return ops.where(condition, x, otherwise)

    def finite(self, x: Value) -> Value:
        return self.within(x, ops.isfinite(x), 0)

    def count(self, k: Value, most: ValueLike = math.inf) -> Value:
        return self.within(k, is_count(k) & (k <= most), 0)

    def log_power(self, x: Value, exponent: Value) -> Value:
        """The logarithm of `x ** exponent`, for an `x` from 0 up. `0 ** 0` is 1."""
        return exponent * ops.log(self._away_from(0, x, exponent))

    def log_power_of_rest(self, x: Value, exponent: Value) -> Value:
        """The same of `(1 - x) ** exponent`, for an `x` from 0 to 1."""
        return exponent * ops.log1p(-self._away_from(1, x, exponent))

    def _away_from(self, edge: int, x: Value, exponent: Value) -> Value:
        self._is_possible &= (x != edge) | (exponent <= 0)
        self._is_finite &= (x != edge) | (exponent >= 0)
        return ops.where(x == edge, 1 - edge, x)

    def result(self, formula: Value) -> Value:
        """The log-density. Where it is not finite, its gradient is 0."""
        # As a logarithm, and with the outcome's own NaN, so that a divergence is blamed on those.
        undefined = ops.minimum(ops.stop_gradient(self.arguments[0]), -1)
        edge = ops.log(ops.where(self._is_defined, self._is_possible, undefined))
        applies = self._is_defined & self._is_possible
        return retyped(
            ops.where(applies, ops.where(self._is_finite, formula, math.inf), edge), self._dtype
        )


def is_count(x: Value) -> Value:
    return (x >= 0) & (x < math.inf) & ops.equal(ops.floor(x), x)
