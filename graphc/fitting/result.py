"""What `fit` returns."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from graphc.errors import InputError
from graphc.fitting.search import MOST_FOR_ERRORS
from graphc.ir.node import Array
from graphc.learning.plots import pyplot
from graphc.population import Population
from graphc.tables import import_pandas

_MOST_LINES, _MOST_PANELS, _MOST_TICKS = 20, 12, 30


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The best weights of each group, and how well they do. Arrays have groups on axis 0."""

    groups: Array
    """The values of `by` in sorted order, tuples of them for several columns, or else numbers."""
    estimates: Mapping[str, Array]
    """By trainable weight. They are NaN for a group whose objective was nowhere finite."""
    objective: Array
    """What was minimised: the node's total, less the log-prior if there is one."""
    aic: Array
    """`2 total + 2 k`, for the node's total without the prior, and `k` weights that it reads."""
    bic: Array
    """`2 total + k log(n)`, where `n` counts the node's elements that are not exactly 0."""
    converged: Array
    population: Population
    """A copy of the model for each group, with that group's estimates."""
    _errors: Mapping[str, Array] | None
    _keys: Any
    """A frame of the columns `by`, if any."""

    @property
    def standard_errors(self) -> Mapping[str, Array]:
        """Like `estimates`. NaN marks a weight at a bound, or one that the data leaves open."""
        if self._errors is None:
            raise InputError(
                f"this fit has more than {MOST_FOR_ERRORS:,} weights, so its Hessian was not "
                "taken. For standard errors, fit fewer, and hold the rest with `trainable=False`."
            )
        return self._errors

    def _elements(self) -> Iterator[tuple[str, Array, Array]]:
        """Each element of each weight: its name, as in `drift[0]`, its estimates and errors."""
        for name, estimates in self.estimates.items():
            errors = np.full_like(estimates, np.nan) if self._errors is None else self._errors[name]
            for place in np.ndindex(estimates.shape[1:]):
                label = f"{name}{list(place)}" if place else name
                yield label, estimates[:, *place], errors[:, *place]

    def to_frame(self) -> Any:
        """A pandas frame with a row for each group, indexed by the groups.

        Each element of a weight has a column, as `alpha` or `drift[0]`, and then one such as
        `alpha_se`. The last are `objective`, `aic`, `bic` and `converged`.
        """
        pandas, columns = import_pandas("to_frame"), []
        for label, estimates, errors in self._elements():
            columns += [(label, estimates), (f"{label}_se", errors)][: 1 + bool(self._errors)]
        columns += [(x, getattr(self, x)) for x in ("objective", "aic", "bic", "converged")]
        for label, count in Counter(label for label, _ in columns).most_common(1):
            if count > 1:
                raise InputError(
                    f"two columns would be called {label!r}. Rename that parameter, or read it "
                    "from `estimates`."
                )
        index = pandas.RangeIndex(len(self.groups), name="group")
        if self._keys is not None:
            index = self._keys.set_index(list(self._keys.columns)).index
        return pandas.DataFrame(dict(columns), index)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draw a panel for each element of a weight, up to 12: estimates and errors by group.

        A cross marks a group that did not converge. It returns an array of matplotlib axes, and
        `ax` may give them, one a panel. `path` saves the figure.
        """
        elements = list(islice(self._elements(), _MOST_PANELS))
        axes = _panels(len(elements)) if ax is None else np.ravel(ax)
        if len(axes) < len(elements):
            raise InputError(f"`ax` has {len(axes)} axes, but the plot has {len(elements)} panels.")
        places, good = np.arange(len(self.groups)), self.converged
        ticks = places[:: math.ceil(len(places) / _MOST_TICKS)]
        names = [", ".join(map(str, x)) if type(x) is tuple else str(x) for x in self.groups[ticks]]
        by = "group" if self._keys is None else ", ".join(map(str, self._keys.columns))
        text = {"parse_math": False, "usetex": False}
        for panel, (label, estimates, errors) in zip(axes, elements, strict=False):
            panel.errorbar(places[good], estimates[good], errors[good], fmt="o", markersize=3)
            panel.plot(places[~good], estimates[~good], "x", color="C3")
            panel.set_xticks(ticks, names, rotation=90, fontsize="small", **text)
            panel.set_xlabel(by, **text)
            panel.set_ylabel(label, **text)
        if path is not None:
            axes[0].figure.savefig(path)
        return axes

    def __str__(self) -> str:
        elements, good = list(islice(self._elements(), _MOST_LINES)), self.converged
        if len(self.groups) == 1:
            title = f"A fit that {'converged' if good[0] else 'did not converge'}."
            rows = [["", "estimate", "standard error"]]
            rows += [[x, f"{value[0]:.5g}", f"{error[0]:.3g}"] for x, value, error in elements]
        else:
            title = f"A fit to {len(good)} groups, of which {good.sum()} converged. Over those:"
            rows = [["", "least", "median", "greatest", "median standard error"]]
            for label, estimates, errors in elements if good.any() else ():
                spread = [f"{x:.4g}" for x in np.quantile(estimates[good], (0, 0.5, 1))]
                known = errors[good & np.isfinite(errors)]
                rows.append([label, *spread, f"{np.median(known) if len(known) else np.nan:.3g}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([x.ljust(widths[0]), *map(str.rjust, ys, widths[1:])]) for x, *ys in rows
        ]
        if more := sum(x[0].size for x in self.estimates.values()) - len(elements):
            lines.append(f"and {more:,} more")
        counted = good | (len(good) == 1)
        sums = [x[counted].sum() for x in (self.objective, self.aic, self.bic)]
        totals = "objective {:.6g}, AIC {:.6g}, BIC {:.6g}".format(*sums)
        return "\n".join([title, *lines, totals + " in all" * (len(good) > 1)])

    __repr__ = __str__


def _panels(count: int) -> Any:
    across = min(count, 3)
    down = math.ceil(count / across)
    figure = pyplot().figure(figsize=(4.2 * across, 3.2 * down), layout="constrained")
    return np.array([figure.add_subplot(down, across, i + 1) for i in range(count)])
