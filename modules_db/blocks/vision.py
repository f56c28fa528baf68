"""Blocks for images."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import Law, Twin, randn
from modules_db.blocks._kit import block


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, width: int, patch: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(channels, width, patch, stride=patch)

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(image).flatten(2).mT


class PlainPatchEmbedding(nn.Module):
    def __init__(self, channels: int, width: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.projection = nn.Linear(channels * patch * patch, width)

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(F.unfold(image, self.patch, stride=self.patch).mT)


def flattened(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return weights | {"projection.weight": weights["projection.weight"].flatten(1)}


class ConvNeXtBlock(nn.Module):
    """A depthwise convolution, a norm and an MLP over the channels, behind a layer scale that starts tiny."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.norm = nn.LayerNorm(channels)
        self.expand = nn.Linear(channels, 2 * channels)
        self.contract = nn.Linear(2 * channels, channels)
        self.layer_scale = nn.Parameter(torch.full((channels,), 1e-6))

    def forward(self, image: Tensor) -> Tensor:
        features = self.norm(self.depthwise(image).permute(0, 2, 3, 1))
        features = self.layer_scale * self.contract(F.gelu(self.expand(features)))
        return image + features.permute(0, 3, 1, 2)

    def with_scale_folded(self) -> ConvNeXtBlock:
        with torch.no_grad():
            self.contract.weight.mul_(self.layer_scale[:, None])
            self.contract.bias.mul_(self.layer_scale)
            self.layer_scale.fill_(1)
        return self


class PlainConvNeXtBlock(ConvNeXtBlock):
    """With the channels first throughout."""

    def forward(self, image: Tensor) -> Tensor:
        def pointwise(layer: nn.Linear, x: Tensor) -> Tensor:
            return F.conv2d(x, layer.weight[..., None, None], layer.bias)

        features = self.depthwise(image)
        centred = features - features.mean(1, keepdim=True)
        features = centred / (centred.square().mean(1, keepdim=True) + self.norm.eps).sqrt()
        features = features * self.norm.weight[:, None, None] + self.norm.bias[:, None, None]
        return image + self.layer_scale[:, None, None] * pointwise(
            self.contract, F.gelu(pointwise(self.expand, features))
        )


entries = [
    block(
        PatchEmbedding,
        init=(3, 5, 2),
        inputs=randn(2, 3, 4, 6),
        twin=Twin(PlainPatchEmbedding, weights=flattened),
        # The image has two rows of three patches.
        laws=Law("a shift by a patch", lambda m, image: m(image).roll(3, 1), lambda m, image: m(image.roll(2, 2))),
    ),
    block(
        ConvNeXtBlock,
        init=6,
        inputs=randn(2, 6, 3, 4),
        twin=PlainConvNeXtBlock,
        laws=Law("folded layer scale", lambda m, image: m(image), lambda m, image: m.with_scale_folded()(image)),
    ),
]
