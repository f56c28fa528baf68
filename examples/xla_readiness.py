"""Is a network ready for a TPU? `gradspec run examples/xla_readiness.py --device xla`.

`bounded_shapes` feeds it a number of rows that depends on data. It shows that the results equal the
CPU's, that nothing is compiled again when the number changes, and that backward and an optimizer step work.
"""

from torch import nn

from gradspec import ModuleInfo, rand, randn


class Classifier(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Sigmoid())
        self.loss = nn.BCELoss()

    def forward(self, x, target):
        return self.loss(self.layers(x), target)


entry = ModuleInfo(
    Classifier,
    init=(3, 5),
    inputs=(randn(4, 3), rand(4, 1, requires_grad=False)),
    dtypes="float32",
    batch_dim=0,
    supports_bounded_shapes=True,
    allow_cpu_fallback=False,
)
