"""A check that has compared nothing does not pass."""

import pytest
from helpers import (
    Apply,
    results,
)


@pytest.mark.parametrize("function", [lambda x: (-1 - x * x).log(), lambda x: x * 0])
def test_nan_and_zero_prove_nothing(function):
    checks = ["precision", "grad", "gradgrad", "forward_ad", "vmap", "noncontiguous", "state_dict", "grad_mode"]
    found = results(Apply, checks, init=function)
    assert {(each.status, each.kind) for each in found} == {("inconclusive", "nothing_compared")}
