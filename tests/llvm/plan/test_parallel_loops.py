"""Independent loops, each on a thread of its own."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm.runtime import threads
from tests.interrupting import interrupted_in_native_code
from tests.llvm.models import normal, schedule_of
from tests.models import identical

pytestmark = pytest.mark.usefixtures("many_cores")


def recurrences(names, width=40, dtype="float64", chained=False):
    """Gated cells, whose rounds take memory from the arena. Every other one runs backward."""
    net = gx.Composition(dtype=dtype)
    x, results = net.input("x", ("time", width)), []
    for number, name in enumerate(names):
        cell = net.add(name, gx.nn.GRUCell(width, width))
        start = results[-1] if chained and results else gx.zeros(width)
        last, _ = gx.scan(
            lambda h, row, f=cell: (f(row, h), None), start, x, reverse=number % 2 > 0
        )
        results.append(last)
    net.node("y", gx.concat(results))
    return net


class TorchRecurrences(torch.nn.Module):
    def __init__(self, names, width=40):
        super().__init__()
        for name in names:
            self.add_module(name, torch.nn.GRUCell(width, width))

    def forward(self, sequences):
        def last(cell, rows):
            h = rows.new_zeros(cell.hidden_size)
            for row in rows:
                h = cell(row, h)
            return h

        cells = list(enumerate(self.children()))
        lasts = [[last(cell, x.flip(0) if i % 2 else x) for i, cell in cells] for x in sequences]
        return torch.stack([torch.cat(parts) for parts in lasts])


def sequences(lengths, width=40):
    return [normal(length, width, seed=length) for length in lengths]


@pytest.mark.parametrize(
    ("options", "groups"),
    [({}, 2), ({"chained": True}, 0), ({"width": 2}, 0)],
    ids=["forward and backward", "one needs the other", "too short"],
)
def test_which_loops_run_in_parallel(options, groups):
    schedule = schedule_of(recurrences("ab", **options), loss="mse", minibatch_size=4)
    assert schedule.count("in parallel") == groups


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_they_learn_as_pytorch(isa, monkeypatch, names):
    monkeypatch.setattr(threads, "_chosen", 2)
    x = sequences([70, 0, 3, 41, 1, 0, 2, 1, 0])  # the first minibatch pauses for polls
    gx.testing.assert_equivalent(
        recurrences(names),
        x,
        normal(len(x), 40 * len(names)),
        modes=["llvm"],
        reference=TorchRecurrences(names),
        minibatch_size=4,
    )


def test_the_bits_are_the_same_for_any_number_of_threads(monkeypatch):
    x, results = sequences(range(48)), []
    for count in (1, 2, 7):
        monkeypatch.setattr(threads, "_chosen", count)
        net = recurrences("ab", dtype="float32")
        net.learn(x, normal(48, 80), minibatch_size=24)
        results.append(net.state_dict())
    for result in results[1:]:
        identical(results[0], result)


def test_no_state_changes_before_a_loop_that_may_run_out_of_arena():
    net = gx.Composition(dtype="float64")
    x, weight = net.input("x", ("time", 64)), net.parameter("w", np.eye(64) / 2)
    count, memory = net.state("count", 0.0), net.state("memory", np.zeros(64))
    last, _ = gx.scan(lambda h, row: (weight @ gx.tanh(weight @ h) + row, None), gx.zeros(64), x)
    net.update(count, lambda before: before + 1)
    net.update(memory, lambda before, h: before + h, last)
    net.node("y", memory + count)
    schedule = net.explain("schedule", minibatch_size=1)
    assert schedule.index("repeat:") < schedule.index(": count <-")
    net.run([np.ones((112, 64))])
    assert net.state_dict()["count"] == 1


def test_a_signal_ends_them_and_the_model_still_works(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 2)
    net = gx.Composition()
    x, lasts = net.input("x", ("time", 1)), []
    for name in "ab":
        weight = net.parameter(name, np.eye(1500))
        start = gx.zeros(1500)
        lasts.append(gx.scan(lambda h, row, w=weight: (w @ h + row, None), start, x)[0][0])
    net.node("y", lasts[0] + lasts[1])
    net.run([np.ones((3, 1))])
    with interrupted_in_native_code():
        net.run([np.ones((10_000, 1))])
    assert net.run([np.ones((3, 1))])["y"].tolist() == [6]
