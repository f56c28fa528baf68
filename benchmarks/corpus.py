"""The kernel checks on a public corpus of right and wrong kernels, under Triton's interpreter.

git clone https://github.com/sarkar-dipankar/gpuemu-corpus && python corpus.py gpuemu-corpus [--seed N] [NAME ...]
"""

import argparse
import importlib.util
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F

import gradspec

os.environ["TRITON_INTERPRET"] = "1"

#: Powers of two, as in a benchmark's own test. No axis is declared, so `twin` has to find the sizes that matter.
SIZES = {"B": 2, "S": 2, "H": 256, "M": 8, "N": 16, "K": 16, "D": 16}
#: The corpus's references are NumPy scripts that always compute in float64. These are the same formulas in torch.
TWINS = {
    "attention": lambda q, k, v: (q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v,
    "elu": F.elu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "l2norm": lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-12).rsqrt(),
    "layernorm": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-5),
    "leaky_relu": F.leaky_relu,
    "matmul": torch.matmul,
    "relu": torch.relu,
    "rmsnorm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "tanh": torch.tanh,
}


def load_for_cpu(path, folder):
    """The kernel as it is, with a launcher that does not ask for a GPU. Triton reads its source from a file."""
    source = path.read_text().replace("torch.cuda.is_available()", "True").replace('device="cuda"', 'device="cpu"')
    copy = folder / f"{path.parent.name}.py"
    copy.write_text(source)
    spec = importlib.util.spec_from_file_location(copy.stem, copy)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.run


def entry_for(meta, run):
    def kernel(*tensors):
        return torch.from_numpy(run(dict(zip(meta["input_names"], map(torch.Tensor.numpy, tensors), strict=True))))

    shapes = [[SIZES[dim] for dim in each["dims"]] for each in meta["op_schema"]["inputs"]]
    return gradspec.FunctionInfo(
        kernel,
        name=meta["name"],
        inputs=tuple(gradspec.randn(*shape) for shape in shapes),
        twin=TWINS[Path(meta["reference"]).parent.name.removesuffix("_triton")],
        dtypes=meta["dtypes"],
        differentiable=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    data = options.checkout / "gpuemu_corpus/data"
    metas = [json.loads(path.read_text()) for path in sorted(data.glob("*/meta.json"))]
    if not (metas := [meta for meta in metas if meta["name"] in options.names or not options.names]):
        parser.error(f"found no such kernel in {data}")
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for meta in metas:
            entry = entry_for(meta, load_for_cpu(data / meta["kernel"], Path(folder)))
            report = gradspec.run(entry, checks="kernels", devices="cpu", seed=options.seed)
            statuses = {each.status for each in report.results} - {"skipped"}
            verdict = "failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "undecided"
            counts["seeded" if meta["name"].endswith("_buggy") else "correct", verdict] += 1
            print(f"{meta['name']}: {verdict}", flush=True)
            for result in report.results:
                if result.status not in ("passed", "skipped"):
                    print(f"    {result.check} in {result.dtype}: {result.message.splitlines()[0]}")
    for label in ("seeded", "correct"):
        print(f"{label}: " + ", ".join(f"{counts[label, each]} {each}" for each in ("failed", "passed", "undecided")))


if __name__ == "__main__":
    main()
