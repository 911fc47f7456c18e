"""The rules for control flow and state, whose bodies are random programs in turn."""

from tests.fuzz.operands import AXES, aligned, as_bool, as_int, floats, like, new_input, scalar
from tests.fuzz.rules import RULES
from tests.fuzz.writer import Unsuitable

DEEPEST = 3


def write_steps(w, count):
    if w.depth < w.least_depth:
        w.attempt(w.choose(scan, while_loop, cond, fold, derivative))
    for _ in range(count):
        is_region = w.depth < DEEPEST and w.one_in(4 if w.depth else 9)
        regions = [cond, guarded] if w.has_small_bodies else REGIONS
        w.attempt(w.choose(*(regions if is_region else RULES)))


def _listed(values):
    return "".join(f"{x}, " for x in values).removesuffix(" ")


def _result(w, model, sources):
    """A value of the type of `model` that depends on all of `sources`, and cannot blow up."""
    if model.kind != "f":
        return like(w, sources[-1], model)
    parts = [aligned(w, x, model.shape) for x in sources]
    total = w.let(" + ".join(map(str, parts))) if len(parts) > 1 else parts[0]
    # Now and then a loop stores a reduction's result as it is, and its gradient reads that back.
    return like(w, total if w.one_in(3) else w.let(f"gx.tanh({total})"), model)


def _body(w, models):
    """Writes some steps, and returns a value like each of `models`."""
    write_steps(w, w.choose(0, 0, 0, 1, 1, 2) + w.has_small_bodies)
    unread = w.shuffled(w.unread)
    shares = [unread[i :: len(models)] or [w.pick()] for i in range(len(models))]
    return [_result(w, model, share) for model, share in zip(models, shares, strict=True)]


def _starts(w):
    def start():
        if w.one_in(3):
            return w.let(f"gx.zeros({w.width()})") if w.one_in(2) else w.weight(w.width())
        return w.pick()

    return [start() for _ in range(1 + w.one_in(3))]


def _twins(w, values, prefix="v"):
    return [w.stand_in(str(x), prefix) for x in values]


def _stacked(w, x, along):
    return w.stand_in(f"gx.broadcast_to({x}, {along}.shape[:1] + {x}.shape)")


def scan(w):
    xs = w.pick(lambda x: x.rank > 0 and (0 in x.ragged or x.shape[0] < 10))
    starts, step = _starts(w), w.name("step")
    carries, row = _twins(w, starts, "c"), w.stand_in(f"gx.max({xs}, 0)")
    with w.function(step, f"carry, {row}", [*carries, row]):
        w.write(f"{_listed(carries)} = carry")
        w.offer(*carries)
        news = _body(w, carries)
        y = w.choose(None, news[0], w.pick())
        w.write(f"return ({_listed(news)}), {y}")
    lasts, ys = _twins(w, starts), y and _stacked(w, y, xs)
    call = f"gx.scan({step}, ({_listed(starts)}), {xs}{', reverse=True' * w.one_in(3)})"
    w.write(f"({_listed(lasts)}), {ys or '_'} = {call}")
    w.offer(*w.shuffled([*lasts, ys] if ys else lasts)[: 1 + w.below(3)])


def while_loop(w):
    starts, going, step = _starts(w), w.name("going"), w.name("step")
    limit = w.choose(3, 3, 1, 5, 0, None)
    limit = w.let(f"{as_int(w, scalar(w))} % 5") if limit is None else limit
    carries = _twins(w, starts, "c")
    with w.function(going, "carry", carries):
        w.write(f"{_listed(carries)} = carry")
        measure = _result(w, w.stand_in("gx.zeros(())"), [carries[0], w.pick()])
        w.write(f"return gx.sin(9 * {measure}) < 0.8")
    with w.function(step, "carry", []):
        w.write(f"{_listed(carries)} = carry")
        w.offer(*carries)
        w.write(f"return {_listed(_body(w, carries))}")
    lasts, steps = _twins(w, starts), w.stand_in("gx.asarray(0)")
    call = f"gx.while_loop({going}, {step}, ({_listed(starts)}), max_steps={limit})"
    w.write(f"({_listed(lasts)}), {steps} = {call}")
    w.offer(*[steps] * w.one_in(3), *lasts)


def cond(w):
    taken, models = as_bool(w, scalar(w)), [w.pick() for _ in range(1 + w.one_in(3))]
    branches = [w.name("branch"), w.name("branch")]
    for branch in branches:
        with w.function(branch, "", []):
            w.write(f"return {_listed(_body(w, models))}")
    results = _twins(w, models)
    w.write(f"{_listed(results)} = gx.cond({taken}, {', '.join(branches)})")
    w.offer(*results)


def guarded(w):
    """The branch that is not taken would give NaN."""
    x, y = scalar(w), floats(w)
    w.offer(w.let(f"gx.cond({x} > 0.1, lambda: {y} * gx.sqrt({x}), lambda: {y} * gx.log(1 - {x}))"))


def fold(w):
    children = w.input((w.choose(*AXES, 4), w.choose(2, 1, 3)), "children")
    xs = like(w, w.pick(), w.let(f"gx.zeros({children}.shape[:1] + ({w.width()},))"))
    if w.one_in(2):
        xs = w.let(f"{xs} + {w.input((w.inputs[children.name].shape[0], xs.shape[1]))}")
    empties, step = _starts(w), w.name("step")
    stacks = [_stacked(w, empty, f"{children}.T") for empty in empties]
    row = w.stand_in(f"gx.max({xs}, 0)")
    with w.function(step, f"{row}, states", [row]):
        w.write(f"{_listed(stacks)} = states")
        w.offer(*stacks)
        w.write(f"return {_listed(_body(w, empties))}")
    results = [_stacked(w, empty, xs) for empty in empties]
    w.write(f"{_listed(results)} = gx.fold({step}, {xs}, {children}, ({_listed(empties)}))")
    w.offer(*results)


def derivative(w):
    """Of a function that may take derivatives in turn, of its argument or of anything else."""
    x, name = floats(w, lambda x: x.elements <= 40), w.name("function")
    model = floats(w, lambda y: y.elements <= 8) if w.one_in(4) else w.let("gx.zeros(())")
    (argument,) = _twins(w, [x], "c")
    with w.function(name, argument, [argument]):
        w.offer(w.let(f"gx.sin({argument})"))
        if w.depth < DEEPEST and w.one_in(3):
            w.attempt(w.choose(derivative, derivative, scan, while_loop, cond, fold))
        w.write(f"return {_body(w, [model])[0]}")
    result = w.stand_in(f"gx.zeros({model}.shape + {x}.shape)")
    w.write(f"{result} = slopes({name}, {x})")
    w.offer(result)
    w.traits.add("derivative")


def remembered(w):
    """States that the composition reads, and that each example then updates in turn."""
    if w.depth:
        raise Unsuitable
    shapes = [[w.width() for _ in range(w.below(3))] for _ in range(1 + w.one_in(3))]
    states = [w.declare("state", "state", w.array(shape)) for shape in shapes]
    w.offer(*states)
    write_steps(w, w.below(3))
    value, update, outside = w.pick(), w.name("update"), w.visible
    olds, (seen,) = _twins(w, states, "c"), _twins(w, [value])
    with w.function(update, f"old, {seen}", [seen]):
        w.visible = w.visible[len(outside) * w.one_in(2) :]
        w.write(f"{_listed(olds)} = old")
        w.offer(*olds)
        w.write(f"return {_listed(_body(w, olds))}")
    unread = list(w.unread)
    w.write(f"net.update(({_listed(states)}), {update}, {value})")
    w.unread = unread
    w.traits.add("state")


REGIONS = [scan, scan, scan, while_loop, while_loop, cond, cond, guarded, fold, fold, remembered]
REGIONS += [derivative, derivative]


def write_program(w):
    """Returns the values that nothing reads."""
    while not w.visible:
        w.attempt(lambda w: w.offer(new_input(w)))
    w.attempt(lambda w: w.offer(w.let(f"{floats(w)} * {w.weight()}")) if w.one_in(2) else None)
    for _ in range(8 * w.has_small_bodies):
        if not w.has_functions:
            w.attempt(w.choose(scan, scan, scan, while_loop, while_loop, fold, remembered))
    if not w.has_small_bodies:
        write_steps(w, 7 if w.one_in(25) else w.choose(1, 1, 1, 2, 2, 3))
    return list(w.unread)
