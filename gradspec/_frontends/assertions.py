"""The base class of generated tests."""

from __future__ import annotations

import itertools
from typing import Any

from gradspec._core.tolerances import Tolerance
from gradspec._frontends.compat.equality import Equality
from gradspec._frontends.compat.graph_assertions import GraphAssertions

__unittest = True  # Keeps these frames out of tracebacks.
_MOST_LINES = 4


class TestCase(GraphAssertions):
    """A base class for tests of your own, with assertions on tensors and graphs.

    In a class that `instantiate_device_type_tests` made, `device_type` is the device's name.

    Examples:
        >>> TestCase().assertEqual({"x": torch.tensor([0.1, 0.2]).sum()}, {"x": 0.3})
    """

    #: The least absolute and relative errors that `assertEqual` allows.
    precision: float = 0
    rel_tol: float = 0

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        equal_nan: bool = True,
        exact_dtype: bool = True,
        exact_device: bool = False,
        exact_layout: bool = False,
        exact_stride: bool = False,
        exact_is_coalesced: bool = False,
    ) -> None:
        """Tensors, arrays and numbers, however nested, must agree in shape and dtype, and element by element."""
        __tracebackhide__ = True
        aspects = {
            "device": exact_device,
            "layout": exact_layout,
            "stride": exact_stride,
            "is_coalesced": exact_is_coalesced,
        }
        equality = Equality(
            asked=None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0),
            at_least=Tolerance(self.precision, self.rel_tol).widened(self._tolerance),
            equal_nan=equal_nan,
            exact_dtype=exact_dtype,
            exact=[name for name, is_exact in aspects.items() if is_exact],
        )
        if text := "\n".join(itertools.islice(equality.differences(first, second), _MOST_LINES)):
            self.fail(msg(text) if callable(msg) else "\n".join(filter(None, (text, msg and str(msg)))))

    def assertNotEqual(self, first: Any, second: Any, msg: Any = None, **bounds: Any) -> None:
        """Fails where `assertEqual` passes."""
        __tracebackhide__ = True
        try:
            self.assertEqual(first, second, **bounds)
        except self.failureException:
            return
        self.fail(msg or "the two values are equal")
