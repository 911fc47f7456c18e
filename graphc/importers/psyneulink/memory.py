"""`EMComposition` as a layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink import mechanisms
from graphc.importers.psyneulink.components import Component, Settings
from graphc.importers.psyneulink.functions import softmax
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import Held
from graphc.importers.psyneulink.traced import Traced, value_of
from graphc.nn.memory import EpisodicMemory
from graphc.value import Value, ValueLike


def state_name(em: Component, field: Component) -> str:
    return f"{em.name}.{field.name}"


class ImportedMemory(EpisodicMemory):
    """Starts from what the `EMComposition` holds, and weighs each key by slot, as that does."""

    def __init__(self, em: Component, settings: Settings) -> None:
        stores = {field.name: field.memory_node.function for field in em.fields}
        key = stores[em.key_fields[0].name]
        self._is_storing = bool(settings.get(key, "storage_prob"))
        self._contents = {name: settings.get(store, "memory") for name, store in stores.items()}
        self._softmax = softmax_of(em, settings)
        super().__init__(
            int(em.memory_capacity),
            fields={name: np.shape(rows)[1] for name, rows in self._contents.items()},
            weights={field.name: 1.0 for field in em.key_fields},
            decay=float(settings.get(key, "decay_rate")),
            normalize=bool(settings.get(key.scores_function, "normalize")),
        )

    def build(self) -> None:
        self._slots = {name: self.state(name, rows) for name, rows in self._contents.items()}

    def retrieve(
        self, given: dict[str, Value], slot_weights: Mapping[str, ValueLike]
    ) -> dict[str, Value]:
        first, *others = (
            self._likeness(self._slots[name], given[name]) * weights
            for name, weights in slot_weights.items()
        )
        shares = value_of(softmax(Traced(sum(others, first)), *self._softmax))
        if self._is_storing:
            self.update(self._slots, self._stored, given)
        return {name: shares @ slots for name, slots in self._slots.items()}


def recall(sim: Simulation, em: Component, memory: ImportedMemory) -> None:
    """Executes what lies between a memory's interfaces."""
    given = {}
    for field in em.fields:
        mechanisms.execute(sim, field.input_node)
        given[field.name] = value_of(sim.get(Held(field.input_node.output_port, "value")))
    retrieved = memory.retrieve(given, {x.name: _slot_weights(sim, x) for x in em.key_fields})
    for field in em.fields:
        mechanisms.give(sim, field.retrieved_node, Traced(retrieved[field.name]))


def _slot_weights(sim: Simulation, field: Component) -> ValueLike:
    if field.weight_node is None:
        return 1.0
    weight = np.asarray(field.weight_node.input_port.defaults.variable).item()
    return float(weight) * value_of(sim.matrices[field.weight_projection])[0]


def softmax_of(em: Component, settings: Settings) -> tuple[Any, Any, str]:
    """The gain, threshold and choice of retrieval. Only the gain can change after construction."""
    gain, choice = em.defaults.softmax_gain, em.defaults.softmax_choice
    if not isinstance(gain, str):
        gain = settings.get(em.combined_scores_node.function, "gain")
    output = pnl.ARG_MAX_INDICATOR if choice == pnl.ARG_MAX else choice
    return gain, em.defaults.softmax_threshold, output
