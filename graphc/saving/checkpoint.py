"""Everything that a composition needs to go on where it stopped, to and from bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphc.composing.builder import Builder, update_roots
from graphc.composing.weights import checked_bounds
from graphc.ir.node import Array, Node, Shape, require
from graphc.learning.optimizers import SGD, Optimizer
from graphc.learning.optimizers.state import OptimizerState
from graphc.model import Bounds, Header, Model, Position, Update, Variable
from graphc.saving import files, optimizers
from graphc.saving.checks import verified
from graphc.saving.graphs import decode_graph, encode_graph, is_count, is_flag, is_text, normalized
from graphc.tracing.sizes import check_size

_COUNTERS = ("draws", "epochs", "runs")


class Checkpoint(NamedTuple):
    builder: Builder
    sync: Mapping[str, Any]
    retain: Mapping[str, Any]
    optimizer: OptimizerState = OptimizerState(SGD(), {}, {})


def encode(saved: Checkpoint, apart: list[Optimizer] | None = None) -> bytes:
    return files.pack(*describe(saved, apart))


def describe(
    saved: Checkpoint, apart: list[Optimizer] | None = None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A file's JSON description, and its tensors. A pickle keeps a user's optimizer `apart`."""
    model, (optimizer, steps, moments) = saved.builder.model, saved.optimizer
    tensors = {f"moment:{key}": array for key, array in moments.items()}
    for name, variable in model.variables.items():
        tensors[f"variable:{name}"] = variable.array
        if variable.initial is not None:
            tensors[f"initial:{name}"] = variable.initial
        for side, bound in zip(Bounds._fields, variable.bounds or (), strict=False):
            if bound is not None:
                tensors[f"{side}:{name}"] = bound
    scopes = [update.scope for update in model.updates if update.scope]
    roots = [*model.inputs.values(), *model.nodes.values(), *update_roots(model.updates), *scopes]
    graph, places = encode_graph(roots, tensors)
    first = {variable: names[0] for variable, names in model.variable_names().items()}
    names = [*model.inputs, *model.nodes]
    description = {
        "dtype": model.dtype,
        "seed": model.seed,
        "counters": {name: getattr(model, name) for name in _COUNTERS},
        "inputs": {name: places[node] for name, node in model.inputs.items()},
        "nodes": {name: places[node] for name, node in model.nodes.items()},
        "outputs": saved.builder.chosen_outputs,
        "columns": {name: known for name in names if (known := model.columns(name))},
        "layers": list(saved.builder.layers),
        "variables": {name: {"trainable": model.learns(v)} for name, v in model.variables.items()},
        "tied": {name: first[v] for name, v in model.variables.items() if first[v] != name},
        "transient": [name for name, v in model.variables.items() if v.is_transient],
        "updates": [
            {
                "states": [places[state] for state in update.states],
                "results": [places[result] for result in update.results],
                "scope": places[update.scope] if update.scope else None,
            }
            for update in model.updates
        ],
        "optimizer": optimizers.describe(optimizer, steps, apart),
        "sync": saved.sync,
        "retain": saved.retain,
        "graph": graph,
    }
    return description, tensors


def decode(
    description: Mapping[str, Any], tensors: Mapping[str, Array], apart: Sequence[Optimizer] = ()
) -> Checkpoint:
    """Call it under `files.refusing`: a description of the wrong form fails where it is read."""
    builder = Builder(verified(_model(description, tensors)), description["layers"])
    require(all(map(is_text, builder.layers)), "a layer has no name")
    builder.choose_outputs(description["outputs"])
    moments = {
        name.removeprefix("moment:"): normalized(array)
        for name, array in tensors.items()
        if name.startswith("moment:")
    }
    saved = Checkpoint(builder, description["sync"], description["retain"])
    if description["optimizer"] == {} and not moments:  # as in a torch module of format 2
        return saved
    state = optimizers.decode(description["optimizer"], moments, builder.model, apart)
    return saved._replace(optimizer=state)


def _model(description: Mapping[str, Any], tensors: Mapping[str, Array]) -> Model:
    dtype, seed = description["dtype"], description["seed"]
    counters = {name: description["counters"][name] for name in _COUNTERS}
    require(dtype in ("float32", "float64"), "the precision is unknown")
    require(type(seed) is int and 0 <= seed < 2**64, "the seed is out of range")
    require(all(map(is_count, counters.values())), "a counter is out of range")
    nodes = decode_graph(description["graph"], tensors)

    def at(place: int) -> Node:
        require(is_count(place) and place < len(nodes), f"there is no op {place!r}")
        return nodes[place]

    variables = {
        name: _variable(name, entry["trainable"], dtype, tensors)
        for name, entry in description["variables"].items()
    }
    for name in description.get("transient", ()):
        require(variables[name].initial is not None, f"{name!r} is no state")
        variables[name].is_transient = True
    variables |= {name: variables[first] for name, first in description.get("tied", {}).items()}
    model = Model(
        dtype,
        seed,
        inputs={name: at(place) for name, place in description["inputs"].items()},
        nodes={name: at(place) for name, place in description["nodes"].items()},
        variables=variables,
        updates=[
            Update(
                tuple(map(at, entry["states"])),
                tuple(map(at, entry["results"])),
                None if entry["scope"] is None else at(entry["scope"]),
            )
            for entry in description["updates"]
        ],
        draws=counters["draws"],
        position=Position(counters["epochs"], counters["runs"]),
    )
    for name, known in description["columns"].items():
        shape = (model.inputs.get(name) or model.nodes[name]).shape
        model.headers[name] = [Header(), *(_header(name, columns, shape) for columns in known)]
    return model


def _header(name: str, columns: Any, shape: Shape) -> Header:
    fits = type(columns) is list and (len(columns),) == shape[-1:]
    require(fits and {*map(type, columns)} <= {str, int}, f"the columns of {name!r} do not fit it")
    return Header(tuple(columns))


def _variable(name: str, trainable: Any, dtype: str, tensors: Mapping[str, Array]) -> Variable:
    array, initial = tensors[f"variable:{name}"], tensors.get(f"initial:{name}")
    check_size(array.shape)
    allowed = (dtype,) if trainable else (dtype, "int64", "bool")
    require(is_flag(trainable) and array.dtype.name in allowed, f"{name!r} has a wrong dtype")
    bounds = checked_bounds(name, [tensors.get(f"{x}:{name}") for x in Bounds._fields], array)
    require(not bounds or (array.dtype == dtype and initial is None), f"{name!r} takes no bounds")
    if initial is None:
        return Variable(normalized(array), trainable=trainable, bounds=bounds)
    fits = (initial.dtype, initial.shape) == (array.dtype, array.shape)
    require(fits and not trainable, f"the first value of {name!r} does not fit it")
    state = Variable(normalized(initial), resets=True)
    state.assign(normalized(array))
    return state
