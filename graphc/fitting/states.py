"""States that go from example to example, as the carry of one scan over a group's examples.

A state passes no gradient, but what it holds at each trial depends on the weights. A carry does.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from graphc.composing.builder import Builder, name_of
from graphc.composing.freezing import with_running_statistics
from graphc.composing.nesting import Nested
from graphc.control import scan
from graphc.driver.query import Query, shared_query
from graphc.driver.updates import next_states
from graphc.errors import InputError
from graphc.fitting.groups import Groups
from graphc.fitting.objective import Likelihood
from graphc.ir.elementwise import stop_gradient
from graphc.ir.example import Capture, Carry, Named
from graphc.ir.graph import rewrite, substitute
from graphc.ir.leaves import EXAMPLES, placeholder
from graphc.ir.node import Node
from graphc.model import Model, Update
from graphc.populations.data import MemberData, with_common_lengths
from graphc.populations.members import repeated
from graphc.ragged import Ragged
from graphc.value import Value

_AXIS, _TERMS = "<examples>", "<terms>"


def with_updates(model: Model, likelihood: Likelihood) -> Query:
    """The query that says what data a likelihood needs, for itself and for its states."""
    states = next_states(model, [likelihood.total], training=False, repeated=False, dropped=True)
    return shared_query(likelihood.query().graph._replace(states=tuple(states.items())))


def carrying_states(model: Model, name: str, groups: Groups) -> tuple[Likelihood, MemberData]:
    """The node `name` and its data, with a group as one example if states link its examples."""
    plain, data, fields = with_running_statistics(model), groups.data, groups.fields
    updates, _ = plain.upstream([plain.nodes[name]])
    if not updates or data.counts.max() == 1:
        return Likelihood.of(model, name), data
    for field in fields:
        if field.axis != EXAMPLES:
            raise InputError(
                f"`fit` cannot carry the state {name_of(updates[0].states[0])!r} from one ragged "
                f"example of {field.label} to the next. Give each group one example, and make the "
                "state the carry of a `gx.scan` over its rows."
            )
    likelihood = _scanned(plain, name, updates, [field.name for field in fields])
    parts = [data.member(group) for group in range(len(groups))]
    columns = {x.name: Ragged.from_list([y.columns[x.column] for y in parts]) for x in fields}
    pooled = likelihood.query().schema.check(columns, {})
    return likelihood, with_common_lengths(pooled, {}, repeated(1, len(groups)))


def _scanned(model: Model, name: str, updates: list[Update], given: list[str]) -> Likelihood:
    """One example is a part that takes the states as inputs, and gives their next values."""
    following = _after_one_example(updates)
    slots = {name_of(x): placeholder("data", f"input:{name_of(x)}", *x.type) for x in following}
    reads = {stop_gradient(x): slots[name_of(x)] for x in following}
    roots = substitute([model.nodes[name], *following.values()], reads)
    names = [_TERMS, *(f"<next {state}>" for state in slots)]
    nodes = {x: Named(x)(root) for x, root in zip(names, roots, strict=True)}
    inner = replace(model, inputs=model.inputs | slots, nodes=nodes, updates=[], origins={})
    whole = replace(inner, inputs={}, nodes={}, variables=dict(model.variables), headers={})
    builder = Builder(whole)
    example = Nested(Builder(replace(inner, headers={}), outputs=names), builder, name, False)

    def step(states: list[Value], inputs: dict[str, Value]) -> tuple[list[Value], Any]:
        terms, *new = example(**inputs, **dict(zip(slots, states, strict=True))).values()
        return new, terms

    types = {x: model.inputs[x].type for x in given}
    kinds = {x: None if dtype == "float" else dtype for x, (dtype, _) in types.items()}
    inputs = {x: builder.input(x, (_AXIS, *types[x].shape), kinds[x]) for x in given}
    first = [Value(stop_gradient(state), whole) for state in following]
    builder.node(_TERMS, scan(step, first, inputs)[1])
    return Likelihood.of(whole, _TERMS)


def _after_one_example(updates: list[Update]) -> dict[Node, Node]:
    """Each state's new value, outside of any region."""
    latest = {state: stop_gradient(state) for update in updates for state in update.states}

    def rule(scope: Node | None, node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Carry | Capture) and operands[0] is scope:
            return latest[operands[1]] if isinstance(node.op, Carry) else operands[1]
        return node.with_operands(operands)

    for update in updates:
        results = rewrite(update.results, partial(rule, update.scope))
        latest.update(zip(update.states, results, strict=True))
    return latest
