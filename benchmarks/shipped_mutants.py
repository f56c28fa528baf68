"""Kernels as they ship. Each kind turns a right kernel into one of that kind, with its fault or without."""

import torch

FLOAT8 = torch.float8_e4m3fn


def forward_only(kernel, is_wrong):
    return lambda *inputs: kernel(*inputs).detach() * (1.1 if is_wrong else 1)


def to_float8(kernel, is_wrong):
    """The wrong one scales by the first row's peak, and clamps the others."""

    def quantised(*inputs):
        output = kernel(*inputs).detach()
        peaks = output.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        scale = (peaks[:1].expand_as(peaks) if is_wrong else peaks) / 256
        return (output / scale).clamp(-256, 256).to(FLOAT8), scale

    return quantised


def compiled(kernel, is_wrong):
    def finish(output):
        return output * (1.1 if is_wrong and torch.compiler.is_compiling() and len(output) > 64 else 1)

    torch.compiler.reset()
    finish = torch.compile(finish, backend="aot_eager")
    return lambda *inputs: finish(kernel(*inputs))


def with_path_for_inference(kernel, is_wrong):
    def dispatch(*inputs):
        output = kernel(*inputs)
        kept = len(output) // 16 * 16 if is_wrong and not torch.is_grad_enabled() else len(output)
        return torch.cat([output[:kept], torch.zeros_like(output[kept:])])

    return dispatch


def in_blocks_of_1024_rows(kernel, is_wrong):
    def blocked(*inputs):
        first, *others = kernel(*inputs).split(1024)
        return torch.cat([first, *(0 * each if is_wrong else each for each in others)])

    return blocked


def with_cache(kernel, is_wrong):
    """The wrong one knows its inputs by their identity, and the right one by their values."""
    last = {}

    def is_same(given, known):
        return given is known if is_wrong else given.dtype == known.dtype and torch.equal(given, known)

    def cached(*inputs):
        if not last or not all(map(is_same, inputs, last["inputs"])):
            last["inputs"] = inputs if is_wrong else [each.clone() for each in inputs]
            last["output"] = kernel(*inputs).detach()
        return last["output"].clone()

    return cached


def _memory(tensor, start, count):
    """What a pointer to the tensor reaches, up to the end of its storage."""
    start += tensor.storage_offset()
    stored = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((min(count, stored - start),), (1,), start)


def storing_whole_blocks(kernel, is_wrong):
    def store(*inputs):
        values = kernel(*inputs).detach()
        output = torch.empty_like(values)
        _memory(output, 0, -(-values.numel() // 100) * 100 if is_wrong else values.numel()).zero_()
        return output.copy_(values)

    return store


def loading_rows_by_offset(kernel, is_wrong):
    def load(x, *others):
        offsets = torch.arange(len(x), dtype=torch.int32 if is_wrong else torch.int64) * x.stride(0)
        rows = [_memory(x, offset, x.shape[1]) for offset in offsets.tolist()]
        return kernel(torch.stack(rows), *others).detach()

    return load


#: For each kind, how it is made, and whether it has a backward.
KINDS = {
    "forward only": (forward_only, False),
    "float8 results": (to_float8, False),
    "compiled inside": (compiled, True),
    "a path for inference": (with_path_for_inference, True),
    "blocks of 1,024 rows": (in_blocks_of_1024_rows, True),
    "a cache": (with_cache, False),
    "stores of whole blocks": (storing_whole_blocks, False),
    "offsets of rows": (loading_rows_by_offset, False),
}


def twin_for(make, plain):
    return to_float8(plain, is_wrong=False) if make is to_float8 else plain
