"""The options of `learn`, and their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.arguments import Choice, amount, unknown, whole
from graphc.data.dataset import Dataset
from graphc.data.sampler import Sampler
from graphc.driver.backends import Backend, ExecutionMode, checked_backend
from graphc.driver.objective.metrics import Metrics
from graphc.driver.team import ALONE, Team
from graphc.errors import BackendError, InputError


class LearningScale(Choice):
    """The spans of learning, from the shortest to the longest. A trial is one example."""

    OPTIMIZATION_STEP = "optimization_step"
    TRIAL = "trial"
    MINIBATCH = "minibatch"
    EPOCH = "epoch"
    RUN = "run"


Scales: TypeAlias = Mapping[str, str | None]
Callback: TypeAlias = Callable[[Any], object]
BEFORE_MINIBATCH = "before_minibatch"
SYNCED = ("parameters", "values")
RETAINED = ("losses", "outputs", "targets")
_RETAINED_BY_DEFAULT: Scales = {"losses": "minibatch", "outputs": None, "targets": None}


def scales(option: str, given: Scales | None, keys: tuple[str, ...]) -> dict[str, str | None]:
    """`sync` or `retain` as plain strings. A key that was left out stays out."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"`{option}` must be a dict such as {{{keys[0]!r}: 'epoch'}}.")
    for key in given:
        if key not in keys:
            raise unknown(f"`{option}` key", key, keys)
    return {
        key: None if scale is None else LearningScale._parse(scale, "scale").value
        for key, scale in given.items()
    }


def checked_callbacks(given: Mapping[str, Callback] | None) -> dict[str, Callback]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError("`callbacks` must be a dict such as {'epoch': fn}.")
    moments = [*(scale.value for scale in LearningScale), BEFORE_MINIBATCH]
    for moment, fn in given.items():
        if str(moment).lower() not in moments:
            raise unknown("`callbacks` key", moment, moments)
        if not callable(fn):
            raise InputError(f"the {moment} callback must be a function of one event, not {fn!r}.")
    return {str(moment).lower(): fn for moment, fn in given.items()}


def checked_reduction(reduction: str) -> str:
    if reduction not in (known := ("mean", "sum", "rows")):
        raise unknown("reduction", reduction, known)
    return reduction


@dataclass
class LearnOptions:
    """The checked options of one call of `learn`."""

    backend: Backend
    team: Team
    reduction: str
    epochs: int
    minibatch_size: int
    repeats: int
    """Optimization steps for each minibatch."""
    shuffle: bool
    max_grad_norm: float | None
    patience: int | None
    min_delta: float
    restore_best: bool
    metrics: Metrics
    sync: Scales
    retain: Scales
    batched_results: bool
    callbacks: Mapping[str, Callback]
    update_state: bool
    progress: bool | None

    def __post_init__(self) -> None:
        self.calls_within_epochs = bool(self.callbacks.keys() - {"epoch", "run"})
        self._is_volatile = self.calls_within_epochs and self.backend.mode._uses_torch

    @property
    def needs_trial_losses(self) -> bool:
        return self.retain["losses"] == LearningScale.TRIAL or LearningScale.TRIAL in self.callbacks

    @property
    def watches_epochs(self) -> bool:
        """Whether the end of every epoch needs Python, even without validation."""
        return "epoch" in self.callbacks or self.patience is not None

    @property
    def may_be_bound(self) -> bool:
        """Whether one native call could take all the steps, of which only the losses are wanted."""
        is_watched = self.progress or self.watches_epochs or self.sync.get("values") or self.metrics
        is_plain = self.repeats == 1 and self.retain == _RETAINED_BY_DEFAULT
        is_plain &= self.reduction != "rows" and not self.restore_best
        is_native = self.backend.mode is ExecutionMode.LLVM
        return is_native and is_plain and not (is_watched or self.callbacks)

    def sampler(self, data: Dataset, seed: int, counter: int) -> Sampler:
        """For all of the epochs."""
        return Sampler(
            data,
            self.minibatch_size,
            seed,
            counter,
            epochs=self.epochs,
            repeats=self.repeats,
            shuffle=self.shuffle,
            volatile=self._is_volatile,
        )

    def minibatch_sampler(
        self, data: Dataset, seed: int, counter: int, first_example: int, number: int
    ) -> Sampler:
        """For one minibatch of a stream."""
        return Sampler(
            data,
            data.count,
            seed,
            counter,
            repeats=self.repeats,
            first_example=first_example,
            first_minibatch=number,
            volatile=self._is_volatile,
        )


def checked_options(
    given: Mapping[str, Any], sync: Scales, retain: Scales, *, has_members: bool = False
) -> LearnOptions:
    """From the arguments of `learn` by name, and the composition's own `sync` and `retain`."""
    backend, team = checked_backend(given["execution_mode"], given["device"]), ALONE
    if given["distributed"]:
        if not (has_members or backend.mode._uses_torch):
            raise BackendError(
                f"`distributed=True` needs execution_mode 'torch' or 'torch-eager', not "
                f"{backend.mode.value!r}."
            )
        from graphc.driver.distributed import join

        backend, team = join(backend)
    most_norm, patience = given["max_grad_norm"], given["patience"]
    if most_norm is not None and most_norm != math.inf:
        most_norm = amount("max_grad_norm", most_norm)
    options = LearnOptions(
        backend=backend,
        team=team,
        reduction=checked_reduction(given["reduction"]),
        epochs=whole("epochs", given["epochs"], 0),
        minibatch_size=whole("minibatch_size", given["minibatch_size"], 1),
        repeats=whole("optimizations_per_minibatch", given["optimizations_per_minibatch"], 1),
        shuffle=bool(given["shuffle"]),
        max_grad_norm=most_norm,
        patience=None if patience is None else whole("patience", patience, 0),
        min_delta=amount("min_delta", given["min_delta"]),
        restore_best=bool(given["restore_best"]),
        metrics=given["metrics"],
        sync={**sync, **scales("sync", given["sync"], SYNCED)},
        retain={**_RETAINED_BY_DEFAULT, **retain, **scales("retain", given["retain"], RETAINED)},
        batched_results=bool(given["batched_results"]),
        callbacks=checked_callbacks(given["callbacks"]),
        update_state=bool(given["update_state"]),
        progress=given["progress"] if team.leads else False,
    )
    if options.min_delta and patience is None:
        raise InputError(
            "`min_delta` stops nothing unless `patience` is given. Give both, or neither."
        )
    return options
