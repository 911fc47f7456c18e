"""PsyNeuLink's functions with a memory.

A rule is written as those of `functions` are, and gets `noise` already drawn. It returns what the
function remembers, by name. That is also the function's value, unless the rule gives a `value`.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import psyneulink as pnl

from graphc import random
from graphc.importers.psyneulink.functions import Rule, chosen
from graphc.importers.psyneulink.traced import Signal as S
from graphc.importers.psyneulink.traced import Traced, sigmoid

Memory: TypeAlias = dict[str, S]


def _accumulator(x: S, previous_value: S, rate: S, noise: S, increment: S) -> Memory:
    return {"previous_value": np.atleast_2d(previous_value) * rate + noise + increment}


def _simple(x: S, previous_value: S, rate: S, noise: S, offset: S) -> Memory:
    return {"previous_value": previous_value + x * rate + noise + offset}


def _adaptive(x: S, previous_value: S, rate: S, noise: S, offset: S) -> Memory:
    new = (1 - rate) * previous_value + rate * x + noise + offset
    return {"previous_value": new, "value": new.reshape(x.shape)}


def _leaky_competing(
    x: S, previous_value: S, rate: S, noise: S, offset: S, time_step_size: S
) -> Memory:
    change = (x - rate * previous_value) * time_step_size
    return {"previous_value": previous_value + change + noise * np.sqrt(time_step_size) + offset}


def _interactive_activation(
    x: S, previous_value: S, rate: S, noise: S, decay: S, rest: S, max_val: S, min_val: S
) -> Memory:
    x, old = np.atleast_2d(x), previous_value
    room = np.where(x > 0, max_val - old, np.where(x < 0, old - min_val, 0.0))
    return {"previous_value": old + rate * (x + noise) * room - decay * (old - rest)}


def _drift_diffusion(
    x: S,
    previous_value: S,
    previous_time: S,
    rate: S,
    noise: S,
    offset: S,
    threshold: S,
    time_step_size: S,
) -> Memory:
    x = np.atleast_1d(np.squeeze(x))
    new = previous_value + rate * x * time_step_size
    if isinstance(noise, Traced) or np.any(noise):
        new = new + noise * np.sqrt(time_step_size) * Traced(random.normal(len(x)))
    return {
        "previous_value": np.clip(new + offset, -threshold, threshold),
        "previous_time": previous_time + time_step_size,
    }


def _ornstein_uhlenbeck(
    x: S,
    previous_value: S,
    previous_time: S,
    rate: S,
    decay: S,
    noise: S,
    offset: S,
    time_step_size: S,
) -> Memory:
    old = np.atleast_2d(previous_value)
    draw = np.sqrt(time_step_size * noise) * Traced(random.normal())
    return {
        "previous_value": old + (decay * old - rate * x) * time_step_size + draw + offset,
        "previous_time": previous_time + time_step_size + np.zeros(x.shape),
    }


def _runge_kutta(slope: Rule, y: S, dt: S) -> S:
    a = slope(y)
    b = slope(y + dt / 2 * a)
    c = slope(y + dt / 2 * b)
    return y + dt / 6 * (a + 2 * (b + c) + slope(y + dt * c))


_METHODS: dict[str, Rule] = {"EULER": lambda slope, y, dt: y + dt * slope(y), "RK4": _runge_kutta}


def _fitzhugh_nagumo(
    x: S,
    previous_v: S,
    previous_w: S,
    previous_time: S,
    a_v: S,
    b_v: S,
    c_v: S,
    d_v: S,
    e_v: S,
    f_v: S,
    a_w: S,
    b_w: S,
    c_w: S,
    threshold: S,
    mode: S,
    uncorrelated_activity: S,
    time_constant_v: S,
    time_constant_w: S,
    time_step_size: S,
    integration_method: str,
) -> Memory:
    """Within a step, each variable sees the other as it was before."""
    x = x.reshape(previous_v.shape) if x.ndim > previous_v.ndim else x

    def dv(v: S) -> S:
        cubic = a_v * v**3 + (1 + threshold) * b_v * v**2 - threshold * c_v * v + d_v
        return (cubic + e_v * previous_w + f_v * x) / time_constant_v

    def dw(w: S) -> S:
        drive = mode * a_w * previous_v + b_w * w + c_w + (1 - mode) * uncorrelated_activity
        return drive / time_constant_w + np.zeros(x.shape)

    step = chosen(_METHODS, integration_method, "integration method")
    return {
        "previous_v": step(dv, previous_v, time_step_size),
        "previous_w": step(dw, previous_w, time_step_size),
        "previous_time": previous_time + time_step_size + np.zeros(x.shape),
    }


_BALANCES: dict[str, Rule] = {
    pnl.PRODUCT: lambda short, long: short * long,
    pnl.SUM: lambda short, long: short + long,
    pnl.S_MINUS_L: lambda short, long: short - long,
    pnl.L_MINUS_S: lambda short, long: long - short,
}


def _dual_adaptive(
    x: S,
    previous_short_term_avg: S,
    previous_long_term_avg: S,
    short_term_rate: S,
    long_term_rate: S,
    short_term_gain: S,
    long_term_gain: S,
    short_term_bias: S,
    long_term_bias: S,
    operation: str,
    offset: S,
) -> Memory:
    """PsyNeuLink gives each average the role of the rate, and the rate that of the average."""
    short = (1 - previous_short_term_avg) * short_term_rate + previous_short_term_avg * x
    long = (1 - previous_long_term_avg) * long_term_rate + previous_long_term_avg * x
    balance = chosen(_BALANCES, operation, "operation")(
        1 - sigmoid(short_term_gain * short - short_term_bias),
        sigmoid(long_term_gain * long - long_term_bias),
    )
    return {
        "previous_short_term_avg": short,
        "previous_long_term_avg": long,
        "value": balance + offset,
    }


INTEGRATORS: dict[type, Rule] = {
    pnl.AccumulatorIntegrator: _accumulator,
    pnl.SimpleIntegrator: _simple,
    pnl.AdaptiveIntegrator: _adaptive,
    pnl.LeakyCompetingIntegrator: _leaky_competing,
    pnl.InteractiveActivationIntegrator: _interactive_activation,
    pnl.DriftDiffusionIntegrator: _drift_diffusion,
    pnl.OrnsteinUhlenbeckIntegrator: _ornstein_uhlenbeck,
    pnl.FitzHughNagumoIntegrator: _fitzhugh_nagumo,
    pnl.DualAdaptiveIntegrator: _dual_adaptive,
}
