"""Entries for tiny modules and models of eight libraries, to measure false alarms.

gradspec run benchmarks/libraries.py --device cpu
"""

import diffusers.models.attention
import diffusers.models.normalization
import diffusers.models.resnet
import entmax
import kornia
import peft
import timm.layers
import timm.models.convnext
import timm.models.vision_transformer
import torch
import torchvision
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


def adapted(**options):
    base = torch.nn.Sequential(torch.nn.Linear(8, 6))
    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"], **options), base)


FEATURES = randn(2, 4, 5, 5)
entries = [
    entry(llama.LlamaRMSNorm, 8, STATES),
    entry(llama.LlamaMLP, (transformers.LlamaConfig(**TEXT),), STATES),
    entry(transformers.LlamaModel, (transformers.LlamaConfig(**TEXT, attn_implementation="eager"),), TOKENS),
    entry(gemma.GemmaRMSNorm, 8, STATES),
    entry(t5.T5LayerNorm, 8, STATES),
    entry(transformers.T5EncoderModel, (T5,), TOKENS),
    entry(transformers.BertModel, (transformers.BertConfig(**TEXT, max_position_embeddings=8),), TOKENS),
    entry(bert.BertLayer, (transformers.BertConfig(**TEXT, attn_implementation="sdpa"),), STATES),
    entry(gpt2.GPT2Block, (transformers.GPT2Config(n_embd=8, n_head=2, attn_implementation="eager"),), STATES),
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
    entry(timm.models.vision_transformer.Block, FunctionInput(8, 2, init_values=1e-5, drop_path=0.2), STATES),
    entry(timm.models.convnext.ConvNeXtBlock, FunctionInput(4, kernel_size=3, use_grn=True), FEATURES),
    entry(timm.layers.SqueezeExcite, FunctionInput(4, rd_channels=2), FEATURES),
    entry(timm.layers.PatchEmbed, (6, 3, 3, 8), IMAGE),
    entry(timm.layers.BlurPool2d, 4, FEATURES),
    entry(torchvision.models.resnet.BasicBlock, (4, 4), FEATURES),
    entry(torchvision.models.mobilenetv2.InvertedResidual, (4, 4, 1, 2), FEATURES),
    entry(torchvision.models.convnext.CNBlock, (4, 1e-6, 0.2), FEATURES),
    entry(torchvision.ops.FrozenBatchNorm2d, 4, FEATURES),
    entry(torchvision.models.swin_transformer.ShiftedWindowAttention, (4, [2, 2], [1, 1], 2), randn(1, 4, 4, 4)),
    entry(adapted, {"lora_dropout": 0.2}, STATES, name="peft_lora"),
    entry(adapted, {"use_rslora": True}, STATES, name="peft_rslora"),
    entry(diffusers.models.attention.BasicTransformerBlock, (8, 2, 4), STATES),
    entry(
        diffusers.models.resnet.ResnetBlock2D,
        {"in_channels": 4, "temb_channels": 3, "groups": 2},
        FEATURES,
        randn(2, 3),
    ),
    entry(diffusers.models.normalization.AdaLayerNormContinuous, (8, 3), STATES, randn(2, 3)),
    entry(diffusers.models.resnet.Upsample2D, (4, True), FEATURES),
]
