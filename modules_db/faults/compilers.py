"""Faults of TorchScript, AOTAutograd, dynamo and Inductor."""

from modules_db.faults._kit import BATCH_NORMS, fails, fault, nn

FAULTS = [
    fault(
        "a script drops the renormalisation that max_norm asks for",
        "embedding_renorm_",
        fails("jit_script jit_autodiff", nn("Embedding", "EmbeddingBag"), "output differs", sample="max_norm"),
    ),
    fault(
        "a trace freezes the count of batches that momentum=None divides by",
        "batch_norm",
        fails("jit_trace", BATCH_NORMS, "running_mean", sample="cumulative", mode="train"),
        fails("jit_autodiff", nn("SyncBatchNorm"), "running_mean", sample="cumulative", mode="train"),
    ),
    fault(
        "a trace differentiates the clamp that GaussianNLLLoss makes under no_grad",
        "gaussian_nll_loss",
        fails("jit_trace", nn("GaussianNLLLoss"), "'var' differs", sample="clamped"),
        # There it does not script, so jit_autodiff takes a trace.
        fails("jit_autodiff", nn("GaussianNLLLoss"), "'var' differs", sample="clamped", torch=">=2.13"),
    ),
    fault(
        "TorchScript's symbolic derivatives lack the conjugate for complex numbers",
        "linear, sigmoid, tanh",
        fails("jit_autodiff", nn("Linear", "Sigmoid", "Tanh"), "gradient of", dtype="complex64"),
        report="pytorch/pytorch#154324",
    ),
    fault(
        "the backward of a traced complex convolution raises from the second call",
        "_convolution",
        fails("jit_trace", nn("Conv*d", "ConvTranspose*d"), "isFloatingType", dtype="complex64"),
    ),
    fault(
        "the decomposition of multilabel_margin_loss is wrong",
        "multilabel_margin_loss_forward",
        fails(
            "compile aot_autograd inductor onnx aot_inductor",
            nn("MultiLabelMarginLoss"),
            "output differs",
            torch="<2.14",
        ),
        fails(
            "dynamic_shapes",
            nn("MultiLabelMarginLoss"),
            "output differs",
            sample=("default", "options_none"),
            torch="<2.14",
        ),
        fails("device_parity", nn("MultiLabelMarginLoss"), "openxla", sample="default", device="xla", torch="==2.9.*"),
        report="pytorch/pytorch#185464",
    ),
    fault(
        "the decomposition of recurrent layers leaves out the dropout between layers",
        "rnn_tanh, gru, lstm",
        fails("aot_autograd", nn("RNN", "GRU", "LSTM"), "differs", sample="dropout_no_batch", mode="train"),
    ),
    fault(
        "the decomposition of LSTM gives the final state an extra axis",
        "lstm",
        fails("aot_autograd", nn("LSTM"), "differs in shape", sample="stacked", torch="==2.9.*"),
        fails("aot_autograd", nn("LSTM"), "differs in shape", sample="dropout_no_batch", mode="eval", torch="==2.9.*"),
        fails("aot_inductor", nn("LSTM"), "differs in shape", sample="stacked", mode="eval", torch="==2.9.*"),
        report="pytorch/pytorch#151200",
    ),
    fault(
        "binary_cross_entropy with weights cannot be compiled for a symbolic batch size",
        "binary_cross_entropy",
        fails("dynamic_shapes", nn("BCELoss"), "fake tensors", sample="options_none", torch="==2.9.*"),
        report="pytorch/pytorch#180583",
    ),
    fault(
        "cross_entropy with probabilities as targets is compiled again for each batch size",
        "cross_entropy_loss",
        fails("dynamic_shapes", nn("CrossEntropyLoss"), "compiled again", sample="probabilities", torch="==2.9.*"),
    ),
    fault(
        "fractional max pooling is compiled again for each batch size",
        "fractional_max_pool2d, fractional_max_pool3d",
        fails("dynamic_shapes", nn("FractionalMaxPool2d", "FractionalMaxPool3d"), "compiled again", sample="default"),
    ),
    fault(
        "the chunked loss is compiled again for each batch size",
        "linear_cross_entropy",
        fails("dynamic_shapes", nn("LinearCrossEntropyLoss"), "compiled again", sample="chunked", torch=">=2.13"),
    ),
    fault(
        "with ceil_mode, Inductor's gradient of average pooling divides the last window by the whole kernel",
        "avg_pool2d_backward",
        fails("inductor", nn("AvgPool1d", "AvgPool2d"), "avg_pool2d_backward", sample=("ceil_mode", "padded")),
        report="pytorch/pytorch#198119",
    ),
    fault(
        "with ceil_mode, Inductor's gradient of average pooling is wrong in three dimensions too",
        "avg_pool3d_backward",
        fails("inductor", nn("AvgPool3d"), "avg_pool3d_backward", sample=("ceil_mode", "padded")),
    ),
    fault(
        "Inductor hits an assertion while it fuses layer_norm's backward for a transposed cotangent",
        "native_layer_norm_backward",
        fails(
            "inductor",
            nn("TransformerEncoderLayer", "TransformerDecoderLayer"),
            "InductorError: AssertionError",
            sample="gelu",
            torch="==2.9.*",
        ),
        report="pytorch/pytorch#180980",
    ),
]
