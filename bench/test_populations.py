"""Populations beside JAX and beside a loop over their members, and how their costs grow."""

import numpy as np
import pytest
from contenders import isolated, least_time, speed_over_jax, timed
from jobs import seeds, subjects
from measures import classifier, compile_seconds, noise, peak_growth

import graphc as gx

AIMS = {"seeds": (seeds.Work, 12), "subjects": (subjects.Work, 3)}
"""Speed over JAX's. Each variant should keep 60% of it."""
VARIANTS = [
    ("seeds", {}),
    ("seeds", {"members": 50}),
    ("seeds", {"members": 10_000, "steps": 1000}),
    ("seeds", {"hidden": 3}),
    ("seeds", {"hidden": 64, "steps": 1000}),
    ("seeds", {"bits": 5}),
    ("seeds", {"optimizer": "Adam"}),
    ("seeds", {"minibatch": 8, "steps": 1000}),
    ("subjects", {}),
    ("subjects", {"subjects": 50}),
    ("subjects", {"subjects": 4000}),
    ("subjects", {"arms": 4}),
    ("subjects", {"arms": 8}),
]


@pytest.mark.parametrize(("name", "fields"), VARIANTS, ids=str)
def test_beside_jax(claim, name, fields):
    make, aim = AIMS[name]
    what = ", ".join([f"`{name}`", *(f"{field} {value}" for field, value in fields.items())])
    speed = isolated(speed_over_jax, make(**fields))
    aim, bar = (round(0.6 * aim, 1), None) if fields else (aim, (name, "JAX"))
    claim(f"{what}: speed over JAX's", speed, at_least=aim, bar=bar)


def time_over_a_loop(members, mode):
    nets = [classifier((784, 256, 10)) for _ in range(members)]
    population, x, y = gx.Population(nets), noise(6400, 784), noise(6400, 10)
    options = {"minibatch_size": 32, "shuffle": True, "execution_mode": mode, "progress": False}
    jobs = [
        lambda: population.learn(x, y, **options),
        lambda: [net.learn(x, y, **options) for net in nets],
    ]
    return np.divide(*np.min([[timed(job)[0] for job in jobs] for _ in range(6)], axis=0))


@pytest.mark.parametrize(
    ("mode", "members"),
    [("llvm", 1), ("llvm", 2), ("llvm", 3), ("llvm", 16), ("torch-eager", 8), ("torch", 8)],
)
def test_beside_a_loop(claim, mode, members):
    what = f"784-256-10 in {mode} mode, a population of {members} over a loop: time"
    claim(what, isolated(time_over_a_loop, members, mode), at_most=1)


def seeds_job(members, steps=1000):
    return seeds.Work(members, steps=steps).graphc("llvm")


def test_compile_time(claim, tmp_path):
    few, many = (
        isolated(compile_seconds, seeds_job, n, 4, GRAPHC_CACHE_DIR=str(tmp_path / str(n)))
        for n in (10, 10_000)
    )
    claim("compile time, 10,000 members over 10", many / few, at_most=1.5)


def seeds_cost(members):
    """A warm call's seconds, and the bytes that a new population and its call take."""
    seconds = least_time(seeds_job(members))
    return seconds, peak_growth(lambda: seeds_job(members)())


def test_ten_times_the_members(claim):
    few, many = (isolated(seeds_cost, members) for members in (1000, 10_000))
    for i, what in enumerate(["time", "memory"]):
        claim(f"10,000 members over 1,000: {what}", many[i] / few[i], at_most=12)


def memory_over_the_data(shuffle):
    x, y = noise(200_000, 128), noise(200_000, 1)
    population = gx.Population.repeat(classifier((128, 1)), 20)
    options = {"minibatch_size": 100, "shuffle": shuffle, "progress": False}
    population.learn(x[:200], y[:200], **options)
    return 1 + peak_growth(lambda: population.learn(x, y, **options)) / x.nbytes


@pytest.mark.parametrize("shuffle", [False, True])
def test_shared_data_is_held_once(claim, shuffle):
    what = (
        f"20 members on shared data, {'shuffled' if shuffle else 'in order'}: memory over its size"
    )
    claim(what, isolated(memory_over_the_data, shuffle), at_most=2)
