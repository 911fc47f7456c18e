"""`EMComposition` as a layer."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import psyneulink as pnl

from graphc.nn.memory import EpisodicMemory
from graphc.psyneulink.components import Component, Settings, refusal
from graphc.psyneulink.functions import SoftMax
from graphc.value import Value, ValueLike


def state_name(em: Component, field: Component) -> str:
    return f"{em.name}.{field.name}"


class ImportedMemory(EpisodicMemory):
    """Starts from what the `EMComposition` holds, and weighs each key by slot, as that does."""

    def __init__(self, em: Component, settings: Settings) -> None:
        if em.concatenate_queries:
            raise refusal(em, "`concatenate_queries` is not supported")
        for field in em.key_fields:
            if settings.get(field.memory_node.function.scores_function, "operation") == pnl.L0:
                raise refusal(
                    em,
                    f"its key {field.name!r} is matched by the L0 distance, as any of length 1 is, "
                    "and only dot products and cosines are supported",
                )
        stores = {field.name: field.memory_node.function for field in em.fields}
        key = stores[em.key_fields[0].name]
        probability = float(settings.get(key, "storage_prob"))
        decay = float(settings.get(key, "decay_rate"))
        if probability not in (0, 1):
            raise refusal(em, f"its `storage_prob` is {probability}; only 0 and 1 are supported")
        for store in stores.values():
            settings.require(em, store, storage_prob=probability, decay_rate=decay)

        self._is_storing = bool(probability)
        self._contents = {name: settings.get(store, "memory") for name, store in stores.items()}
        self._softmax = _softmax(em, settings)
        super().__init__(
            int(em.memory_capacity),
            fields={name: np.shape(rows)[1] for name, rows in self._contents.items()},
            weights={field.name: 1.0 for field in em.key_fields},
            decay=decay,
            normalize=bool(settings.get(key.scores_function, "normalize")),
        )

    def build(self) -> None:
        self._slots = {name: self.state(name, rows) for name, rows in self._contents.items()}

    def has_empty_keys(self) -> bool:
        return not all(np.any(self._contents[name], axis=1).all() for name in self.weights)

    def retrieve(
        self, given: dict[str, Value], slot_weights: Mapping[str, ValueLike]
    ) -> dict[str, Value]:
        first, *others = (
            self._likeness(self._slots[name], given[name]) * weights
            for name, weights in slot_weights.items()
        )
        shares = self._softmax(sum(others, first))
        if self._is_storing:
            self.update(self._slots, self._stored, given)
        return {name: shares @ slots for name, slots in self._slots.items()}


def _softmax(em: Component, settings: Settings) -> SoftMax:
    """The threshold and the choice are fixed when the memory is made; the gain can be changed."""
    gain, choice = em.defaults.softmax_gain, em.defaults.softmax_choice
    if not isinstance(gain, str):
        gain = settings.get(em.combined_scores_node.function, "gain")
    output = pnl.ARG_MAX_INDICATOR if choice == pnl.ARG_MAX else choice
    return SoftMax.checked(em, gain, em.defaults.softmax_threshold, output)
