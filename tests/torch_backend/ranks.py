"""What each rank runs: `python -m tests.torch_backend.ranks SCENARIO FOLDER [DEVICE [BACKEND]]`."""

import os
import pickle
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import graphc as gx
from tests.learning.optimizers import MyAdam
from tests.populations.alone import by_member, restless, sequences
from tests.torch_backend import models

RANK = int(os.environ.get("RANK", 0))


def learned(case, **options):
    """Minibatches of 3, 3 and 1 give two ranks uneven shares, and one of them an empty one."""
    retain = {"losses": "trial", "outputs": "epoch"}
    defaults = {"minibatch_size": 3, "epochs": 2, "shuffle": True, "retain": retain}
    defaults["optimizer"] = gx.Adam(0.05)
    history = case.net.learn(*case[1:], **defaults | options)
    outputs = {name: getattr(x, "values", x) for name, x in history.outputs.items()}
    losses = {"losses": history.losses, "epoch losses": history.epoch_losses, **history.metrics}
    return losses | outputs | case.net.state_dict()


def failure(case, **options):
    try:
        learned(case, **options)
    except gx.GraphcError as error:
        return {"error": f"{type(error).__name__}: {error}", **case.net.state_dict()}
    return {"error": None}


def tagger(**options):
    inputs = models.recurrent().inputs
    net = gx.Composition(dtype="float64")
    tags = net.node("tags", net.add("fc", gx.nn.Linear(3, 3))(net.input("x", ("time", 3))))
    net.node("rising", tags[1:] > tags[:-1])
    net.outputs = ["tags", "rising"]
    targets = {"tags": [x.argmax(1) for x in inputs["x"]]}
    return learned(models.Case(net, inputs, targets), **{"loss": "cross_entropy", **options})


def by_rows(**options):
    """The denominator of the mean is a sum over all ranks."""
    loss = partial(gx.nn.losses.cross_entropy, weight=[1, 2, 3], ignore_index=0)
    options |= {"optimizer": MyAdam(lambda step: 0.1 / (1 + step)), "restore_best": True}
    return tagger(loss=loss, reduction="rows", metrics="accuracy", **options)


def controls(**options):
    case = models.stateful()
    options |= {"optimizations_per_minibatch": 2, "max_grad_norm": 0.1, "reduction": "sum"}
    return learned(case, validation=case[1:], patience=1, **options)


def stream(**options):
    net, inputs, targets = models.noisy()
    pairs = [(inputs["x"][rows], targets["y"][rows]) for rows in (slice(1), slice(1, 7))]
    return learned(models.Case(net, pairs, None), minibatch_size=1, shuffle=False, **options)


def stopped_by_one_rank(**options):
    callbacks = {"minibatch": lambda event: event.minibatch == 1 and event.stop()}
    return learned(models.dense(), callbacks=callbacks if RANK == 0 else None, **options)


def diverging(**options):
    case = models.dense()
    case.inputs["x"][5] = np.nan
    return failure(case, shuffle=False, **options)


def computed_index(**options):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", np.ones(5))[gx.astype(net.input("x", ()), "int64")])
    return failure(models.Case(net, np.arange(7.0), np.zeros(7)), shuffle=False, **options)


def compiled(**options):
    mode = "torch" if options.get("distributed") else options["execution_mode"]
    return learned(models.dense(), **options | {"execution_mode": mode, "minibatch_size": 5})


def population(**options):
    """Five members give two ranks uneven shares. One diverges, and rank 0 alone stops another."""
    if options.get("distributed"):
        options |= {"execution_mode": "llvm", "device": None}
    members = gx.Population([restless(seed) for seed in range(5)])
    x, y = by_member(sequences, [6, 4, 9, 4, 5])
    y.values[3]["y"][1] = np.nan
    callbacks = {"minibatch": lambda event: event.epoch == 1 and event.stop([4])}
    options |= {"callbacks": callbacks if RANK == 0 else None, "validation": sequences(3)}
    options |= {"optimizer": gx.Adam(gx.each([0.01, 0.02, 0.03, 0.04, 0.05])), "shuffle": True}
    with warnings.catch_warnings(action="ignore"):
        histories = members.learn(x, y, epochs=3, minibatch_size=3, **options)
    losses = {f"losses {i}": history.losses for i, history in enumerate(histories)}
    curves = {"validation": np.nan_to_num(histories.validation_losses)}
    return losses | curves | {"diverged": histories.diverged, **members.state_dict()}


def population_of_one(**options):
    """Rank 1 has no share."""
    case = models.dense()
    members = gx.Population([case.net])
    (history,) = members.learn(*case[1:], epochs=2, **options)
    return {"losses": history.losses, **members.state_dict()}


def family(make):
    return lambda **options: learned(make(), **options)


AS_ONE_PROCESS = {
    **{name: family(make) for name, make in models.FAMILIES.items()},
    **{f.__name__: f for f in (tagger, by_rows, controls, stream, stopped_by_one_rank, compiled)},
    **{f.__name__: f for f in (diverging, computed_index, population, population_of_one)},
}


def other_weights(**options):
    case = models.dense()
    case.net.load_state_dict({"out.bias": np.full(2, RANK)}, strict=False)
    return failure(case, **options)


def other_data(**options):
    case = models.dense()
    case.inputs["x"] += RANK
    return failure(case, **options)


def other_population(**options):
    case = models.dense()
    try:
        gx.Population.repeat(case.net, 2 + RANK).learn(*case[1:], **options)
    except gx.InputError as error:
        return {"error": f"InputError: {error}"}


def lose_rank_one(how, **options):
    def vanish(event):
        if RANK == 1 and event.minibatch == 1:
            time.sleep(600 if how == "hangs" else 0)
            os._exit(3)

    return failure(models.dense(), callbacks={"minibatch": vanish}, shuffle=False, **options)


if __name__ == "__main__":
    scenario, folder, device, backend = [*sys.argv[1:], None, None][:4]
    shared = {"distributed": True, "execution_mode": "torch-eager", "device": device}
    if backend:
        torch.distributed.init_process_group(backend)
    if scenario == "all":
        others = other_weights, other_data, other_population
        scenarios = AS_ONE_PROCESS | {f.__name__: f for f in others}
        results = {name: scenario(**shared) for name, scenario in scenarios.items()}
    else:
        results = lose_rank_one(scenario, **shared)
    Path(folder, f"rank {RANK}").write_bytes(pickle.dumps(results))
