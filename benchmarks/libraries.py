"""Entries for tiny modules of transformers, kornia, entmax and x-transformers, to measure false alarms.

gradspec run benchmarks/libraries.py --device cpu
"""

import entmax
import kornia
import torch
import transformers
import x_transformers.x_transformers as xt
from transformers.models.bert import modeling_bert as bert
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5 import modeling_t5 as t5

from gradspec import FunctionInput, ModuleInfo, rand, randint, randn

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = {**SIZES, "vocab_size": 11, "use_cache": False}
STATES, TOKENS, IMAGE = randn(2, 3, 8), randint(2, 4, low=1, high=11), rand(2, 3, 6, 6, low=0.1, high=0.9)
T5 = transformers.T5Config(d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, vocab_size=11, use_cache=False)


def entry(module_cls, init, *inputs, **options):
    return ModuleInfo(module_cls, init=init, inputs=inputs, dtypes="float32", **options)


def random(module_cls, init, *inputs):
    return entry(module_cls, init, *inputs, train_and_eval_differ=True)


entries = [
    entry(llama.LlamaRMSNorm, 8, STATES),
    entry(llama.LlamaMLP, (transformers.LlamaConfig(**TEXT),), STATES),
    entry(transformers.LlamaModel, (transformers.LlamaConfig(**TEXT, attn_implementation="eager"),), TOKENS),
    entry(gemma.GemmaRMSNorm, 8, STATES),
    entry(t5.T5LayerNorm, 8, STATES),
    random(transformers.T5EncoderModel, (T5,), TOKENS),
    random(transformers.BertModel, (transformers.BertConfig(**TEXT, max_position_embeddings=8),), TOKENS),
    random(bert.BertLayer, (transformers.BertConfig(**TEXT, attn_implementation="sdpa"),), STATES),
    random(gpt2.GPT2Block, (transformers.GPT2Config(n_embd=8, n_head=2, attn_implementation="eager"),), STATES),
    entry(transformers.ViTModel, (transformers.ViTConfig(**SIZES, image_size=6, patch_size=3),), IMAGE),
    entry(kornia.filters.GaussianBlur2d, ((3, 3), (1.0, 1.0)), IMAGE),
    entry(kornia.filters.Sobel, (), IMAGE),
    entry(kornia.filters.MedianBlur, ((3, 3),), IMAGE),
    entry(kornia.color.RgbToHsv, (), IMAGE),
    entry(kornia.color.RgbToLab, (), IMAGE),
    entry(kornia.losses.SSIMLoss, 3, IMAGE, rand(2, 3, 6, 6)),
    entry(kornia.losses.FocalLoss, FunctionInput(0.5, reduction="mean"), randn(2, 3, 4, 4), randint(2, 4, 4, high=3)),
    entry(kornia.losses.TotalVariation, (), IMAGE),
    entry(kornia.geometry.SpatialSoftArgmax2d, (), randn(1, 2, 4, 5)),
    entry(kornia.geometry.Rotate, (torch.tensor([20.0, 50.0]),), IMAGE),
    entry(entmax.Sparsemax, (), randn(3, 6)),
    entry(entmax.Entmax15, (), randn(3, 6)),
    entry(entmax.EntmaxBisect, (), randn(3, 6)),
    entry(entmax.SparsemaxLoss, (), randn(3, 6), randint(3, high=6)),
    entry(entmax.Entmax15Loss, FunctionInput(k=3), randn(3, 6), randint(3, high=6)),
    entry(xt.RMSNorm, 8, STATES),
    entry(xt.FeedForward, FunctionInput(8, glu=True, zero_init_output=True), STATES),
    entry(xt.Attention, FunctionInput(8, dim_head=4, heads=2), STATES),
    entry(xt.Decoder, FunctionInput(dim=8, depth=1, heads=2, attn_dim_head=4, alibi_pos_bias=True), STATES),
]
