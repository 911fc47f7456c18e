"""The base class of layers."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, overload

import numpy as np

from graphc.composing.builder import Builder, is_role, name_of
from graphc.errors import InputError
from graphc.ir.graph import walk
from graphc.ir.node import Array
from graphc.tracing.blame import shape_error, trace_error
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, asarray, describe

SomeLayer = TypeVar("SomeLayer", bound="Layer")


class Layer:
    """Weights and a function of them, for one example.

    `build` declares the weights when the layer is added to a composition; `forward` computes.
    """

    # Defaults on the class, so that a subclass need not call `super().__init__()`.
    _added_to: Builder | None = None
    _added_as = ""
    _is_frozen = False

    rng: np.random.Generator
    """For initial weights. It is seeded by the composition's seed and the layer's name."""

    def build(self) -> None:
        """Call `self.parameter`, `self.state` and `self.add`, drawing from `self.rng`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `forward`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_own_names():
            self._home()
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """In PyTorch, an assignment ties or initializes a weight. Here it would only hide one."""
        old = vars(self).get(name)
        if isinstance(old, Value) and is_role(old._node, "variable") and not _reads(value, old):
            warnings.warn(
                f"`{type(self).__name__}.{name}` held the weight {name_of(old._node)!r}. "
                "Assigning to it changes neither that weight nor the calls made so far. Set a "
                "weight with `net.load_state_dict`; share one by using it, as in "
                "`x @ embedding.weight.T`.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def parameter(self, name: str, array: Any, *, trainable: bool = True) -> Value:
        """A weight called `<layer>.<name>`."""
        trainable = bool(trainable) and not self._is_frozen
        return self._home().parameter(self._qualified(name), array, trainable=trainable)

    def state(self, name: str, array: Any) -> Value:
        """A state called `<layer>.<name>`."""
        return self._home().state(self._qualified(name), array, resets=True)

    def update(self, state: Any, fn: Callable[..., Any], *values: Any) -> None:
        """As `Composition.update`."""
        self._home().update(state, fn, values)

    @overload
    def add(self, name: str, layer: SomeLayer) -> SomeLayer: ...
    @overload
    def add(self, name: str, layer: Any) -> Any: ...
    def add(self, name: str, layer: Any) -> Any:
        """A layer or a composition inside this one, called `<layer>.<name>`."""
        if self._is_frozen and isinstance(layer, Layer):
            layer.freeze()
        return self._home().add(self._qualified(name), layer)

    def freeze(self) -> Self:
        """Keep `learn` from changing this layer's weights. Call it before `add`."""
        if self._added_to is not None:
            raise InputError(f"{self._added_as!r} is already added. Call `freeze` before `add`.")
        self._is_frozen = True
        return self

    def _attach(self, builder: Builder, name: str) -> Self:
        if self._added_to is not None and self._has_own_names():
            raise InputError(
                f"This layer was already added, as {self._added_as!r}. To share its weights, call "
                "it again, or nest its composition; for separate ones, make a new layer."
            )
        digest = hashlib.sha256(name.encode(errors="replace")).digest()
        self.rng = np.random.default_rng([builder.model.seed, int.from_bytes(digest[:16])])
        self._added_to, self._added_as = builder, name
        try:
            self.build()
        except BaseException:
            self._added_to = None
            raise
        return self

    def _has_own_names(self) -> bool:
        """A layer that declares nothing, as `Dropout`, can serve any composition."""
        return type(self).build is not Layer.build

    def _home(self) -> Builder:
        if self._added_to is None:
            raise trace_error(
                f"this {type(self).__name__} belongs to no composition yet",
                "Use what `net.add(name, layer)` returns, and declare weights in `build`",
            )
        return self._added_to

    def _qualified(self, name: str) -> str:
        return f"{self._added_as}.{name}"

    def _uniform(self, fan: int, *shape: int) -> Array:
        """PyTorch's usual initial weights."""
        check_size(shape)
        bound = fan**-0.5 if fan else 0.0
        return self.rng.uniform(-bound, bound, shape)

    def _features(self, x: ValueLike, *sizes: int) -> Value:
        """`x`, whose last axes must have these sizes."""
        x = asarray(x)
        if x._node.shape[x.ndim - len(sizes) :] != sizes:
            wanted = ", ".join(map(str, sizes))
            raise shape_error(
                f"{type(self).__name__} `{self._added_as}` takes [..., {wanted}], "
                f"not {describe(x)}",
                "Features lie on the last axis; reshape the value, or change the layer's size",
            )
        return x


def _reads(value: object, weight: Value) -> bool:
    return isinstance(value, Value) and weight._node in walk([value._node])
