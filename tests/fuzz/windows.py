"""The rules for convolutions and pooling, along fixed and ragged axes."""

from tests.fuzz.operands import floats
from tests.fuzz.writer import Unsuitable, is_ragged


def _image(w):
    """A value with a fixed number of channels, and how many axes of space follow those."""
    x = floats(w, lambda x: x.rank > 0 and 0 not in x.shape)
    if x.rank == 1:
        x = w.let(f"{x}[None]")
    elif x.rank - 1 in x.fixed and (x.ragged or w.one_in(3)):
        *lead, a, b, last = (None, *range(x.rank))
        order = [*lead[1:], last, a, b] if x.rank > 2 else [last, b]
        x = w.let(f"gx.transpose({x}, {order})")
    ranks = [rank for rank in (2, 1) if x.rank - 1 - rank in x.fixed]
    return x, w.choose(*ranks)


def _stencils(w, space):
    """Sizes, strides, dilations and margins with which a window fits each fixed axis."""
    found = []
    for length in space:
        size, dilation = w.choose(3, 2, 1, 4), w.choose(1, 1, 2, 3)
        margin = w.below(size // 2 + 1)
        if not is_ragged(length) and (size - 1) * dilation >= length + 2 * margin:
            size, dilation, margin = 3, 1, 1
        found.append((size, w.choose(1, 1, 2, 3), dilation, margin))
    return zip(*found, strict=True)


def _apply(w, layer, x):
    w.offer(w.let(f"{w.declare('layer', 'add', f'gx.nn.{layer}')}({x})"))
    w.traits.add("layer")


def convolution(w):
    x, rank = _image(w)
    channels, space = x.shape[-1 - rank], x.shape[-rank:]
    size, stride, dilation, margin = _stencils(w, space)
    groups = w.choose(1, *(n for n in range(1, channels + 1) if channels % n == 0))
    outputs = w.width() if groups == 1 else groups * w.choose(1, 2)
    if not outputs or channels * outputs > 1 << 12:
        raise Unsuitable
    head = f"{channels}, {outputs}, {size}, {stride}"
    tail = f"dilation={dilation}, groups={groups}, bias={w.one_in(2)}"
    if rank == 2 and not any(map(is_ragged, space)) and w.one_in(3):
        margin = tuple(min(n, (k - 1) // 2) for n, k in zip(margin, size, strict=True))
        extra = tuple(map(w.below, stride))
        return _apply(w, f"ConvTranspose2d({head}, {margin}, {extra}, {tail})", x)
    margin = tuple(n + 2 * w.one_in(4) for n in margin)
    return _apply(w, f"Conv{rank}d({head}, {margin}, {tail})", x)


def pooling(w):
    x, rank = _image(w)
    size, stride, dilation, margin = _stencils(w, x.shape[-rank:])
    stride, is_ceiled = w.choose(size, stride), w.one_in(3)
    layer = w.choose(
        f"MaxPool{rank}d({size}, {stride}, {margin}, ceil_mode={is_ceiled})",
        f"MaxPool{rank}d({size}, {stride}, 0, {dilation})" if not any(margin) else "",
        f"AvgPool{rank}d({size}, {stride}, {margin}, {is_ceiled}, {w.one_in(2)})",
        f"AdaptiveAvgPool2d({w.choose(2, 1, 3)})" if rank == 2 else "",
    )
    if not layer:
        raise Unsuitable
    _apply(w, layer, x)
