"""A case: one test on one sample."""

from __future__ import annotations

from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._run.plan import Test
from gradspec._run.samples import samples_of
from gradspec._spec.rules import Address

#: The name of the one case that stands for a test whose samples could not be made.
ALL_SAMPLES = "*"


@attrs.frozen(eq=False)
class PlannedCase:
    test: Test
    #: The sample's name, and after a colon the variant if the check has any.
    sample: str

    @property
    def id(self) -> str:
        return f"{self.test.name}[{self.sample}]"

    @property
    def address(self) -> Address:
        for variant in self.test.variants:
            if self.sample.endswith(f":{variant}"):
                return self.test.address(self.sample.removesuffix(f":{variant}"), variant)
        return self.test.address(self.sample)


def samples_for(test: Test, seed: int, draw: int = 0) -> dict[str, Any]:
    wants_errors = test.check.samples == "errors" and test.entry.module_error_inputs_func is not None
    return samples_of(test.entry, test.dtype, test.training, seed, draw, wants_errors)


def cases_of(test: Test, seed: int) -> list[PlannedCase]:
    try:
        names = list(samples_for(test, seed))
    except UsageError:  # The one case reports it.
        names = []
    return cases_named(test, names)


def cases_named(test: Test, names: list[str]) -> list[PlannedCase]:
    if test.variants:
        names = [f"{name}:{variant}" for name in names for variant in test.variants]
    return [PlannedCase(test, name) for name in names or [ALL_SAMPLES]]
