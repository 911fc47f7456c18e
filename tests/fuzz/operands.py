"""Finds operands of the type that a rule needs, converting those at hand where they differ."""

from tests.fuzz.writer import Unsuitable, is_ragged

AXES = ("t", "s", "full")
"""The ragged axes of inputs. "full" is never empty."""


def as_float(w, x):
    if x.kind == "f":
        return x
    return w.let(f"gx.astype({x}, float)" if x.kind == "b" else f"({x} % 7) * 0.3")


def as_int(w, x):
    if x.kind == "i":
        return x
    return w.let(f'gx.astype({x}{" * 2.7 + 0.31" * (x.kind == "f")}, "int64")')


def as_bool(w, x):
    if x.kind == "b":
        return x
    return w.let(f"{x} % 2 == 0" if x.kind == "i" else f"{x} {w.choose('>', '<=')} 0.13")


AS_KIND = {"f": as_float, "i": as_int, "b": as_bool}


def floats(w, suits=lambda x: True):
    return as_float(w, w.pick(suits))


def aligned(w, x, shape):
    """Floats from `x` that broadcast to `shape`: its other axes are projected or reduced."""
    x = as_float(w, x)
    places = {}
    for place, dim in reversed(list(enumerate(shape))):
        same = [axis for axis in range(x.rank) if x.shape[axis] == dim and axis not in places]
        if same:
            places[same[-1]] = place
    free = [p for p, dim in enumerate(shape) if p not in places.values() and not is_ragged(dim)]
    if free and x.rank - 1 in set(x.fixed) - set(places) and not w.one_in(3):
        x = w.let(f"{x} @ {w.weight(x.shape[-1], shape[free[-1]])}")
        places[x.rank - 1] = free[-1]
    if spare := tuple(axis for axis in range(x.rank) if axis not in places):
        x = w.let(f"gx.{w.choose('mean', 'mean', 'sum', 'max', 'min')}({x}, {spare})")
    targets = [places[axis] for axis in sorted(places)]
    if targets != sorted(targets):
        x = w.let(f"gx.transpose({x}, {[targets.index(place) for place in sorted(targets)]})")
    key = [":" if p in targets else "None" for p in range(min(targets, default=9), len(shape))]
    return w.let(f"{x}[{', '.join(key)}]") if "None" in key else x


def partner(w, x):
    """Floats that broadcast to the shape of `x`."""
    if w.one_in(4):
        shape = [1 if is_ragged(dim) or w.one_in(4) else dim for dim in x.shape]
        return w.weight(*shape[w.below(x.rank + 1) :])
    return aligned(w, w.pick(), x.shape)


def like(w, x, model):
    """`x` in the shape and dtype of `model`."""
    if (x.kind, x.shape) == (model.kind, model.shape):
        return x
    x = AS_KIND[model.kind](w, aligned(w, x, model.shape))
    return x if x.shape == model.shape else w.let(f"gx.broadcast_to({x}, {model}.shape)")


def scalar(w):
    return aligned(w, w.pick(), ())


def new_input(w):
    shape = [w.width() for _ in range(w.choose(1, 1, 1, 0, 2))]
    shape[:0] = [w.choose(*AXES)] * w.one_in(2)
    return w.input(shape, w.choose(*["floats"] * 8, range(-3, 9), "flags"))


def indices(w, size, shape=None):
    """Integers that index an axis of fixed size from either end, given or computed."""
    if not size:
        raise Unsuitable
    if shape is None and w.one_in(3):
        shape = w.choose((), (w.width(),), (w.choose(*AXES),), (w.choose(*AXES), 2))
        return w.input(shape, range(-size, size))
    source = w.pick(lambda x: x.rank < 3) if shape is None else aligned(w, w.pick(), shape)
    return w.let(f"{as_int(w, source)} % {size}{f' - {size}' * w.one_in(3)}")
