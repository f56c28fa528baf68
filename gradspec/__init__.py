"""Declare a torch.nn.Module once; test its gradients, compilers and devices.

The names of `_exports` load on first use, so that `gradspec --help` and the workers' machinery need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from gradspec._exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            exports = importlib.import_module("gradspec._exports")
            globals().update({each: getattr(exports, each) for each in ("__all__", *exports.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'gradspec' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
