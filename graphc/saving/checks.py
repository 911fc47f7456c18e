"""What tracing guarantees by construction, checked for a model that came from a file.

Generated code trusts shapes and indices, so nothing that could break them is taken on faith.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.composing.builder import is_role, name_of, update_roots, variable_node
from graphc.ir import example
from graphc.ir.along import Along, Argsort
from graphc.ir.arrays import Broadcast, Reshape
from graphc.ir.example import Capture, Carry, Checked, Children, InOrder, Named, Pool, Scope, halves
from graphc.ir.graph import rewrite, walk
from graphc.ir.indexed import Put, Take, indices_of
from graphc.ir.leaves import Constant, Iota, Placeholder, as_dim, as_node, axis_size, placeholder
from graphc.ir.node import Dim, Node, require
from graphc.ir.rows import Gather
from graphc.ir.verifier import verify_graph
from graphc.model import Model, Update
from graphc.tracing.scopes import check_nesting, uncaptured
from graphc.tracing.sizes import can_reshape, lowest_length, ragged_axes


def verified(model: Model) -> Model:
    """The model, with a check on every index not known to be in range. Raises `IRError`."""
    roots = [*model.inputs.values(), *model.nodes.values()]
    for update in model.updates:
        roots += _checked_update(model, update)
    require(not any(root.op.region for root in roots), "a region is used as a value")
    verify_graph(roots)
    nodes = walk(roots)
    _check_names(model, nodes)
    _check_shapes(nodes)
    return _with_checked_indices(model, _check_regions(nodes))


def _checked_update(model: Model, update: Update) -> list[Node]:
    """The closed nodes that stand for an update."""
    states, results, scope = update.states, update.results, update.scope
    require(states and len(set(states)) == len(states), "an update needs distinct states")
    require([x.type for x in states] == [x.type for x in results], "a state changes its type")
    for state in states:
        is_state = is_role(state, "variable") and not model.variables[name_of(state)].trainable
        require(is_state, "an update changes what is not a state")
    if scope is not None:
        carries = [Carry(position)(scope, state) for position, state in enumerate(states)]
        return example.results(InOrder()(scope, *carries, *results))
    unpooled = walk(results, lambda node: () if isinstance(node.op, Pool) else node.operands)
    require(
        not any(is_role(node, "data") or is_role(node, "size") for node in unpooled),
        "an update of statistics reads single examples",
    )
    return [*states, *results]


def _check_names(model: Model, nodes: Sequence[Node]) -> None:
    names = [*model.inputs, *model.nodes, *model.variables]
    require(len(set(names)) == len(names), "a name is used twice")
    declared = {example.TRAINING, example.NOISE_KEY, *model.nodes.values()}
    declared |= {variable_node(name, variable) for name, variable in model.variables.items()}
    for name, node in model.inputs.items():
        axes = ragged_axes(node.shape[:1])
        fits = node is placeholder("data", f"input:{name}", node.dtype, node.shape)
        fits &= all(is_role(axis, "size") and axis is axis_size(name_of(axis)) for axis in axes)
        require(fits and node.dtype in ("bool", "int64", "float"), f"{name!r} is not an input")
        declared |= {node, *axes}
    for name, node in model.nodes.items():
        require(node.op == Named(name), f"{name!r} is not a node")
    for name, node in (*model.inputs.items(), *model.nodes.items()):
        require(not ragged_axes(node.shape[1:]), f"{name!r} has a ragged axis that is not first")
    for node in nodes:
        if isinstance(node.op, Placeholder | Named):
            require(node in declared, f"{node.op.name!r} is not declared as it is used")


def _check_shapes(nodes: Sequence[Node]) -> None:
    sizes = {size for node in nodes for size in ragged_axes(node.shape)}
    sizes |= {node.operands[1] for node in nodes if isinstance(node.op, example.Scan)}
    for size in sizes:
        lowest = lowest_length(size)
        require(lowest is not None and lowest >= 0, "a size is not the length of an axis")
    for node in nodes:
        if isinstance(node.op, Reshape):
            require(can_reshape(node.operands[0].shape, node.shape), "a reshape is unsound")
        if isinstance(node.op, Along):
            require(len(node.operands) == 1, "one example has no segments")


def _check_regions(nodes: Sequence[Node]) -> dict[Node, Dim]:
    """Check that regions nest and own their carries. Returns each scan's and fold's rows."""
    regions: dict[Node, Node] = {}
    depths: dict[Node, int] = {}
    rows: dict[Node, Dim] = {}
    carries: set[Node] = set()
    for region in (node for node in reversed(nodes) if node.op.region):
        scope, *rest = region.operands
        require(regions.setdefault(scope, region) is region, "two regions share a scope")
        depths[scope] = 1 + max((depths[outer] for outer in region.free), default=0)
        check_nesting(depths[scope])
        match region.op:
            case example.Scan(carries=count):
                require(len(rest) > 2 * count, "a scan lacks carries")
                rows[scope], own = as_dim(rest[0]), rest[1 : 1 + count]
            case example.Fold():
                table = rest[0]
                require(scope not in table.free and isinstance(table.shape[1], int), "bad children")
                rows[scope], own = table.shape[0], list(halves(rest[1:])[0])
            case example.While():
                own = list(halves(rest[2:])[0])
            case InOrder():
                own = list(halves(rest)[0])
            case _:
                own = []
        for position, carry in enumerate(own):
            in_place = isinstance(carry.op, Carry | Children) and carry.op.position == position
            require(in_place, "carries are out of order")
        carries.update(own)

    for node in nodes:
        if isinstance(node.op, Carry | Children):
            require(node in carries, "a carry belongs to no region")
        marks = node.op.region or isinstance(node.op, Capture | Carry | Children)
        for scope in (x for x in node.operands[marks:] if isinstance(x.op, Scope)):
            counts = scope in rows or isinstance(regions[scope].op, example.While)
            require(counts, "only a loop has a step")
    return rows


def _with_checked_indices(model: Model, rows: dict[Node, Dim]) -> Model:
    def is_safe(index: Node, size: Dim) -> bool:
        while isinstance(index.op, Capture | Broadcast | Reshape):
            index = index.operands[isinstance(index.op, Capture)]
        if isinstance(index.op, Iota) and index.shape == (size,):
            return True
        if isinstance(index.op, Argsort) and index.shape[index.op.axis] == size:
            return True
        if isinstance(index.op, Constant) and isinstance(size, int):
            require(((index.op.array >= 0) & (index.op.array < size)).all(), "a bad index")
            return True
        if isinstance(index.op, Checked):
            return uncaptured(index.operands[1]) is as_node(size)
        return rows.get(index) == size

    def rule(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Gather | Take | Put):
            for place, (_, size) in enumerate(indices_of(node), 1):
                if not is_safe(operands[place], size):
                    operands[place] = Checked("an index", False)(operands[place], as_node(size))
        return node.with_operands(operands)

    roots = [*model.nodes.values(), *update_roots(model.updates)]
    new = dict(zip(roots, rewrite(roots, rule), strict=True))
    return replace(
        model,
        nodes={name: new[node] for name, node in model.nodes.items()},
        updates=[update.with_results(new.__getitem__) for update in model.updates],
    )
