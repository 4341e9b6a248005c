"""Full-size models on the meta device, which has shapes and no numbers, standing in for a GPU."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from training.config import RunConfig
from training.policy import loading

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN2 = {
    "0.5B": {**dict(zip(_NAMES, (896, 4864, 24, 14, 2), strict=True)), "tie_word_embeddings": True},
    "1.5B": {**dict(zip(_NAMES, (1536, 8960, 28, 12, 2), strict=True)), "tie_word_embeddings": True},
    "7B": {**dict(zip(_NAMES, (3584, 18944, 28, 28, 4), strict=True)), "tie_word_embeddings": False},
}


def meta_policy(size="1.5B", **changes):
    """Qwen2 in bf16, with the default adapter."""
    config = AutoConfig.for_model("qwen2", **{"vocab_size": 151_936, **QWEN2[size], **changes})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return loading.for_training(loading.Policy(model, tiny.tokenizer(), "bf16"), RunConfig())


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def _efficient_attention(queries, keys, values, mask, scale):
    """As torch calls the kernel on CUDA, where it first pads a mask whose rows are not aligned."""
    length = mask.shape[-1]
    if length % 8:
        mask = functional.pad(mask, (0, -length % 8))[..., :length]
    mask = mask.expand(*queries.shape[:3], length)
    return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, mask, True, scale=scale)[0]


class Card(TorchFunctionMode):
    """Answers zeros when the host reads from the meta device, and notes whatever would make it wait for a GPU.

    With gradients on, norms and attention save what CUDA's fused kernels save.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.sent_bytes, self.attention_shapes, self.cudnn_allowed = 0, 0, set(), False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        on_card = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if on_card and name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__"):
            self.waits += 1
            return function(torch.zeros(args[0].shape, dtype=args[0].dtype))
        if function is functional.scaled_dot_product_attention:
            self.attention_shapes.add((args[0].shape, args[1].shape))
            self.cudnn_allowed |= torch.backends.cuda.cudnn_sdp_enabled()
            if on_card and len(args) == 4 and torch.is_grad_enabled():
                return _efficient_attention(*args, **kwargs)
        if on_card and name == "rms_norm" and torch.is_grad_enabled():
            return _FusedNorm.apply(args[0])
        result = function(*args, **kwargs)
        if name in ("to", "tensor", "new_tensor") and result.is_meta and not (name == "to" and on_card):
            self.sent_bytes += result.nbytes
            self.waits += not kwargs.get("non_blocking")
        if on_card and name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.waits += any(isinstance(index, list) for index in indices)
        return result


class Operations(TorchDispatchMode):
    """Counts tensor operations, views included. Under `inference_mode` a norm or attention is one, as on CUDA."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def saved_for_backward(model):
    """The bytes of each block of memory, other than the model's weights, that autograd saves inside this block."""
    weights = {parameter.untyped_storage()._cdata for parameter in model.parameters()}
    sizes, alive = {}, []

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            alive.append(storage)  # So that no later block gets its address.
            sizes[storage._cdata] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
