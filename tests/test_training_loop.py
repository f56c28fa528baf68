import torch
from helpers import WRONG_OUTPUT, WRONG_X_GRADIENT, Apply, fails, passes
from torch import nn

from gradspec import randn


def test_state_on_the_class_fails_when_called_twice():
    class Shared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Shared.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * Shared.slope

    passes(Apply, "grad", init=Shared.apply)
    fails(Apply, "training_loop", "two calls before one backward", init=Shared.apply, kind="wrong_gradient")


def test_an_unguarded_output_fails_when_written_to():
    class Unguarded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            ctx.y = y.detach()
            return y

        @staticmethod
        def backward(ctx, g):
            return g * ctx.y

    fails(Apply, "training_loop", "written to in place", init=Unguarded.apply, **WRONG_X_GRADIENT)
    passes(Apply, "training_loop", init=torch.exp)


class Caches(nn.Linear):
    cached = None

    def forward(self, x):
        if not self.training and self.cached is None:
            self.cached = self.weight.detach().clone()
        return x @ (self.weight if self.training else self.cached).T + self.bias


class ClearsItsCache(Caches):
    def train(self, mode=True):
        self.cached = None
        return super().train(mode)


def test_a_cache_must_not_outlive_a_step():
    fails(Caches, "training_loop", init=(5, 2), **WRONG_OUTPUT)
    passes(ClearsItsCache, "training_loop", init=(5, 2))


def test_eval_must_not_remember_another_sample():
    class SizedOnce(nn.Module):
        scale = None

        def forward(self, x):
            self.scale = self.scale or len(x)
            return x / self.scale

    fails(SizedOnce, "training_loop", "after a call on another sample", batch_dim=0, **WRONG_OUTPUT)


def test_old_graphs_must_be_freed():
    class Logs(nn.Linear):
        history = ()
        kept = slice(None)

        def forward(self, x):
            hidden = super().forward(x)
            self.history = (*self.history, hidden.mean())[self.kept]
            return hidden.tanh()

    class LogsTheLast(Logs):
        kept = slice(-1, None)

    fails(Logs, "training_loop", "history", init=(5, 2), kind="broken_contract")
    passes(LogsTheLast, "training_loop", init=(5, 2))


def zeroed(*layers):
    for layer in layers:
        nn.init.zeros_(layer.weight)
    return layers


def test_every_parameter_must_get_a_gradient_from_the_initial_weights():
    def stuck():
        return nn.Sequential(*zeroed(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)))

    def slow_to_start():
        return nn.Sequential(nn.Linear(5, 5), *zeroed(*(nn.Linear(5, 5) for _ in range(5))))

    fails(
        stuck,
        "training_loop",
        "reaches 0.weight, 1.weight",
        kind="missing_gradient",
        tensor="gradient of parameter '0.weight'",
    )
    passes(slow_to_start, "training_loop")


def test_state_and_noise_are_no_fault():
    def network():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)), nn.BatchNorm1d(5), nn.Dropout())

    passes(network, "training_loop", inputs=randn(6, 5), batch_dim=0, train_and_eval_differ=True)
