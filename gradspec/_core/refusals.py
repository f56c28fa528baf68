"""Tells an exception that means "not supported" from one that is a bug."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gradspec._core.errors import CheckFailed, Exceptions, Unsupported, causes, must_work, summarize
from gradspec._core.user_code import is_users_file, users_frames

ANY_EXCEPTION: Exceptions = (Exception,)
#: The functions of torch that call a user's rule for forward mode or vmap, and check what it returns.
_RULE_CALLERS = {"apply_jvp", "custom_function_call_vmap_helper", "wrapped_func"}
_MALFORMED_TANGENT = re.compile(
    r"invalid number of forward gradients|the jvp function must|jvp is expected|gradient that has a different size"
)
_TORCH_DECLINES = re.compile(
    r"Batching rule not implemented|^vmap: |does not have vmap support|must override the setup_context|"
    r"doesn't have storage|not (yet )?supported"
)


def is_raised_aloud(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the user's code raised it, and no operation did."""
    frames = traceback.extract_tb(error.__traceback__)
    return (
        bool(frames) and is_users_file(frames[-1].filename) and (frames[-1].line or "").startswith(("raise", "assert"))
    )


def _is_broken_rule(error: BaseException) -> bool:
    """Whether the exception comes from a bug in a user's `jvp` or `vmap` rule."""
    if _MALFORMED_TANGENT.search(str(error)):
        return True
    if isinstance(error, NotImplementedError) or is_raised_aloud(error) or _TORCH_DECLINES.search(str(error)):
        return False
    passed = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_under_caller = any(code.co_name in _RULE_CALLERS and not is_users_file(code.co_filename) for code in passed)
    is_in_rule = any(frame.name in ("jvp", "vmap") for frame in users_frames(error))
    return is_under_caller or is_in_rule


def _is_mistake(error: BaseException) -> bool:
    """Whether the exception is a slip in the user's code, and so cannot mean "not supported"."""
    return bool(users_frames(error)) if isinstance(error, NameError) else _is_broken_rule(error)


@contextmanager
def may_decline(action: str, refusals: Exceptions = ANY_EXCEPTION) -> Iterator[None]:
    """Makes the case unsupported for an exception of these types inside. Any other, or a wrong value, fails it."""
    try:
        with must_work(action):
            yield
    except CheckFailed as failure:
        cause = failure.__cause__
        if cause is None or any(map(_is_mistake, causes(cause))):
            raise
        if not any(isinstance(error, refusals) for error in causes(cause)):
            raise
        raise Unsupported(f"{action} declined: {summarize(cause)}") from cause
