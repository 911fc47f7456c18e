"""One rule for each family of ops. A rule writes a few lines and offers their result."""

from tests.fuzz.attention import attention, attention_layer
from tests.fuzz.operands import (
    aligned,
    as_bool,
    as_float,
    as_int,
    floats,
    indices,
    like,
    new_input,
    partner,
)
from tests.fuzz.windows import convolution, pooling
from tests.fuzz.writer import Unsuitable, is_ragged

UNARY = [
    *(f"gx.{name}({{x}})" for name in ("tanh", "sigmoid", "relu", "sin", "cos", "erf", "abs")),
    *(f"gx.{name}({{x}})" for name in ("gelu", "softplus", "leaky_relu", "sign", "square")),
    *(f"gx.{name}({{x}})" for name in ("log_sigmoid", "log_ndtr", "silu", "elu")),
    *(f"gx.{name}({{x}} * 0.77 + 0.13)" for name in ("floor", "ceil", "round")),
    "gx.expm1(gx.minimum({x}, 2.0))",
    "gx.lgamma(gx.abs({x}) + 2.5)",
    "gx.where(gx.isnan({x}) | ~gx.isfinite({x}), 0.5, {x})",
    "-{x}",
    "{x} * 0.7 + 0.2",
    "gx.exp(gx.minimum({x}, 2.0))",
    "gx.log(gx.abs({x}) + 0.5)",
    "gx.log1p({x} * {x})",
    "gx.sqrt({x} * {x} + 0.25)",
    "gx.gelu({x}, 'tanh')",
    "gx.clip({x}, -0.6, 0.8)",
    "gx.tanh({x}) ** 3",
    "(gx.abs({x}) + 0.5) ** -1.5",
    "{x} % 0.77",
    "{x} // 0.77",
    "{x} + gx.ones_like({x})",
    "{x} * 1 - gx.zeros({x}.shape)",
]
PARTIAL = ["gx.log({x})", "gx.sqrt({x})", "1 / gx.relu({x})", "{x} ** 0.7", "gx.log1p({x})"]
BINARY = [
    *["{x} + {y}", "{x} * {y}", "{x} - {y}", "{y} - {x}"] * 2,
    "{x} / ({y} * {y} + 0.5)",
    "gx.logaddexp({x}, {y})",
    "gx.stats.t.logpdf(gx.tanh({x}), 3.5, scale=gx.sigmoid({y}) + 0.5)",
    "gx.maximum({x}, {y})",
    "gx.minimum({y}, {x})",
    "gx.sigmoid({x}) ** gx.tanh({y})",
    "{x} % (gx.abs({y}) + 0.7)",
    "gx.where({x} > {y}, {x} * 0.5, {y})",
    "gx.clip({x}, {y} - 0.5, {y} + 0.5)",
]
INTEGER = [
    *(f"{{x}} {op} {{y}}" for op in ("+", "-", "*", "//", "%", "&", "|", "^", "==", "!=", "<=")),
    *("gx.maximum({x}, {y})", "gx.minimum({x}, {y})", "gx.abs({x}) - gx.sign({y})", "~{x} + -{y}"),
    "gx.relu({x}) * {y} ** 2",
]
BOOLEAN = ["{x} & {y}", "{x} | ~{y}", "{x} ^ {y}", "{x} == {y}", "gx.where({x}, {y}, ~{y})"]
REDUCTIONS = ("sum", "mean", "max", "min", "var", "argmax", "argmin", "any", "all")
SLICES = ("1:", ":-1", "::-1", "::2", ":2", "-2:", "1:4", "-2::-2", "2:-1")


def given(w):
    w.offer(new_input(w))


def unary(w):
    w.offer(w.let(w.choose(*UNARY).format(x=floats(w))))


def not_finite(w):
    """NaN and infinities, which must come out in the same places."""
    if "finite" in w.traits:
        raise Unsuitable
    w.offer(w.let(w.choose(*PARTIAL).format(x=floats(w))))
    w.traits.add("not finite")


def binary(w):
    x = floats(w)
    w.offer(w.let(w.choose(*BINARY).format(x=x, y=partner(w, x))))


def pairwise(w):
    """Every row of one value with every row of another."""
    x, y = floats(w, lambda x: 0 < x.rank < 3), floats(w, lambda y: y.rank > 0)
    y = aligned(w, y, (y.shape[0], *x.shape[1:]))
    w.offer(w.let(w.choose(*BINARY).format(x=w.let(f"{x}[:, None]"), y=y)))


def integer(w):
    x = as_int(w, w.pick())
    w.offer(w.let(w.choose(*INTEGER).format(x=x, y=as_int(w, partner(w, x)))))


def boolean(w):
    x = as_bool(w, w.pick())
    w.offer(w.let(w.choose(*BOOLEAN).format(x=x, y=as_bool(w, partner(w, x)))))


def masked(w):
    x = floats(w)
    w.offer(w.let(f"gx.where({as_bool(w, partner(w, x))}, {x}, {partner(w, x)})"))


def detached(w):
    x = floats(w)
    w.offer(w.let(f"{x} * gx.stop_gradient({partner(w, x)})"))
    w.traits.add("detached")


def other_precision(w):
    inner = f'gx.astype({floats(w)}, "{w.choose("float32", "float64")}")'
    x = w.let(f"gx.astype(gx.{w.choose('tanh', 'sum', 'exp', 'max')}(-gx.abs({inner})), float)")
    w.offer(x)
    w.traits.add("mixed")


def dense(w):
    x, width = floats(w, lambda x: x.rank - 1 in x.fixed), w.width()
    if w.one_in(2):
        product = f"{x} @ {w.weight(width, x.shape[-1])}.T"
    else:
        product = f"{x} @ {w.weight(x.shape[-1], width)}"
    bias = f" + {w.weight(width)}" if w.one_in(2) else ""
    w.offer(w.let(w.choose("{x}", *UNARY[:4]).format(x=product + bias)))


def product(w):
    """Of two computed values, over a fixed or a ragged axis."""
    x, y = w.pick(lambda x: x.rank > 0), w.pick(lambda y: y.rank > 0)
    columns = [w.choose(*y.shape)] * (not w.one_in(4))
    y = aligned(w, y, (*x.shape[:-2] * len(columns), x.shape[-1], *columns))
    if y.shape[-2:][:1] != x.shape[-1:]:
        y = w.let(f"{as_float(w, x)}.T") if x.rank < 3 else w.let(f"gx.ones({x}.shape[-1])")
    if x.kind == "i":
        y = as_int(w, y)
    w.offer(w.let(f"{x} @ {y}"))


def left_weight(w):
    x = floats(w, lambda x: x.rank > 0 and max(x.rank - 2, 0) in x.fixed)
    w.offer(w.let(f"{w.weight(w.width(), x.shape[-2:][0])} @ {x}"))


def from_weights(w):
    """A value that is the same for all examples."""
    shape = [w.width() for _ in range(w.choose(2, 1, 0))]
    w.offer(w.choose(*w.parameters) if w.one_in(2) else w.weight(*shape))


def softmax_product(w):
    q = floats(w, lambda x: x.rank == 2 and 1 in x.fixed)
    v = floats(w, lambda x: x.rank == 2 and 1 in x.fixed)
    k = w.let(f"{v} @ {w.weight(v.shape[1], q.shape[1])}")
    scores = w.let(f"{q} @ {k}.T{w.choose('', ' / 1.7')}")
    if w.one_in(3):
        visible = f"gx.arange(gx.length({q}))[:, None] >= gx.arange(gx.length({k}))"
        scores = w.let(f"gx.where({visible}, {scores}, -np.inf)")
    w.offer(w.let(f"gx.softmax({scores}) @ {v}"))


def outer(w):
    x, y = (floats(w, lambda x: x.rank == 1) for _ in range(2))
    w.offer(w.let(f"gx.outer({x}, {y})"))


def factored(w):
    """Of well-conditioned matrices, one for each vector on the last axis."""
    x = floats(w, lambda x: x.rank - 1 in x.fixed and 0 < x.shape[-1] < 6)
    size, v = x.shape[-1], w.let(f"gx.tanh({x})")
    a = w.let(f"{v}[..., None] * {v}[..., None, :] + np.eye({size})")
    form = w.choose(
        "gx.linalg.solve({a}[..., ::-1, :], {x}[..., None])[..., 0]",
        "gx.linalg.cholesky({a})",
        "gx.stack(gx.linalg.slogdet({a}[..., ::-1]), -1)",
    )
    w.offer(w.let(form.format(a=a, x=x)))


def reduction(w):
    x, name = w.pick(lambda x: x.rank > 0), w.choose(*REDUCTIONS[:4], *REDUCTIONS)
    x = as_bool(w, x) if name in ("any", "all") else as_float(w, x) if name == "var" else x
    axes = w.shuffled(range(x.rank))[: 1 + w.one_in(3)]
    axis = None if w.one_in(5) else axes[0] if name.startswith("arg") else tuple(axes)
    w.offer(w.let(f"gx.{name}({x}, {axis}{', keepdims=True' * w.one_in(3)})"))


def normalized(w):
    x = floats(w, lambda x: x.rank > 0)
    form = w.choose(
        "gx.softmax({x}, {axis})",
        "gx.log_softmax({x}, {axis})",
        "{x} - gx.logsumexp({x}, {axis}, keepdims=True)",
        "{x} - gx.max({x}, {axis}, keepdims=True)",
        "({x} - gx.mean({x}, {axis}, True)) / gx.sqrt(gx.var({x}, {axis}, True) + 0.1)",
    )
    w.offer(w.let(form.format(x=x, axis=w.below(x.rank))))


def transposed(w):
    x = w.pick(lambda x: x.rank > 1)
    w.offer(w.let(f"gx.transpose({x}, {w.shuffled(reversed(range(x.rank)))})"))


def reshaped(w):
    """The fixed axes after the last ragged one are merged, and perhaps split another way."""
    x = w.pick()
    lead = max(x.ragged, default=-1) + 1
    size = x._replace(shape=x.shape[lead:]).elements
    factor = w.choose(*(n for n in range(1, size + 1) if size % n == 0))
    tail = w.choose((size,), (factor, size // factor))
    w.offer(w.let(f"gx.reshape({x}, {f'{x}.shape[:{lead}] + ' * (lead > 0)}{tail})"))


def unit_axis(w):
    x = w.pick()
    if 1 in x.shape:
        w.offer(w.let(f"gx.squeeze({x}, {x.shape.index(1)})"))
    else:
        w.offer(w.let(f"gx.expand_dims({x}, {w.below(x.rank + 1)})"))


def repeated(w):
    x, y = w.pick(), w.pick(lambda y: y.rank > 0)
    w.offer(w.let(f"gx.broadcast_to({x}, {y}.shape[:1] + {x}.shape)"))


def joined(w):
    x = w.pick()
    parts = [x, *(like(w, w.pick(), x) for _ in range(1 + w.one_in(3)))]
    if w.one_in(3):
        call, axis = "stack", w.below(x.rank + 1)
    else:
        call, axis = "concat", w.choose(*x.fixed)
        parts[-1] = w.let(f"{parts[-1]}[{':, ' * axis}{w.choose(*SLICES)}]")
    w.offer(w.let(f"gx.{call}([{', '.join(map(str, w.shuffled(parts)))}], {axis})"))


def sliced(w):
    x = w.pick(lambda x: x.rank > 0)
    y = w.let(f"{x}[{':, ' * w.below(x.rank)}{w.choose(*SLICES)}]")
    if 0 in y.shape and not w.one_in(4):
        raise Unsuitable
    w.offer(y)


def differences(w):
    x = floats(w, lambda x: x.rank > 0)
    lead = ":, " * w.below(x.rank)
    w.offer(w.let(f"{x}[{lead}1:] {w.choose('-', '*')} {x}[{lead}:-1]"))


def indexed(w):
    x = w.pick(lambda x: x.fixed)
    axis = w.choose(*x.fixed)
    size = x.shape[axis]
    key = [indices(w, size)] if not size or w.one_in(2) else [w.below(2 * size) - size]
    if axis + 1 in x.fixed and w.one_in(3):
        key.append(indices(w, x.shape[axis + 1], getattr(key[0], "shape", ())))
    w.offer(w.let(f"{x}[{':, ' * axis}{', '.join(map(str, key))}]"))


def looked_up(w):
    table = w.weight(w.width(), w.width())
    index = indices(w, table.shape[0])
    if w.one_in(4):
        w.offer(w.let(f"gx.one_hot({index} % {table.shape[0]}, {table.shape[0]}) @ {table}"))
    else:
        w.offer(w.let(f"{table}[{index}]"))


def by_position(w):
    """Along a ragged axis, which may be empty."""
    x = w.pick(lambda x: x.ragged)
    axis = w.choose(*x.ragged)
    lead, length = ":, " * axis, f"gx.length({x}, {axis})"
    if w.one_in(2):
        w.offer(w.let(f"{x}[{lead}(gx.arange({length}) * 2 + 1) % {length}]"))
    elif w.one_in(6):
        w.offer(w.let(f"{x}[{lead}{w.choose(0, -1, 1)}]"))
        w.traits.add("may fail")
    else:
        x = as_float(w, x)
        row = w.choose(-1, 0, f"{as_int(w, aligned(w, w.pick(), ()))} % {length}")
        otherwise = f"gx.sum({x}, {axis})"
        w.offer(w.let(f"gx.cond({length} > 0, lambda: {x}[{lead}{row}], lambda: {otherwise})"))


def along(w):
    x = w.pick(lambda x: x.rank > 0)
    axis, widths = w.below(x.rank), [(0, 0)] * x.rank
    widths[axis] = (w.below(3), w.below(3))
    form = w.choose(
        "gx.cumsum({x}, {axis})",
        "gx.sort({x}, {axis})",
        "gx.argsort({x}, {axis}, descending=True)",
        "gx.take_along_axis({x}, gx.argsort(gx.sin({x} * 1.0), {axis}), {axis})",
        "gx.pad({x}, {widths})",
        "gx.pad({x}, {widths}, constant_values=1)",
    )
    w.offer(w.let(form.format(x=x, axis=axis, widths=widths)))


def lengthened(w):
    """Joined along an axis that may be ragged in either part."""
    x, y = (floats(w, lambda x: x.rank > 0) for _ in range(2))
    rest = w.let(f"gx.zeros({y}.shape[:1] + {x}.shape[1:])")
    w.offer(w.let(f"gx.concat([{x}, {like(w, y, rest)}])"))


def _rows_of(w, x, size):
    """An index below `size` for each row of `x`."""
    rows = w.let(f"gx.arange(gx.length({x}))")
    return w.let(f"({as_int(w, aligned(w, w.pick(), rows.shape))} + {rows}) % ({size})")


def by_segment(w):
    x, y = floats(w, lambda x: x.rank > 0), w.pick(lambda y: y.rank > 0)
    size = w.choose(w.width() or 1, f"gx.length({y}) + 1")
    kind = w.choose("sum", "mean", "max", "softmax")
    w.offer(w.let(f"gx.segment_{kind}({x}, {_rows_of(w, x, size)}, {size})"))


def updated(w):
    x = floats(w, lambda x: x.rank > 0)
    index = _rows_of(w, x, f"gx.length({x})")
    key = w.choose(
        f"{index}[::2]", w.choose(*SLICES), f"{index}, ..., ::2" if x.rank > 1 else index
    )
    new = partner(w, w.let(f"{x}[{key}]"))
    w.offer(w.let(f"gx.ops.At({x})[{key}].{w.choose('add', 'set')}({new})"))


def summed_product(w):
    """Axes of equal sizes may get one label, also within an operand."""
    operands = [floats(w) for _ in range(w.choose(2, 1, 3))]
    labels = {}
    terms = [
        "".join(labels.setdefault((dim, w.below(2)), chr(97 + len(labels))) for dim in x.shape)
        for x in operands
    ]
    if len(labels) > 5 or sum(is_ragged(dim) for dim, _ in labels) > 2:
        raise Unsuitable
    output = "".join(w.shuffled(labels.values())[: w.below(4)])
    w.offer(w.let(f"gx.einsum('{','.join(terms)}->{output}', {', '.join(map(str, operands))})"))


def positions(w):
    x = w.pick(lambda x: x.rank > 0)
    length = f"gx.length({x}, {w.below(x.rank)})"
    w.offer(w.let(w.choose(length, f"gx.arange({length})")))


def noisy(w):
    x = floats(w)
    draw = w.choose("normal({})", "uniform({})", "gumbel({})", "bernoulli(0.6, {})")
    w.offer(w.let(f"{x} * gx.random.{draw.format(w.choose(f'{x}.shape', '()'))}"))
    w.traits.add("noise")


def layer(w):
    x = floats(w, lambda x: x.rank > 0 and not is_ragged(x.shape[-1]) and x.shape[-1] > 0)
    size, width = x.shape[-1], w.width()
    kinds = [f"Linear({size}, {width})", f"LayerNorm({size}, eps=0.01)", "Dropout(0.3)"]
    kinds += [f"GRUCell({size}, {width})", f"RNNCell({size}, {width})"] * (x.rank == 1)
    kinds += [f"BatchNorm({size}, eps=0.01)"] * (3 if w.depth == 0 else 0)
    kind = w.choose(*kinds)
    state = f", {like(w, w.pick(), w.let(f'gx.zeros({width})'))}" if "Cell" in kind else ""
    w.offer(w.let(f"{w.declare('layer', 'add', f'gx.nn.{kind}')}({x}{state})"))
    w.traits.add("layer")


RULES = [
    *[dense, unary, binary, reduction] * 4,
    *[given, product, normalized, joined, sliced, indexed, layer, transposed, by_position] * 2,
    *(pairwise, integer, boolean, masked, left_weight, from_weights, outer, reshaped),
    *(softmax_product, attention, attention, attention_layer),
    *(unit_axis, repeated, differences, looked_up, positions, noisy, detached, not_finite),
    *(other_precision, factored, convolution, convolution, pooling),
    *(along, along, lengthened, by_segment, by_segment, updated, summed_product),
]
