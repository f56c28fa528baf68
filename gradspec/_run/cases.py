"""Expands a test into its cases, one for each sample."""

from __future__ import annotations

from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._run.plan import Test
from gradspec._run.samples import samples_of
from gradspec._spec.rules import Address
from gradspec._spec.samples import gets_check

#: The name of the one case that stands for a test whose samples could not be made.
ALL_SAMPLES = "*"


@attrs.frozen(eq=False)
class PlannedCase:
    """One test on one sample, before it runs."""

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
    """Return the test's samples by name. Each value of `draw` gives other random values."""
    wants_errors = test.check.samples == "errors" and test.entry.module_error_inputs_func is not None
    return samples_of(test.entry, test.dtype, test.training, seed, draw, wants_errors)


def cases_of(test: Test, seed: int) -> list[PlannedCase]:
    """Return the cases of a test. There are none if its check is left out for every sample."""
    try:
        samples = samples_for(test, seed)
    except UsageError:  # The case that stands for all samples reports the error.
        samples = {}
    names = [name for name, sample in samples.items() if gets_check(sample, test.check.name)]
    if samples and not names:
        return []
    return cases_named(test, names)


def cases_named(test: Test, names: list[str]) -> list[PlannedCase]:
    """Return the cases for these sample names. Without any name, one case stands for all samples."""
    if test.variants:
        names = [f"{name}:{variant}" for name in names for variant in test.variants]
    return [PlannedCase(test, name) for name in names or [ALL_SAMPLES]]
