"""The tolerance policy: every number that separates a bug from rounding, with its reason.

Unless it says otherwise, a bound is a share of the scale of the tensor that it applies to.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from gradspec._core.dtypes import epsilon, is_double, is_half, is_inexact
from gradspec._core.tensors import largest

# Two runs of one computation

#: In float64. Far above rounding, and far below the effect of any wrong formula.
DOUBLE_BOUND = 1e-9
#: In float32, in eps: what another order of a sum of a few thousand terms can cost.
SINGLE_BOUND_IN_EPS = 64
#: In half precision, in eps. Kernels accumulate in float32, so only the last rounding or two can differ.
HALF_BOUND_IN_EPS = 2
#: Terms that cancel leave their rounding behind: a gradient may be off by this many eps of the largest one.
CANCELLATION_IN_EPS = 2
#: Another algorithm, such as a batched kernel or forward mode, may take a float32 step or a seven-digit constant.
OTHER_ALGORITHM_BOUND = 1e-6
#: What is this many eps of the largest result, or less, may be nothing but rounding.
RESIDUE_IN_EPS = 1e3
#: In half precision, 1,000 eps would be the whole tensor.
LARGEST_RESIDUE = 1e-3
#: Gradients whose norms of difference are this share apart are the same, and need no look at their elements.
SAME_NORM = 1e-13
#: Below this, a whole result is the float64 rounding of terms of ordinary size.
ABSOLUTE_RESIDUE = 1e-14
#: Masks are filled with -1e4 or less. Such elements do not count for a tensor's scale.
MASK_MAGNITUDE = 9e3
#: The lowest float absorbs whatever is added to it, as infinity does.
AS_GOOD_AS_INFINITE = 1e30


class RoundingProbe(NamedTuple):
    """Reruns with inputs and weights perturbed by `size_in_eps`. `factor` times the movement is allowed."""

    size_in_eps: float
    runs: int
    factor: float
    #: Each gradient inside backward is perturbed too, as rounding to nearest does. Nothing else moves a gradient whose
    #: terms cancel at every point, as that of a bias before a normalisation does.
    backward_in_eps: float = 0.5


#: The first measures the conditioning. The second finds the kinks that lie within rounding of the sample.
ROUNDING_PROBES = (RoundingProbe(1, 4, 4.0), RoundingProbe(4, 12, 1.5))
#: Noise on the results of one narrow dtype inside a step, to find the tensors that depend on that dtype. Two eps
#: change nearly every element, even after the result is rounded again.
NARROWING_PROBE = RoundingProbe(2, 4, 4.0)
#: A tensor that this noise moves by this share of the noise, or more, is held to the narrow dtype. One that it moves
#: less is allowed only the measured movement.
FULL_REACH_OF_NARROWING = 0.05
#: Noise on every intermediate result, for a tensor whose true value is zero. Its error is a single random number, as
#: each of these runs is, so the factor is wide.
INTERMEDIATE_PROBE = RoundingProbe(1, 8, 8.0)
#: A true value counts as zero if it is this many roundings of its own terms, or of float32 beside inputs of size one.
ZERO_IN_EPS = 16
#: In full precision, an input of more elements than this gets a third probe. See `long_sums`.
SHORT_SUM = 4096
#: A gradient whose terms cancel is then all rounding below this many times that probe's noise, of the largest one.
RESIDUE_OF_LONG_SUMS = 30
#: In full precision, a tensor that rounding alone moves by this share is not judged by a comparison.
LOOSEST_ALLOWANCE = 0.2
#: A gradient that vanishes under autocast is lost if it was this share of the largest one.
NOTICEABLE_GRADIENT = 0.01

# A kernel against its twin

#: A kernel's error may be this many times the twin's own. Correct kernels reach 1.1, and a sum kept in bfloat16 4.8.
TWIN_FACTOR = 3
#: The twin may be exact by luck, so this many eps of the truth are added to its error: one rounding of the result,
TWIN_FLOOR_IN_HALF = 1
#: or, in full precision, a plain sequential sum of a few thousand terms where the twin sums in blocks.
TWIN_FLOOR_IN_FULL = 8
#: The error of a longer sum grows with the root of its length, by this many eps.
TWIN_FLOOR_FOR_LONG_SUMS = 0.25
#: A result that shrinks with its inputs may keep one float32 rounding of the sample's, up to this share of its peak.
TWIN_MOST_CANCELLED = 0.01
#: Away from the sample, where the twin has lost half of its digits, a kernel may exceed its tolerance by this factor.
#: The errors of two correct algorithms are then far less alike.
TWIN_ILL_CONDITIONED_FACTOR = 30
#: Before a kernel fails, the truth is perturbed by one rounding this many times, to measure its conditioning,
TWIN_CONDITIONING = RoundingProbe(0.5, 4, 1.0)
#: and by more in both directions, to find the kinks that rounding can cross.
TWIN_KINKS = RoundingProbe(4, 8, 1.0)

# Finite differences

#: A slope this close to backward's is no coincidence, and needs no closer look.
SCREENING_BOUND = 1e-7
#: A pass must bound the error below this share of the slope, so that 2 in 10,000 cannot slip through.
USEFUL_BOUND = 5e-5
#: The same in float32, whose differences resolve three or four digits. In half precision they resolve none.
USEFUL_BOUND_IN_SINGLE = 5e-3
#: A failure needs a gap of this many estimated errors.
SIGNIFICANCE = 10
#: A pass counts this many estimated errors on top of the gap.
CONFIDENCE = 3
#: Below this, a gap is a constant typed with seven digits or a float32 step inside backward.
NEGLIGIBLE_GAP = 1e-5
#: Outputs that move by this many eps, or less, may be standing still.
STANDSTILL_IN_EPS = 1e4
#: A backward such as `1 - y * y` keeps the rounding of its output, which finite differences then magnify.
SATURATION_RESIDUE = 1e-9
#: An output that is this much smaller than another is rounding, and gets no weight to make up for that.
RESIDUE_OUTPUT = 1e-11
#: Residue is not linear in the cotangent. A true gradient scales with it to within this share.
LINEARITY_BOUND = 0.01
#: At a stationary point, this share of the slopes nearby stands in for the slope.
STATIONARY_SHARE = 1e-4
#: A branch for a special value that is narrower than this is held to the slope around it.
NARROWEST_FEATURE = 3e-6
#: An element this much smaller than its tensor may have features at its own scale.
TINY_ELEMENT = 1e-4

# Kinks

#: One-sided slopes that differ by this many estimated errors show a kink.
KINK_SIGNIFICANCE = 30
#: At a kink, their difference keeps this share of its size from one step to the next. Curvature keeps 1/3.7.
KINK_PERSISTENCE = 0.7
#: One-sided slopes that agree to this share are those of a smooth function.
SMOOTHNESS_BOUND = 1e-3
#: The same for a single output element, which no other element can hide.
ELEMENT_SMOOTHNESS_BOUND = 1e-4
#: The rounding of a single output element, in eps.
ELEMENT_ROUNDING_IN_EPS = 100
#: Slopes that fail to add up over directions by this share of the gap show a tie.
TIE_SHARE = 0.03
#: A subgradient may lie outside the one-sided slopes by this share of the steeper one.
SUBGRADIENT_MARGIN = 0.4
#: Where several kinks feed one element, mixed choices of side can add up to this multiple of either slope.
MIXED_SUBGRADIENT_FACTOR = 3
#: Tied elements share one gradient. A sum that is too large by this share means that they do not.
TIE_SUM_BOUND = 0.05
#: A slope that grows by this factor over two steps belongs to a jump or a vertical tangent.
BLOW_UP_FACTOR = 1.5


@attrs.frozen
class Tolerance:
    """Allows `atol + rtol * |expected|` for each element."""

    atol: float = 0.0
    rtol: float = 0.0

    def widened(self, other: Tolerance | None) -> Tolerance:
        """Returns the larger `atol` and the larger `rtol` of the two."""
        return self if other is None else Tolerance(max(self.atol, other.atol), max(self.rtol, other.rtol))


def relative_bound(dtype: torch.dtype) -> float:
    """Returns how far two correct runs may be apart in this dtype."""
    if is_half(dtype):
        return HALF_BOUND_IN_EPS * epsilon(dtype)
    if is_double(dtype):
        return DOUBLE_BOUND
    return SINGLE_BOUND_IN_EPS * epsilon(dtype)


def twin_floor(dtype: torch.dtype, terms: float = 1) -> float:
    """Returns the relative error that is added to the twin's own, for a result that sums this many terms."""
    if is_double(dtype):
        return DOUBLE_BOUND / TWIN_FACTOR
    if is_half(dtype):
        return epsilon(dtype) * TWIN_FLOOR_IN_HALF
    return epsilon(dtype) * max(TWIN_FLOOR_IN_FULL, math.sqrt(terms) * TWIN_FLOOR_FOR_LONG_SUMS)


def ill_conditioned(dtype: torch.dtype) -> float:
    """Returns the relative error from which a result has lost half of its digits."""
    return math.sqrt(epsilon(dtype))


def useful_bound(eps: float) -> float:
    """Returns the share of a slope that finite differences must resolve, in a dtype with this eps."""
    return USEFUL_BOUND_IN_SINGLE if eps == epsilon(torch.float32) else USEFUL_BOUND


def residue_bound(dtype: torch.dtype) -> float:
    """Returns the share of the largest result below which another may be nothing but rounding."""
    return max(min(RESIDUE_IN_EPS * epsilon(dtype), LARGEST_RESIDUE), CANCELLATION_IN_EPS * epsilon(dtype))


def scale_of(tensor: Tensor) -> float:
    """Returns the largest magnitude, leaving out mask values such as -1e9, which would excuse any error."""
    top = largest(tensor)
    if top < MASK_MAGNITUDE or tensor.is_complex():
        return top
    return largest(tensor.where(tensor > -top / 2, 0)) or top


def largest_scale(tensors: Iterable[Tensor | None]) -> float:
    """Returns the largest `scale_of` among the tensors, or zero if there are none."""
    return max((scale_of(tensor) for tensor in tensors if tensor is not None), default=0.0)


def exact(_expected: Tensor) -> Tolerance:
    """Returns the tolerance that allows nothing."""
    return Tolerance()


def same_algorithm(expected: Tensor, dtype: torch.dtype | None = None, largest_gradient: float = 0.0) -> Tolerance:
    """Returns the tolerance for two runs of one computation in `dtype`. For a gradient, give `largest_gradient`."""
    dtype = dtype or expected.dtype
    if not is_inexact(dtype):
        return Tolerance()
    bound = relative_bound(dtype)
    cancellation = CANCELLATION_IN_EPS * epsilon(dtype) * largest_gradient
    underflow = bound * torch.finfo(dtype).tiny
    return Tolerance(bound * scale_of(expected) + cancellation + underflow, bound)


def long_sums(terms: int) -> RoundingProbe:
    """Returns the probe for sums of this many terms.

    A kernel that adds them one by one, as batch_norm's does for channels-last, is off by the root of their number.
    """
    return RoundingProbe(math.sqrt(terms) / 4, 4, 2.0, backward_in_eps=4 * math.sqrt(terms))


def other_algorithm(scale: float, dtype: torch.dtype, largest_result: float) -> Tolerance:
    """Returns the tolerance for a result of this scale, computed in two ways whose rounding has nothing in common."""
    bound = max(OTHER_ALGORITHM_BOUND, relative_bound(dtype))
    return Tolerance(bound * scale + residue_bound(dtype) * largest_result + ABSOLUTE_RESIDUE, bound)
