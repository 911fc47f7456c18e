"""Published models imported from PsyNeuLink, beside its own Python and LLVM modes."""

import importlib

import pytest
from contenders import isolated


def measure(name, *arguments):
    return getattr(importlib.import_module("psyneulink_models"), name)(*arguments)


@pytest.mark.parametrize("name", ["botvinick", "nieuwenhuis", "stability_and_flexibility"])
def test_a_trial(report, claim, name):
    python, llvm, ours = isolated(measure, "seconds_per_trial", name)
    row = {"model": name, "its Python mode, µs": 1e6 * python, "its LLVM mode, µs": 1e6 * llvm}
    report("A trial of a published PsyNeuLink model", row | {"LLVM mode, µs": 1e6 * ours})
    claim(f"{name}: speed over PsyNeuLink's quicker mode", min(python, llvm) / ours, at_least=1)


def test_a_sweep(report, claim):
    theirs, ours = isolated(measure, "sweep_seconds")
    row = {"a loop over its LLVM mode, ms": 1e3 * theirs, "a population, ms": 1e3 * ours}
    report("256 parameter sets of the stability-flexibility model, 100 trials each", row)
    claim("a sweep's speed over a loop in PsyNeuLink's LLVM mode", theirs / ours, at_least=10)
