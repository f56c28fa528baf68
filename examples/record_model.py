"""A model to record: `gradspec record examples/record_model.py -o entries.py`, or run this file."""

import torch
from layers import AttentionPool, RMSNorm
from torch import nn

import gradspec


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 4, padding_idx=0), RMSNorm(4)
        self.pool, self.head = AttentionPool(4, dropout=0.1), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(self.pool(self.norm(self.embed(tokens)), keep=tokens != 0))


def example():
    return Tagger(), (torch.tensor([[5, 2, 9], [7, 0, 0]]),)


if __name__ == "__main__":
    report = gradspec.run(gradspec.record(*example()), checks=["values", "grad"], devices="cpu")
    print(report)
    raise SystemExit(not report.ok)
