"""`fit`: each group's best weights within bounds, with their standard errors."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.arguments import checked_seed, whole
from graphc.composition import Composition
from graphc.driver.backends import checked_backend
from graphc.driver.progress import Progress
from graphc.errors import InputError
from graphc.fitting.descent import Points
from graphc.fitting.groups import Groups
from graphc.fitting.objective import Likelihood, LogPrior, Objectives, traced_prior
from graphc.fitting.result import Fit
from graphc.fitting.search import Optima, search
from graphc.fitting.states import carrying_states, with_updates
from graphc.ir.node import Array
from graphc.population import Population
from graphc.runnable import Mode

__all__ = ["Fit", "fit"]

_NAMED = 10


def fit(
    net: Composition,
    data: Any,
    *,
    minimize: str,
    by: Any = None,
    sequence: Any = None,
    log_prior: LogPrior | None = None,
    restarts: int = 1,
    seed: int = 0,
    progress: bool | None = None,
    execution_mode: Mode = "llvm",
    device: Any = None,
) -> Fit:
    """For each group, the trainable weights that minimise a node's total, less their `log_prior`.

    `data` is what `run` takes, a `gx.each` of that by group, or a frame with a column for each
    input, whose groups agree in the columns `by`. Ragged inputs take a group's rows as one example,
    or as one for each value of the column `sequence`. Of `restarts` starts, the first is `net`'s
    weights, and the best is kept. `seed` fixes the others, and any noise. `net` stays as it is.
    """
    if not isinstance(net, Composition):
        raise InputError(f"`fit` takes a Composition, not {type(net).__name__}.")
    restarts, seed = whole("restarts", restarts, 1), checked_seed(seed)
    backend, model = checked_backend(execution_mode, device), net._model
    groups = Groups(model, with_updates(model, Likelihood.of(model, minimize)), data, by, sequence)
    population = Population.repeat(net, len(groups))
    values = {name: x[0, ...] for name, x in population[:1].state_dict().items()}
    likelihood, examples = carrying_states(model, minimize, groups)
    terms = likelihood, traced_prior(model, log_prior)
    objectives = Objectives(
        model,
        values,
        terms,
        examples,
        groups=len(groups),
        restarts=restarts,
        seed=seed,
        backend=backend,
    )
    with Progress(progress, len(groups) * restarts, "start") as bar:
        optima = search(objectives, seed, bar.show)
    try:
        sums = objectives.sums(_best_or_first(objectives, optima.points))
    except InputError as error:
        raise groups.explained(error, groups.data) from None
    _warn_of_failures(objectives, groups, optima.points)
    return _result(objectives, optima, sums, groups, population, values)


def _best_or_first(objectives: Objectives, points: Points) -> Array:
    return np.where(points.is_finite[:, None], points.weights, objectives.weights.first)


def _result(
    objectives: Objectives,
    optima: Optima,
    sums: list[Array],
    groups: Groups,
    population: Population,
    values: Mapping[str, Array],
) -> Fit:
    (points, errors), weights, model = optima, objectives.weights, population._model
    is_found = points.is_finite
    best = _best_or_first(objectives, points)
    population.load_state_dict(weights.split(best), strict=False)

    def by_name(vectors: Array, others: Mapping[str, Array]) -> dict[str, Array]:
        found = weights.split(np.where(is_found[:, None], vectors, np.nan))
        return {
            name: np.array(np.broadcast_to(found.get(x[0], others[name]), shape), np.float64)
            for variable, x in model.variable_names().items()
            if model.learns(variable)
            for shape in [(len(groups), *variable.array.shape)]
            for name in x
        }

    totals, observations = (np.where(is_found, x, np.nan) for x in sums)
    count, unknown = objectives.degrees_of_freedom, dict.fromkeys(values, np.array(np.nan))
    return Fit(
        groups=groups.labels,
        estimates=by_name(best, values),
        objective=np.where(is_found, points.objective, np.nan),
        aic=2 * totals + 2 * count,
        bic=2 * totals + count * np.log(np.where(observations > 0, observations, np.nan)),
        converged=points.converged,
        population=population,
        _errors=None if errors is None else by_name(errors, unknown),
        _keys=groups.keys,
    )


def _warn_of_failures(objectives: Objectives, groups: Groups, points: Points) -> None:
    failed = np.flatnonzero(~points.converged).tolist()
    if not failed:
        return
    first = next((group for group in failed if not points.is_finite[group]), failed[0])
    who, cause = "the fit did not converge.", _cause(objectives, groups, points, first)
    if len(groups) > 1:
        names = ", ".join(map(groups.name, failed[:_NAMED]))
        more = f" and {len(failed) - _NAMED} more" * (len(failed) > _NAMED)
        who = f"the fit did not converge for {names}{more}, of {len(groups)} groups."
        cause = f"For {groups.name(first)}, {cause[0].lower()}{cause[1:]}"
    warnings.warn(f"{who} {cause}", RuntimeWarning, stacklevel=3)


def _cause(objectives: Objectives, groups: Groups, points: Points, group: int) -> str:
    """Why this group's fit failed, with a remedy."""
    if points.is_finite[group]:
        return "The search found no minimum. Try other starts, tighter bounds or a prior."
    what = "gradient" if np.isfinite(points.objective[group]) else "objective"
    cause = f"The {what} was not finite at any start"
    if what == "gradient":
        return f"{cause}. Keep the arguments of `gx.sqrt` and the like off 0, or mask those terms."
    terms = objectives.terms(_best_or_first(objectives, points))[group]
    is_scanned = len(terms) < groups.data.member(group).count  # states made its examples one
    if place := groups.first_impossible(group, terms[0] if is_scanned else terms):
        return (
            f"{cause}: at the first, the node is infinite in {place}. Drop such trials, or give "
            "the model a way to produce them, such as a share of guesses."
        )
    if missing := groups.first_missing(group):
        return (
            f"{cause}: {missing}. Drop such trials, or skip them in the model, as with "
            "`gx.where(gx.isnan(x), 0, term)`, and leave any carry as it was."
        )
    return f"{cause}. Start the weights where the node and any prior are finite."
