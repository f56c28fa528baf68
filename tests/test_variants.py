"""How variants combine."""

import contextlib

import pytest

from gradspec._engine.variants.variant import FORWARD_ONLY, NO_GRAD, PLAIN, RECORDING, Variant, under


@pytest.mark.parametrize("earlier", [PLAIN, NO_GRAD, FORWARD_ONLY, Variant(order=2)])
@pytest.mark.parametrize("order", [None, 0, 1, 2])
def test_the_later_order_wins(earlier, order):
    assert (earlier | Variant(order=order)).order == order


def test_a_variant_without_an_order_keeps_the_earlier_one():
    assert [(earlier | RECORDING).order for earlier in (PLAIN, NO_GRAD, FORWARD_ONLY)] == [1, 0, None]


def test_contexts_add_up_in_order():
    both = under(contextlib.nullcontext) | under(contextlib.ExitStack)
    assert both.contexts == (contextlib.nullcontext, contextlib.ExitStack)
