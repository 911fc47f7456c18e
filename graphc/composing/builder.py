"""The one place where a model grows. Compositions and their layers both add through it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from graphc.arguments import as_names
from graphc.coercion import as_array
from graphc.composing.naming import LateNames, named_value
from graphc.composing.twins import Twins
from graphc.composing.weights import checked_bounds
from graphc.control import conformed
from graphc.errors import InputError
from graphc.ir.arrays import fixed_size
from graphc.ir.elementwise import is_a, stop_gradient
from graphc.ir.example import Carry, Named
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder, placeholder
from graphc.ir.node import Array, DType, Node, is_float
from graphc.limits import MAX_OPERATIONS, MAX_PLANNED_BYTES
from graphc.model import Header, Model, Update, Variable
from graphc.ops.arguments import as_tuple, parse_shape
from graphc.tracing.blame import shape_error
from graphc.tracing.dtypes import KINDS, parse_dtype
from graphc.tracing.scopes import captured, check_nesting, region, require_top_level
from graphc.tracing.sizes import check_size, lowest_length, ragged_axes
from graphc.tracing.trees import leaves, leaves_like, rebuilt
from graphc.value import Value, ValueLike, asarray, describe, is_number, node_in


def variable_node(name: str, variable: Variable) -> Node:
    return placeholder("variable", name, KINDS[variable.array.dtype.kind], variable.array.shape)


def name_of(node: Node) -> str:
    assert isinstance(node.op, Placeholder | Named)
    return node.op.name


def update_roots(updates: Iterable[Update]) -> list[Node]:
    return [node for update in updates for node in (*update.states, *update.results)]


def is_role(node: Node, role: str) -> bool:
    return isinstance(node.op, Placeholder) and node.op.role == role


def _has_name(node: Node) -> bool:
    """Whether it is an input, a node, a weight or a state."""
    if is_a(node, "stop_gradient"):
        return is_role(node.operands[0], "variable")
    return isinstance(node.op, Named) or is_role(node, "data") or is_role(node, "variable")


class Builder:
    """Keeps a model well formed. A call that raises leaves it as it was."""

    def __init__(
        self, model: Model, layers: Iterable[str] = (), outputs: Sequence[str] | None = None
    ) -> None:
        self.model = model
        self.layers = dict.fromkeys(layers)
        self.chosen_outputs = None if outputs is None else list(outputs)
        self._axes = {axis for node in model.inputs.values() for axis in ragged_axes(node.shape)}
        self._late_names = LateNames(model)
        self.twins = Twins(model)
        self.nested_headers: dict[Node, list[Header]] = {}
        """Of the results of nested compositions, for the nodes that will name them."""
        self._survey()

    def _survey(self) -> None:
        model = self.model
        self._known: set[Node] = set()  # so that each op is checked once, however often it is read
        self._read: set[Node] = set()  # what some node reads
        self._planned_bytes = 0
        self._admit([*model.nodes.values(), *update_roots(model.updates)])
        self._mark_read(node.operands[0] for node in model.nodes.values())

    @property
    def outputs(self) -> list[str]:
        if self.chosen_outputs is not None:
            return self.chosen_outputs
        return [name for name, node in self.model.nodes.items() if node not in self._read]

    def choose_outputs(self, names: Any) -> None:
        self.chosen_outputs = None if names is None else self.known_names(names, inputs=False)
        self.model.revision += 1

    def known_names(self, names: Any, *, inputs: bool) -> list[str]:
        """One name or several, each of a node, or if allowed of an input."""
        known = {**(self.model.inputs if inputs else {}), **self.model.nodes}
        chosen = as_names(names)
        for name in chosen:
            if not isinstance(name, str) or name not in known:
                kind = "input or node" if inputs else "node"
                raise InputError(f"There is no {kind} called {name!r}. Choose from {list(known)}.")
        return list(dict.fromkeys(chosen))

    def check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"A name is a string that is not empty, not {name!r}.")
        model = self.model
        kinds: dict[str, Container[str]] = {
            "an input": model.inputs,
            "a node": model.nodes,
            "a weight or state": model.variables,
            "a layer": self.layers,
        }
        for kind, names in kinds.items():
            if name in names:
                raise InputError(f"{name!r} is already the name of {kind}. Choose another.")

    def input(self, name: str, shape: Any, dtype: Any) -> Value:
        require_top_level("`input`")
        self.check_free(name)
        sizes = as_tuple(shape)
        dims = parse_shape(sizes)
        axes = ragged_axes(dims)
        if ragged_axes(dims[1:]) or not all(is_role(axis, "size") for axis in axes):
            raise shape_error(
                f"the input `{name}` cannot have the shape {sizes}",
                "Only its first axis may be ragged, and that is given by a name",
            )
        kind = parse_dtype(dtype, None)
        node = placeholder("data", f"input:{name}", "float" if is_float(kind) else kind, dims)
        self.model.inputs[name] = node
        self._axes.update(axes)
        self.model.revision += 1
        return Value(node, self.model)

    def parameter(self, name: str, array: Any, *, trainable: bool, bounds: Any = None) -> Value:
        array = self._own_copy(name, array, floats=trainable or bounds is not None)
        variable = Variable(array, trainable=trainable, bounds=checked_bounds(name, bounds, array))
        return Value(self.register(name, variable), self.model)

    def state(self, name: str, array: Any, *, resets: bool, is_transient: bool = False) -> Value:
        first = self._own_copy(name, array, floats=False)
        variable = Variable(first, resets=resets, is_transient=is_transient)
        return Value(stop_gradient(self.register(name, variable)), self.model)

    def register(self, name: str, variable: Variable) -> Node:
        self.check_free(name)
        self.model.variables[name] = variable
        self.model.revision += 1
        return variable_node(name, variable)

    def _own_copy(self, name: str, data: Any, *, floats: bool) -> Array:
        array = as_array(data, f"the first value of {name!r}")
        check_size(array.shape)
        kind: DType = "float" if floats else KINDS[array.dtype.kind]
        return np.array(array, self.model.dtype if kind == "float" else kind, order="C")

    def add(self, name: str, part: Any, *, frozen: bool = False) -> Any:
        """Attach a layer or a composition, and return what is to be called."""
        self.check_free(name)
        if isinstance(part, type) or not hasattr(part, "_attach"):
            raise InputError(
                f"`add` takes an instance of `gx.nn.Layer` or a `gx.Composition`, not {part!r}. "
                "Convert a torch module with `gx.from_torch`."
            )
        model = self.model
        tables: list[dict[Any, Any]] = [self.layers, model.variables, model.frozen, model.origins]
        sizes, updates = [len(table) for table in tables], len(model.updates)
        self.layers[name] = None
        try:
            return part._attach(self, name, frozen)
        except BaseException:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            del model.updates[updates:]
            raise
        finally:
            model.revision += 1

    def node(self, name: str, value: ValueLike) -> Value:
        require_top_level("`node`")
        self.check_free(name)
        value = asarray(value)
        if ragged_axes(value._node.shape[1:]):
            raise shape_error(
                f"the node `{name}` is {describe(value)}, but a result has one ragged axis, first",
                "Reduce over the others or transpose; a value inside the graph needs no name",
            )
        model, names, was_read = self.model, self._late_names, value._was_read
        given, is_in_use = captured(node_in(value, model)), names.is_read(value)
        inner = names.resolve(value)
        named = Named(name)(inner)
        self._admit([named])
        self._mark_read([inner])
        model.nodes[name] = named
        self.share_headers(name, self.nested_headers.get(given, ()))
        model.revision += 1
        is_constant = value._model is None and given is value._node  # other models may use it too
        if is_constant or _has_name(inner):
            names.add(name, result := named_value(named, value, model), value, is_late=False)
            return result
        is_late = was_read and lowest_length(inner) is None  # lengths in shapes stay as they are
        names.add(name, value, value, is_late=is_late)
        value._node, value._model = named, model
        if is_late and is_in_use:
            names.rewrite()
            self._survey()
        return value

    def share_headers(self, name: str, headers: Iterable[Header]) -> None:
        own = self.model.headers_of(name)
        own[:] = dict.fromkeys([*own, *headers])

    def update(self, state: Any, fn: Callable[..., Any], values: Sequence[Any]) -> None:
        require_top_level("`update`")
        states = [self._placeholder_of(leaf) for leaf in leaves(state)]
        if not states or len(set(states)) < len(states):
            raise InputError("`update` needs at least one state, and each state once.")
        with region("update", counts=False) as scope:
            carries = [Value(Carry(i)(scope, node), self.model) for i, node in enumerate(states)]
            returned = leaves_like(state, fn(rebuilt(state, carries), *values), "the new state")
            results = [self._new_value(*pair) for pair in zip(states, returned, strict=True)]
        self.record(states, results, scope)

    def record(self, states: Sequence[Node], results: Sequence[Value], scope: Node | None) -> None:
        """Add the `Update` that has these parts."""
        update = Update(tuple(states), tuple(map(self._late_names.resolve, results)), scope)
        self._admit(update_roots([update]))
        self.model.updates.append(update)
        self._late_names.add_update(results)
        self.model.revision += 1

    def _placeholder_of(self, state: Any) -> Node:
        node = node_in(state, self.model) if isinstance(state, Value) else None
        while node and isinstance(node.op, Named):
            node = node.operands[0]
        if node and is_a(node, "stop_gradient"):
            (node,) = node.operands
            if (
                is_role(node, "variable")
                and self.model.variables[name_of(node)].initial is not None
            ):
                return node
        raise InputError(f"`update` changes what `state` returned, which {state!r} is not.")

    def _new_value(self, state: Node, returned: Any) -> Value:
        old, new = Value(state, self.model), asarray(returned)
        problem = f"the update of `{name_of(state)}` turns {describe(old)} into {describe(new)}"
        if new._node.shape != state.shape and not is_number(returned):
            raise shape_error(problem, "A state keeps its shape")
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise shape_error(
                problem, "Start the state from floats, as in `np.zeros(3)`, or use `gx.astype`"
            )
        return conformed(new, state.type)

    def _admit(self, roots: Sequence[Node]) -> None:
        new = self._unseen(roots, self._known)
        if len(self._known) + len(new) > MAX_OPERATIONS:
            raise InputError(
                f"The graph has more ops than the limit of {MAX_OPERATIONS:,}. "
                "Write long Python loops as `gx.scan`, and loops over elements as array ops."
            )
        planned = self._planned_bytes + sum(map(self._bytes, new))
        if planned > MAX_PLANNED_BYTES:
            raise InputError(
                f"The values of one example take {planned / 2**30:,.0f} GiB, above the limit of "
                f"{MAX_PLANNED_BYTES // 2**30:,} GiB. Shapes describe one example: leave out the "
                "axis of examples, or go through a large value in parts with `gx.scan`."
            )
        for node in new:
            check_nesting(len(node.free))  # nested compositions add their depths up
            if is_role(node, "size") and node not in self._axes:
                raise shape_error(
                    f"no input has a ragged axis called `{name_of(node)}`",
                    "Take the axis from a value's shape, or declare it in `net.input`",
                )
        self._known.update(new)
        self._planned_bytes = planned

    def _bytes(self, node: Node) -> int:
        dtype = self.model.dtype if node.dtype == "float" else node.dtype
        return fixed_size(node.shape) * np.dtype(dtype).itemsize

    def _mark_read(self, roots: Iterable[Node]) -> None:
        self._read.update(self._unseen(roots, self._read))

    @staticmethod
    def _unseen(roots: Iterable[Node], seen: set[Node]) -> list[Node]:
        reached = walk(roots, lambda node: () if node in seen else node.operands)
        return [node for node in reached if node not in seen]
