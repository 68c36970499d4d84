"""The reference's worst element is a matter of luck where sums cancel, and only there."""

import pytest
import torch
from harness import normal, trial
from verdict_cases import expect

from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.references import mamba3_mimo

CPU = torch.device("cpu")


def with_one_element_off(reference, error):
    """The true answer, but for an element that is off by `error` of the size that it is measured against."""

    def function(*args, **keywords):
        out = reference(*(x.double() for x in args), **{name: x.double() for name, x in keywords.items()})
        row = out.view(-1, out.shape[-1])[5]
        row[3] += error * max(row[3].abs(), row.square().mean().sqrt(), out.square().mean().sqrt())
        return out.bfloat16()

    return function


def layer():
    values = mamba3_mimo.inputs(2, 141, 4, 2, 64, 32, 2, 4, CPU)
    return {name: x if name in SCHEDULE else x.bfloat16() for name, x in values.items()}


def element_limit(record):
    return record["outputs"]["out"]["gates"]["element"]["limit"]


def test_a_lucky_draw_does_not_condemn_an_error_that_other_draws_allow():
    def judged(error):
        function = with_one_element_off(mamba3_mimo.chunked, error)
        return trial(function, layer, mamba3_mimo.chunked, CPU, operator={"positional": []}, timer="none", seed=0)

    limit = element_limit(judged(0))
    expect("pass", record := judged(1.2 * limit))
    assert 1.2 * limit < element_limit(record) <= 2 * limit
    expect("wrong", judged(2.1 * limit))


@pytest.mark.parametrize("seed", range(3))
def test_further_draws_do_not_help_where_errors_are_even(seed):
    def judged(error):
        make = normal(CPU, torch.bfloat16, (256, 128))
        return trial(with_one_element_off(torch.tanh, error), make, torch.tanh, CPU, timer="none", seed=seed)

    expect("wrong", judged(1.2 * element_limit(judged(0))))
