"""What becomes a weight: the matrices of projections, and the numbers that `parameters` names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import psyneulink as pnl

from graphc.errors import InputError
from graphc.importers.psyneulink.calls import followed, unbound
from graphc.importers.psyneulink.circuit import Circuit
from graphc.importers.psyneulink.components import Component, Settings, source
from graphc.importers.psyneulink.slots import Held
from graphc.importers.psyneulink.traced import Signal
from graphc.ir.node import Array

_OF_MECHANISMS = """base_level_gain clip initial_value integration_rate leak noise reset
    scaling_factor_gain termination_threshold time_step_size"""

_OF_RECURRENCE = {"auto": 1, "self_excitation": 1, "hetero": 1, "competition": -1}
"""The numbers that make up a recurrent matrix, with their signs."""


class Knob(NamedTuple):
    """A number that `parameters` may name."""

    name: str
    place: tuple[Component, str]
    projection: Component = None
    """The recurrent projection, if the number is a part of its matrix."""

    @property
    def is_diagonal(self) -> bool:
        return self.place[1] in ("auto", "self_excitation")

    def first(self, settings: Settings) -> Array:
        """One number wherever that says it all."""
        if self.projection is None:
            numbers: Array = np.squeeze(Held(*self.place).first(settings))
            return numbers
        matrix = settings.matrix(self.projection) * _OF_RECURRENCE[self.place[1]]
        mask = np.eye(len(matrix), dtype=bool) == self.is_diagonal
        if len(distinct := np.unique(matrix[mask])) <= 1:
            return np.asarray(distinct.sum())
        return np.diag(matrix) if self.is_diagonal else matrix * mask


def learnable(circuit: Circuit) -> list[Component]:
    """The projections whose matrices are weights."""
    fields = (field for em in circuit.memories for field in em.fields if field.weight_node)
    return [*circuit.projections, *(field.weight_projection for field in fields)]


def recurrent_matrix(matrix: Array, parts: Mapping[Knob, Signal]) -> Signal:
    """`matrix`, with its diagonal or the rest replaced."""
    for knob, numbers in parts.items():
        mask = np.eye(len(matrix), dtype=bool) == knob.is_diagonal
        matrix = np.where(mask, _OF_RECURRENCE[knob.place[1]] * numbers, matrix)
    return matrix


def _knobs(circuit: Circuit) -> Iterator[Knob]:
    """A name that two functions of a mechanism share also comes with each's role after a dash."""
    get = circuit.settings.get
    for mechanism in circuit.mechanisms:
        places = [
            (x, "", mechanism, x) for x in _OF_MECHANISMS.split() if x in mechanism.parameters
        ]
        functions = {"function": mechanism.function}
        if "integrator_mode" in mechanism.parameters and get(mechanism, "integrator_mode"):
            functions["integrator_function"] = mechanism.integrator_function
        for owner in (mechanism, mechanism.function):
            if "noise" in owner.parameters:
                functions["noise"] = unbound(get(owner, "noise"))
        if isinstance(mechanism, pnl.LCAMechanism):
            places.append(("threshold", "", mechanism, "termination_threshold"))
        for role, function in functions.items():
            for name in followed(function):
                parameter = getattr(function.parameters, name)
                if not parameter.initializer:
                    places += [
                        (x, role, function, name) for x in (name, *(parameter.aliases or ()))
                    ]
        for name, role, part, own_name in places:
            place = source(part, own_name)
            if isinstance(Held(*place).first(circuit.settings), np.ndarray):
                yield Knob(f"{mechanism.name}.{name}", place)
                if role:
                    yield Knob(f"{mechanism.name}.{name}-{role}", place)
        if isinstance(mechanism, pnl.RecurrentTransferMechanism):
            for name in _OF_RECURRENCE.keys() & set(mechanism.parameters.names(show_all=True)):
                projection = mechanism.recurrent_projection
                yield Knob(f"{mechanism.name}.{name}", (mechanism, name), projection)


def knobs_among(circuit: Circuit, names: Iterable[str]) -> list[Knob]:
    wanted = set(names)
    return list(dict.fromkeys(knob for knob in _knobs(circuit) if knob.name in wanted))


def knobs_named(circuit: Circuit, parameters: str | Iterable[str]) -> list[Knob]:
    """One for each name, or an error that says which names there are."""
    names = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    names = [parameters] if isinstance(parameters, str) else names
    known = list(dict.fromkeys(_knobs(circuit))) if names else []
    found: dict[object, Knob] = {}
    for name in names:
        matches = [knob for knob in known if knob.name == name]
        if not matches:
            raise InputError(f"`parameters` has {name!r}, which {_hint(str(name), known)}")
        if len(matches) > 1:
            exact = [knob.name for knob in known if knob.name.startswith(f"{name}-")]
            raise InputError(f"`parameters` has {name!r}, which is ambiguous. Choose from {exact}.")
        (knob,) = matches
        key = (knob.projection, knob.is_diagonal) if knob.projection else knob.place
        if (other := found.setdefault(key, knob)) != knob:
            raise InputError(f"`parameters` has {other.name!r} and {name!r}, which are one number.")
    return list(found.values())


def _hint(name: str, known: list[Knob]) -> str:
    names = [x.name for x in known if not x.name.endswith(("function", "-noise", "_param"))]
    beside = [x for x in names if x.rpartition(".")[0] == name.rpartition(".")[0]]
    choices = list(dict.fromkeys(beside or difflib.get_close_matches(name, names, 8, 0)))
    return f'is no number of a mechanism. Write "<mechanism>.<parameter>", as in {choices}.'
