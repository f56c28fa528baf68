"""Ranges in place of sizes and options. From them alone, `gradspec explore` finds a bug in each of two backends:

gradspec explore examples/ranges.py -k AvgPool2d --check inductor --device cpu
gradspec explore examples/ranges.py -k Upsample --check device_parity --device xla
"""

from torch import nn

from gradspec import FunctionInput, ModuleInfo, between, one_of, randn

side = between(2, 8, name="side")

entries = [
    ModuleInfo(
        nn.AvgPool2d,
        init=FunctionInput(between(1, 4), stride=between(1, 3), ceil_mode=one_of(False, True)),
        inputs=randn(1, between(1, 2), side, side),
        dtypes="float32",
    ),
    ModuleInfo(
        nn.Upsample,
        init=FunctionInput(scale_factor=one_of(1.0, 2.0, 1.5), mode=one_of("nearest", "bilinear")),
        inputs=randn(1, 1, between(1, 6), between(1, 6)),
        dtypes="float32",
    ),
]
