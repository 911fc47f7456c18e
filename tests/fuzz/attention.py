"""Rules for attention and its layers, and what attention means in plain NumPy."""

import numpy as np

from tests.fuzz.operands import aligned, as_bool, floats
from tests.fuzz.writer import is_ragged


def _sequence(w):
    """A matrix, most often with enough rows to be fused."""

    def is_matrix(x):
        return x.rank == 2 and 1 in x.fixed and x.shape[1] > 0

    def is_long(x):
        return is_matrix(x) and (is_ragged(x.shape[0]) or x.shape[0] >= 8)

    if any(map(is_long, w.visible)) and not w.one_in(4):
        return floats(w, is_long if not w.one_in(6) else is_matrix)
    return w.input([w.choose("t", "s", "full", 9, 18), w.width()])


def _heads(w, x, heads, width):
    rows = w.let(f"{x} @ {w.weight(x.shape[1], heads * width)}")
    if heads == 1 and w.one_in(2):
        return rows
    return w.let(f"gx.transpose(gx.reshape({rows}, ({x}.shape[0], {heads}, {width})), (1, 0, 2))")


def _mask(w, x, y):
    distance = f"(gx.arange(gx.length({x}))[:, None] - gx.arange(gx.length({y})))"
    flags = as_bool(w, w.let(f"{y}[:, 0]"))
    added = aligned(w, w.pick(), y.shape[:1])
    return w.choose(
        "None",
        "None",
        f"{flags}",
        f"{flags} & ({distance} % 3 > 0)",
        f"gx.where({distance} < 2, -0.3 * gx.abs({distance}), -np.inf)",
        f"{x}[:, :1] > {y}[:, 0] * 1.37",
        f"gx.tanh({added})",
    )


def attention(w):
    x = _sequence(w)
    y = _sequence(w) if w.one_in(2) else x
    heads, depth, width = w.choose(1, 2, 3), w.width(), w.width()
    q = _heads(w, x, heads, depth)
    k, v = (_heads(w, y, w.choose(heads, heads, 1), size) for size in (depth, width))
    options = f"{_mask(w, x, y)}, {w.one_in(2)}, {w.choose('None', 'None', w.weight())}"
    w.offer(w.let(f"gx.scaled_dot_product_attention({q}, {k}, {v}, {options})"))


def attention_layer(w):
    x = _sequence(w)
    size, dropout, is_causal = x.shape[1], w.choose(0.0, 0.3), w.one_in(2)
    heads = w.choose(*(n for n in (1, 2, 3) if size % n == 0))
    if w.one_in(2):
        kind = f"TransformerEncoderLayer({size}, {heads}, 3, {dropout}, layer_norm_eps=0.01)"
        call = f"({x}, is_causal={is_causal})"
    else:
        y = _sequence(w)
        options = f"add_bias_kv={w.one_in(4)}, kdim={y.shape[1]}, vdim={y.shape[1]}"
        kind = f"MultiheadAttention({size}, {heads}, {dropout}, {options})"
        hidden = w.choose("None", f"{y}[:, 0] > 0.13")
        call = f"({x}, {y}, {y}, {hidden}, is_causal={is_causal})[{int(w.one_in(4))}]"
    w.offer(w.let(f"{w.declare('layer', 'add', f'gx.nn.{kind}')}{call}"))
    w.traits.add("layer")


def plain_attention(q, k, v, mask, is_causal, scale):
    """Where some keys are hidden, one that is seen and is not finite gives NaN."""
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.swapaxes(-1, -2)
    is_seen = np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)
    if mask is not None:
        mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        is_seen, scores = is_seen & (mask != -np.inf), scores + mask
        scores = scores + (k - k).sum(-1)[..., None, :] + (q - q).sum(-1, keepdims=True)
    if mask is not None or is_causal:
        scores, v = scores + (v - v).sum(-1)[..., None, :], np.where(np.isfinite(v), v, 0)
    scores = np.where(is_seen, scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    total = shares.sum(-1, keepdims=True)
    return shares @ v / np.where(total == 0, 1, total)
