"""The objects that users call, each made from a function that gives a log-density."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.ops import exp
from graphc.value import Value


class Continuous:
    """A distribution. Calling it with its parameters gives one that takes only the outcome."""

    def __init__(self, logpdf: Callable[..., Value]) -> None:
        self.logpdf, self.__doc__ = logpdf, logpdf.__doc__

    def pdf(self, *args: Any, **kwargs: Any) -> Value:
        return exp(self.logpdf(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Continuous:
        return Continuous(lambda x, *others: self.logpdf(x, *others, *args, **kwargs))


class Discrete:
    """A distribution. Calling it with its parameters gives one that takes only the outcome."""

    def __init__(self, logpmf: Callable[..., Value]) -> None:
        self.logpmf, self.__doc__ = logpmf, logpmf.__doc__

    def pmf(self, *args: Any, **kwargs: Any) -> Value:
        return exp(self.logpmf(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Discrete:
        return Discrete(lambda k: self.logpmf(k, *args, **kwargs))
