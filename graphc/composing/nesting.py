"""Calling one composition inside another, by writing out its graph on the outer one's values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.composing.builder import Builder, is_role, update_roots, variable_node
from graphc.composing.freezing import statistics, with_running_statistics
from graphc.composing.headers import input_behind
from graphc.errors import InputError
from graphc.ir import arrays
from graphc.ir.derivatives import Derivative, alias
from graphc.ir.elementwise import Elementwise, stop_gradient
from graphc.ir.example import NOISE_KEY, Checked, Named, Pool, Scope, new_scope
from graphc.ir.graph import rewrite, walk
from graphc.ir.leaves import Constant, as_node, constant
from graphc.ir.node import Dim, Node, is_float
from graphc.tracing.blame import shape_error
from graphc.tracing.noise import fresh_key, numbered
from graphc.tracing.scopes import captured, require_top_level
from graphc.tracing.sizes import check_size_of, mismatch_remedy, shortened, split_cut
from graphc.value import Value, ValueLike, asarray, describe, node_in, retyped, with_recipes


class Nested:
    """A composition as a part of another. Call it with its inputs for a dict of its outputs."""

    def __init__(self, inner: Builder, outer: Builder, name: str, frozen: bool) -> None:
        if inner is outer:
            raise InputError("A composition cannot be added to itself. Add a `select` of it.")
        if inner.model.dtype != outer.model.dtype:
            raise InputError(
                f"{name!r} is a {inner.model.dtype} composition, so it cannot share its weights "
                f"with a {outer.model.dtype} one. Give both the same `dtype`."
            )
        self._inner, self._outer, self._name, self._is_frozen = inner, outer, name, frozen
        self._share_variables()

    def __call__(self, /, *values: ValueLike, **named: ValueLike) -> dict[str, Value]:
        inner, model = self._inner.model, self._outer.model
        if self._is_frozen:
            inner = with_running_statistics(inner)
        outputs = {name: inner.nodes[name] for name in self._inner.outputs}
        roots = [*outputs.values(), *update_roots(inner.updates)]
        used = set(walk(roots))
        if inner.updates or any(isinstance(node.op, Pool) for node in used):
            require_top_level(f"`{self._name}`, which updates state or has batch norm,")

        given = self._arguments(values, named)
        bound = self._bind(given, used)
        bound |= {old: captured(new) for old, new in self._share_variables().items()}
        if NOISE_KEY in used:
            bound[NOISE_KEY] = numbered(fresh_key(), model)
        scopes: dict[Node, Node] = defaultdict(new_scope)

        def call(*arguments: Value) -> list[Value]:
            rebound = bound | self._bind(dict(zip(given, arguments, strict=True)), used)
            values = [Value(node, model) for node in _instantiate(roots, rebound, scopes)]
            return with_recipes(values, call, *arguments)

        found = call(*given.values())
        new = dict(zip(roots, found, strict=True))
        for update in inner.updates:
            states = [new[state]._node for state in update.states]
            scope = update.scope and scopes[update.scope]
            self._outer.record(states, [new[result] for result in update.results], scope)
        self._share_headers(bound, {name: new[node]._node for name, node in outputs.items()})
        return dict(zip(outputs, found, strict=False))

    def _share_headers(self, bound: Mapping[Node, Node], results: Mapping[str, Node]) -> None:
        """Column names that either model learns then hold for the other too."""
        inner, outer = self._inner.model, self._outer
        for name, slot in inner.inputs.items():
            if slot in bound and (source := input_behind(bound[slot])) in outer.model.inputs:
                outer.share_headers(source, inner.headers_of(name))
        for name, result in results.items():
            outer.nested_headers[result] = inner.headers_of(name)

    def _share_variables(self) -> dict[Node, Node]:
        """Each weight gets one outer name, however often and by whatever path it is added."""
        inner, model = self._inner.model, self._outer.model
        names, moving = model.variable_names(), statistics(inner)
        shared, arrivals = {}, {}
        for name, variable in inner.variables.items():
            can_learn = variable.trainable or name in moving
            is_frozen = variable in inner.frozen or (self._is_frozen and can_learn)
            if variable not in names:
                names[variable] = [f"{self._name}.{name}"]
                self._outer.register(names[variable][0], variable)
                if is_frozen:
                    model.frozen[variable] = None
                origin = inner.origins.get(variable)
                if origin and not (origin.is_seen and inner.epochs):  # learning relied on it
                    arrivals[names[variable][0]] = origin
            elif (can_learn or is_frozen) and is_frozen != (variable in model.frozen):
                raise self._half_frozen(names[variable][0], is_frozen)
            node = variable_node(names[variable][0], variable)
            is_held = self._is_frozen and variable.trainable
            shared[variable_node(name, variable)] = stop_gradient(node) if is_held else node
        self._outer.twins.admit(arrivals)
        return shared

    def _half_frozen(self, name: str, is_frozen: bool) -> InputError:
        here, there = ("is frozen", "learns") if is_frozen else ("learns", "is frozen")
        return InputError(
            f"{name!r} {there}, and {self._name!r} shares it but {here}. One weight cannot do "
            "both. Freeze a `copy.deepcopy` of the composition; or, for a result that follows the "
            "weights and does not teach them, use `gx.stop_gradient` in place of `freeze`."
        )

    def _arguments(self, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Value]:
        inputs = list(self._inner.model.inputs)
        wrong = [name for name in named if name not in inputs[len(values) :]]
        if wrong or len(values) > len(inputs):
            got = wrong or f"{len(values)} values"
            raise InputError(f"{self._name!r} takes the inputs {inputs}, once each, not {got}.")
        given = {**dict(zip(inputs, values, strict=False)), **named}
        return {name: asarray(value) for name, value in given.items()}

    def _bind(self, given: Mapping[str, Value], used: set[Node]) -> dict[Node, Node]:
        """What stands for each of the inner inputs and ragged axes."""
        inputs, model = self._inner.model.inputs, self._outer.model
        bound: dict[Node, Node] = {}
        axes: dict[Node, Dim] = {}
        for name, value in given.items():
            slot = inputs[name]
            problem = (
                f"the input `{name}` of `{self._name}` is "
                f"{describe(Value(slot, self._inner.model))}, not {describe(value)}"
            )
            if value.ndim != slot.rank:
                raise shape_error(problem, "Shapes describe one example; `gx.scan` maps over rows")
            for dim, size in zip(slot.shape, value._node.shape, strict=True):
                wanted = dim if isinstance(dim, int) else axes.setdefault(dim, size)
                if wanted != size:
                    raise shape_error(problem, mismatch_remedy(wanted, size))
            if not is_float(slot.dtype) and value._node.dtype not in ("bool", slot.dtype):
                raise shape_error(problem, "Convert it with `gx.astype`")
            bound[slot] = captured(node_in(retyped(value, slot.dtype), model))
        bound |= {axis: as_node(size) for axis, size in axes.items()}
        lacking = used - bound.keys()
        missing = [name for name, slot in inputs.items() if lacking & {slot, *slot.shape}]
        if missing:
            raise InputError(f"{self._name!r} also needs the inputs {missing}.")
        return bound


def _instantiate(
    roots: Sequence[Node], bound: Mapping[Node, Node], scopes: Mapping[Node, Node]
) -> list[Node]:
    """A copy with `scopes` of its own and no names. A ragged axis may have become a fixed one."""
    has_derivatives = any(isinstance(node.op, Derivative) for node in walk(roots))

    def rule(node: Node, operands: list[Node]) -> Node:
        if node in bound or isinstance(node.op, Named):
            value = bound.get(node) or operands[0]
            # A derivative by one input or node must not take in another that is now equal to it.
            needs_alias = has_derivatives and is_float(node.dtype) and not is_role(node, "variable")
            return alias(value, scopes[node]) if needs_alias else value
        match node.op:
            case Scope():
                return scopes[node]
            case Checked() if not node.free:  # it must not fail in a branch that is not taken
                return node.op(captured(operands[0], even_constant=True), captured(operands[1]))
        new = node.with_operands(operands)
        check_size_of(new)
        match new.op:
            case arrays.Broadcast():
                return arrays.broadcast(operands[0], new.shape)
            case arrays.Reshape():
                return arrays.reshape(operands[0], new.shape)
            case Elementwise() if new.type == ("int64", ()):
                known = [x.op.array for x in operands if isinstance(x.op, Constant)]
                if len(known) == len(operands):
                    return constant(new.op.evaluate(*known), "int64")
                return shortened(*split_cut(new))
        return new

    return rewrite(roots, rule)
