"""The cost of `check_module` on models of real size: python size.py [MODEL ...]

Time is counted in training steps of the same model, in CPU seconds on one thread. Memory is the peak beyond a step's
own, in copies of the weights. The pretrained models need transformers and timm, and are downloaded.
"""

import functools
import resource
import subprocess
import sys
import time
import warnings
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import gradspec

EAGER = ["values", "gradients", "contract", "kernels"]
CAUSAL = gradspec.Causal(dim=1)


class Decoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(16 * width, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(6))

    def forward(self, ids):
        x = self.embedding(ids)
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)
        for layer in self.layers:
            x = layer(x, src_mask=future)
        return x @ self.embedding.weight.T


def decoder(width):
    return Decoder(width), {"ids": torch.randint(16 * width, (2, 128))}, {"laws": CAUSAL}


def distilgpt2():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    inputs = {"input_ids": torch.randint(50_000, (2, 32)), "attention_mask": mask}
    return model, inputs, {"laws": [CAUSAL, gradspec.Padding("attention_mask", dim=1)]}


def resnet18():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True), {"x": torch.randn(2, 3, 224, 224)}, {}


#: The second decoder has ten times the parameters of the first.
MODELS = {
    "decoder": functools.partial(decoder, 160),
    "decoder_x10": functools.partial(decoder, 512),
    "distilgpt2": distilgpt2,
    "resnet18": resnet18,
}


def step_seconds(model, inputs):
    start = time.process_time()
    tree_leaves(model(**inputs))[0].sum().backward()
    model.zero_grad()
    return time.process_time() - start


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(name):
    gradspec.check_module(nn.Linear(2, 2), torch.randn(2, 2), checks=EAGER, devices="cpu")  # It pays for the imports.
    model, inputs, options = MODELS[name]()
    weights = sum(each.nbytes for each in model.parameters())
    step = sorted(step_seconds(model, inputs) for _ in range(5))[2]
    floor = peak_bytes()
    print(f"{name}: {weights / 4e6:.1f} million parameters, {step:.2f} s a step")
    for checks in (EAGER, ["laws"]) if options else (EAGER,):
        start = time.process_time()
        report = gradspec.check_module(
            model, (), inputs, checks=checks, devices="cpu", raise_exception=False, **options
        )
        seconds = time.process_time() - start
        statuses = Counter(str(each.status) for each in report.results)
        print(f"  {','.join(checks)}: {seconds:.0f} s, {seconds / step:.0f} steps; {dict(statuses)}")
        for result in report.results:
            if result.seconds > seconds / 10 or result.status not in ("passed", "skipped"):
                print(f"    {result.check}: {result.status}, {result.seconds / step:.0f} steps")
    print(f"  {(peak_bytes() - floor) / weights:.0f} copies, {peak_bytes() / 1e9:.1f} GB in all", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:  # A process has only one peak.
        for each in sys.argv[1:] or MODELS:
            subprocess.run([sys.executable, __file__, each], check=True)
