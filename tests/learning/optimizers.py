"""Optimizers as users write them."""

import graphc as gx


class MyAdam(gx.Optimizer):
    def __init__(self, lr=0.001, betas=(0.9, 0.999), eps=1e-8, rates=None):
        super().__init__(lr, rates=rates)
        self.betas, self.eps = betas, eps

    def init(self, weight):
        return {"m": gx.zeros_like(weight), "v": gx.zeros_like(weight), "t": 0}

    def update(self, weight, gradient, state, lr):
        (a, b), t = self.betas, state["t"] + 1
        m, v = a * state["m"] + (1 - a) * gradient, b * state["v"] + (1 - b) * gradient**2
        step = m / (1 - a**t) / (gx.sqrt(v / (1 - b**t)) + self.eps)
        return weight - lr * step, {"m": m, "v": v, "t": t}


class Anchored(gx.Optimizer):
    """It has a state of every kind: the first weight, the last, a norm, a flag and a weak zero."""

    pull = 0.1

    def init(self, weight):
        return weight, (weight, self.lr), False, 0

    def update(self, weight, gradient, state, lr):
        first, (last, norm), is_odd, total = state
        norm = 0.5 * norm + gx.sqrt(gx.sum(gradient**2))
        move = gx.where(is_odd, 0.3, -0.2) * (weight - last) + self.pull * (first - weight)
        total = total + gradient
        new = weight + move - lr * (gradient + 0.01 * total) / (1 + norm)
        return new, (first, (weight, norm), ~is_odd, total)
