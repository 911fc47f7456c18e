"""The options of `run` and `learn`, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeAlias

from graphc.arguments import unknown
from graphc.errors import BackendError, InputError
from graphc.learning.team import Team


class _Choice(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(str(value).upper().replace("-", "_"))

    @classmethod
    def _parse(cls, value: Any, what: str) -> Self:
        try:
            return cls(value)
        except ValueError:
            raise unknown(what, value, [member.value for member in cls]) from None


class ExecutionMode(_Choice):
    """What does the arithmetic. Its string, in any letter case, serves as well."""

    LLVM = "llvm"
    TORCH = "torch"
    TORCH_EAGER = "torch-eager"
    NUMPY = "numpy"

    @property
    def _uses_torch(self) -> bool:
        return self in (ExecutionMode.TORCH, ExecutionMode.TORCH_EAGER)


class LearningScale(_Choice):
    """The spans of learning, from the shortest to the longest. A trial is one example."""

    OPTIMIZATION_STEP = "optimization_step"
    TRIAL = "trial"
    MINIBATCH = "minibatch"
    EPOCH = "epoch"
    RUN = "run"


class Backend(NamedTuple):
    mode: ExecutionMode
    device: str | None


def backend(execution_mode: object, device: object) -> Backend:
    mode = ExecutionMode._parse(execution_mode, "execution mode")
    if mode._uses_torch:
        return Backend(mode, None if device is None else _device_name(device))
    if device is not None and str(device) != "cpu":
        raise BackendError(
            f"the {mode} mode runs on the CPU. For device={str(device)!r}, pass "
            "execution_mode='torch' or 'torch-eager'."
        )
    return Backend(mode, None)


def _device_name(device: object) -> str:
    return f"cuda:{device}" if isinstance(device, int) else str(device)


Scales: TypeAlias = Mapping[str, str | None]
Callback: TypeAlias = Callable[[Any], object]
BEFORE_MINIBATCH = "before_minibatch"
SYNCED = ("parameters", "values")
RETAINED = ("losses", "outputs", "targets")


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
    if reduction not in ("mean", "sum"):
        raise unknown("reduction", reduction, ("mean", "sum"))
    return reduction


class LearnOptions(NamedTuple):
    """The checked options of one call of `learn`."""

    backend: Backend
    reduction: str
    epochs: int
    minibatch_size: int
    repeats: int
    """Optimization steps for each minibatch."""
    shuffle: bool
    max_grad_norm: float | None
    patience: int | None
    min_delta: float
    sync: Scales
    retain: Scales
    batched_results: bool
    callbacks: Mapping[str, Callback]
    update_state: bool
    progress: bool | None
    team: Team

    @property
    def needs_trial_losses(self) -> bool:
        return self.retain["losses"] == LearningScale.TRIAL or LearningScale.TRIAL in self.callbacks
