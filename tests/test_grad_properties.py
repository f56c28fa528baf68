"""Random compositions of correct operations raise no alarm; with one planted error, they always do."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, results
from hypothesis import given, settings
from hypothesis import strategies as st

from gradspec import randn

# None of these flattens its input everywhere, so an error behind it still shows.
OPERATIONS = {
    "sin": lambda x, w: x.sin(),
    "tanh": lambda x, w: (x / 4).tanh(),
    "leaky": lambda x, w: F.leaky_relu(x, 0.1),
    "abs": lambda x, w: x.abs() + x / 2,
    "gelu": lambda x, w: F.gelu(x) + x,
    "matmul": lambda x, w: x @ w / 2,
    "softmax": lambda x, w: x.softmax(-1) + x,
    "norm": lambda x, w: F.layer_norm(x, (5,)),
    "sort": lambda x, w: x.sort(-1).values,
    "cumsum": lambda x, w: x.cumsum(0),
    "dropout": lambda x, w: F.dropout(x, 0.2) + x,
    "float32": lambda x, w: x.float().asinh().to(x.dtype),
}
chains = st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=1, max_size=5)
scales = st.sampled_from([1e-9, 1.0, 1e7])
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def verdict(steps, scale, check, seed):
    def chain(x, weight):
        for step in steps:
            x = step(x, weight)
        return scale * x

    (result,) = results(Apply, check, init=(chain, (5, 5)), inputs=randn(3, 5), seed=seed)
    return result


@seeded
@given(chains, scales, st.sampled_from(["grad", "gradgrad"]), st.integers(0, 99))
def test_correct_compositions_pass(names, scale, check, seed):
    result = verdict([OPERATIONS[name] for name in names], scale, check, seed)
    assert result.status == "passed", result.message


@pytest.mark.slow
@seeded
@given(chains, scales, st.sampled_from([1.0002, 0.99, -1.0, 0.0]), st.integers(0, 5), st.integers(0, 99))
def test_one_planted_error_fails(names, scale, factor, place, seed):
    steps, planted = [OPERATIONS[name] for name in names], custom(torch.clone, lambda g, x: factor * g)
    steps.insert(place, lambda x, w: planted(x))
    assert verdict(steps, scale, "grad", seed).status == "failed"
