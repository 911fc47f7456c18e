"""The base class of layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, overload

import numpy as np

from graphc.attributes import SettingError, is_graphcs
from graphc.composing.builder import Builder, is_role, name_of
from graphc.composing.freezing import learned_reads, values_in
from graphc.composing.twins import generator
from graphc.errors import InputError, ShapeError
from graphc.ir.graph import walk
from graphc.model import Draw, Origin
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
    _was_frozen = False
    """By a call of its own `freeze`."""
    _is_frozen = False
    """By that, or as a part of a frozen layer."""
    _was_called = False

    rng: np.random.Generator
    """For initial weights. It is seeded by the composition's seed and the layer's name."""
    _rng_state: Mapping[str, Any]

    def build(self) -> None:
        """Call `self.parameter`, `self.state` and `self.add`, drawing from `self.rng`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `forward`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_own_names():
            self._home()
        results = self.forward(*args, **kwargs)
        self._was_called = True
        if self._was_frozen:
            for name in learned_reads(values_in(results), values_in([args, kwargs])):
                raise trace_error(
                    f"this {type(self).__name__} is frozen, but it reads {name!r}, which learns",
                    "Freeze that too, or pass what is to go on learning as an argument of the call",
                )
        return results

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses assignments that count in PyTorch, and would pass without effect here."""
        old = vars(self).get(name)
        if isinstance(old, Value) and self._is_own_weight(name, old) and not _reads(value, old):
            raise InputError(
                f"`{type(self).__name__}.{name}` holds the weight {name_of(old._node)!r}, which an "
                "assignment would not change. Set a weight with `net.load_state_dict`; share one "
                "by using it, as in `x @ embedding.weight.T`."
            )
        if is_graphcs(type(self)) and not name.startswith("_") and not isinstance(value, Value):
            self._require_effect(name)
        super().__setattr__(name, value)

    def _require_effect(self, setting: str) -> None:
        """Of a built-in layer, whose settings are known to be read only while composing."""
        problem = f"setting `{setting}` on this {type(self).__name__} would have no effect"
        if setting in ("trainable", "requires_grad", "frozen"):
            raise SettingError(f"{problem}. Call `freeze` before `add`, or set a rate in `rates`.")
        if self._was_called and setting != "rng":
            raise SettingError(
                f"{problem} on its calls so far, which are part of the graph. Build the model "
                "again with the new setting, and carry the weights over with `load_state_dict`."
            )

    def _is_own_weight(self, attribute: str, value: Value) -> bool:
        """Whether the layer declared it, or it was assigned before `add` in place of one."""
        if self._added_to is None or not is_role(value._node, "variable"):
            return False
        is_declared = name_of(value._node).startswith(self._qualified(""))
        return is_declared or self._qualified(attribute) in self._added_to.model.variables

    def parameter(
        self, name: str, array: Any, *, trainable: bool = True, bounds: Any = None
    ) -> Value:
        """A weight called `<layer>.<name>`. `array` may be a function that draws it from `rng`."""
        home, name = self._home(), self._qualified(name)
        draw = array if callable(array) else None
        trainable = bool(trainable) and not self._is_frozen
        array = draw(self.rng) if draw else array
        weight = home.parameter(name, array, trainable=trainable, bounds=bounds)
        if self._has_drawn():
            origin = Origin(home.model.variables[name], name, draw, home.model.is_seeded)
            home.twins.admit({name: origin})
        return weight

    def _has_drawn(self) -> bool:
        """From the generator that it was given, since this was last asked."""
        before, self._rng_state = self._rng_state, self._given_rng.bit_generator.state
        return before != self._rng_state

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
        return self._home().add(self._qualified(name), layer, frozen=self._is_frozen)

    def freeze(self) -> Self:
        """Keep `learn` from changing this layer, and all that it adds. Call it before `add`."""
        if self._added_to is not None:
            raise InputError(f"{self._added_as!r} is already added. Call `freeze` before `add`.")
        self._was_frozen = self._is_frozen = True
        return self

    def _attach(self, builder: Builder, name: str, frozen: bool) -> Self:
        if self._added_to is not None and self._has_own_names():
            raise InputError(
                f"This layer was already added, as {self._added_as!r}. To share its weights, call "
                "it again, or nest its composition; for separate ones, make a new layer."
            )
        self.rng = self._given_rng = generator(builder.model.seed, name)
        self._rng_state = self.rng.bit_generator.state
        self._is_frozen = self._was_frozen or frozen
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

    def _uniform(self, fan: int, *shape: int) -> Draw:
        """PyTorch's usual initial weights."""
        check_size(shape)
        bound = fan**-0.5 if fan else 0.0
        return lambda rng: rng.uniform(-bound, bound, shape)

    def _features(self, x: ValueLike, *sizes: int) -> Value:
        """`x`, whose last axes must have these sizes."""
        try:
            x = asarray(x)
        except ShapeError:
            if not isinstance(x, tuple):
                raise
            raise shape_error(
                f"{type(self).__name__} `{self._added_as}` takes one value, not a tuple",
                "A recurrent layer returns `(outputs, state)`; take `[0]` of that",
            ) from None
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
