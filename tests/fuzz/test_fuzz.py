"""A seeded sample of random programs, and proof that they reach every op and can see a fault."""

import re
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings

from graphc.driver import backends
from graphc.ir import along, arrays, elementwise, example, indexed, leaves, loops, rows
from graphc.ir.graph import walk
from graphc.ir.node import Op
from graphc.llvm.emit.elementwise import EMITTERS
from tests.fuzz import twins
from tests.fuzz.campaign import Campaign, case_at, outcomes
from tests.fuzz.cases import cases
from tests.fuzz.compare import Check, check
from tests.fuzz.crashing import crash_on_the_first


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases())
def test_modes_agree_on_what_hypothesis_draws(case):
    check(case)


@pytest.mark.parametrize(
    ("campaign", "count"),
    [(Campaign(), 60), (Campaign(nested=True), 8), (Campaign(small_loops=True), 16)],
)
def test_modes_agree_at_the_start_of_a_campaign(campaign, count):
    for number, outcome in outcomes(campaign, range(count)):
        assert not isinstance(outcome, str), f"{case_at(campaign, number)}\n{outcome}"


@pytest.mark.parametrize("seed", range(16))
def test_modes_agree_where_values_coincide(seed):
    twins.check(seed)


def test_a_campaign_reports_a_crash_and_goes_on():
    (_, crashed), second = outcomes(Campaign(), range(2), crash_on_the_first)
    assert "exit code 7" in crashed
    assert second == (1, None)


def test_programs_reach_every_primitive():
    modules = along, arrays, elementwise, example, indexed, leaves, loops, rows
    kinds = {x for m in modules for x in vars(m).values() if isinstance(x, type)}
    unseen = {x.__name__.lower() for x in kinds if issubclass(x, Op) and not x.__subclasses__()}
    unseen = unseen - {"elementwise"} | set(elementwise.RULES) | {"attention", "fusedattention"}
    for number in range(2000):
        with mock.patch.object(backends, "prepare", wraps=backends.prepare) as prepare:
            model = Check(case_at(Campaign(), number)).net._model
        batched = [root for call in prepare.call_args_list for root in call.args[0].roots]
        unseen -= {node.op.label for node in walk([*model.nodes.values(), *batched])}
        unseen -= {"inorder"} if any(update.scope for update in model.updates) else set()
        if not unseen:
            break
    assert not unseen


def _first(call, dtype, pattern):
    programs = (replace(case_at(Campaign(), number), dtype=dtype) for number in range(2000))
    return next(
        case
        for case in programs
        if case.call == call and not case.traits
        if re.search(pattern, case.source) and all(x.size for x in Check(case).expected.values())
    )


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float64", 1e-12)])
def test_a_slightly_wrong_kernel_is_caught(dtype, error):
    case = _first("run", dtype, r'(v\d+) = gx.tanh\(.*\)\nnet.node\("\w+", \1\)')
    tanh = EMITTERS["tanh"]
    with (
        mock.patch.dict(EMITTERS, tanh=lambda x: tanh(x) * (1 + error)),
        pytest.raises(AssertionError, match=r"llvm: .* is off by"),
    ):
        check(case)


def test_a_slightly_wrong_slope_is_caught_by_finite_differences():
    case = _first("gradients", "float64", r'(v\d+) = gx.tanh\(.* @ w.*\)\nnet.node\("\w+", \1\)')
    wrong = elementwise.RULES["tanh"]._replace(slopes=(lambda g, out, x: g * (1.01 - out * out),))
    with (
        mock.patch.dict(elementwise.RULES, tanh=wrong),
        pytest.raises(AssertionError, match="slope"),
    ):
        Check(case).finite_differences()
