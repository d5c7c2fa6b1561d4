"""Real architectures at the sizes that people train on a GPU, with random weights and data.

``MODELS[name](device)`` returns a `Workload`. ``tiny=True`` keeps the depth and shrinks everything else, so that the
same graph runs on a CPU in milliseconds: what is then left to measure is the time spent in Python.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn


class Workload(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor
    autocast: bool = True  #: bfloat16, on a GPU only

    def loss(self, reduction="sum"):
        """Cross-entropy as Hugging Face computes it: in float32, over flattened positions."""
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast and self.x.is_cuda):
            logits = self.model(self.x).logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, -2), self.y.flatten(), reduction=reduction)

    def sample_losses(self):
        return self.loss("none").view(len(self.x), -1).sum(1)

    def resized(self, size):
        """The same model on sequences of that length, or on that many images."""
        axis = 0 if self.x.is_floating_point() else 1
        index = torch.arange(size, device=self.x.device) % self.x.shape[axis]
        y = self.y.index_select(axis, index) if axis < self.y.dim() else self.y
        return self._replace(x=self.x.index_select(axis, index), y=y)


def _text(model, batch, length, device, labels=None, **options):
    vocab = model.config.vocab_size
    y = torch.randint(labels, (batch,)) if labels else torch.randint(vocab, (batch, length))
    return Workload(model.to(device).eval(), torch.randint(vocab, (batch, length)).to(device), y.to(device), **options)


def _images(model, batch, size, device):
    x, y = torch.randn(batch, 3, size, size), torch.randint(model.config.num_labels, (batch,))
    return Workload(model.to(device).eval(), x.to(device), y.to(device))


def gpt2(device, tiny=False, tiny_positions=8):
    """GPT-2, 124M parameters, 16 x 1024 tokens."""
    sizes = {"n_embd": 32, "n_head": 2, "vocab_size": 64, "n_positions": tiny_positions}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **(sizes if tiny else {})))
    return _text(model, *((4, 8) if tiny else (16, 1024)), device)


_TINY_ENCODER = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}


def bert(device, tiny=False):
    """BERT-base with a two-class head, 64 x 128 tokens."""
    sizes = _TINY_ENCODER | {"vocab_size": 64} if tiny else {}
    with torch.device(device):
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return _text(model, *((4, 8) if tiny else (64, 128)), device, labels=2)


def llama(device, tiny=False):
    """Llama 3.2, 1.2B parameters held in bfloat16, 8 x 1024 tokens."""
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
    sizes = dict(zip(names, (32, 64, 4, 2, 64) if tiny else (2048, 8192, 32, 8, 128256)))
    config = transformers.LlamaConfig(num_hidden_layers=16, tie_word_embeddings=True, use_cache=False, **sizes)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config)
    return _text(model if tiny else model.bfloat16(), *((4, 8) if tiny else (8, 1024)), device, autocast=False)


class Adapter(nn.Module):
    """A LoRA adapter on a frozen layer."""

    def __init__(self, base, rank):
        super().__init__()
        like = {"device": base.weight.device, "dtype": base.weight.dtype, "bias": False}
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, **like), nn.Linear(rank, base.out_features, **like)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


def lora(device, tiny=False):
    """`llama`, frozen, with adapters of rank 16 on every projection."""
    workload = llama(device, tiny)
    workload.model.requires_grad_(False)
    for name, layer in list(workload.model.named_modules()):
        if name.endswith("_proj"):
            workload.model.set_submodule(name, Adapter(layer, 2 if tiny else 16))
    return workload


def vit(device, tiny=False):
    """ViT-B/16, 64 images of 224 x 224."""
    sizes = _TINY_ENCODER | {"image_size": 32} if tiny else {}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10 if tiny else 1000, **sizes))
    return _images(model, *((4, 32) if tiny else (64, 224)), device)


def resnet50(device, tiny=False):
    """ResNet-50 with its statistics fixed, 64 images of 224 x 224."""
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 16, 16]} if tiny else {}
    config = transformers.ResNetConfig(num_labels=10 if tiny else 1000, **sizes)
    workload = _images(transformers.ResNetForImageClassification(config), *((4, 32) if tiny else (64, 224)), device)
    if not workload.x.is_meta:
        with torch.no_grad():  # statistics that fit the data, or the activations of random weights explode
            for _ in range(30):
                workload.model.train()(workload.x[:16])
    workload.model.eval()
    return workload


MODELS = {model.__name__: model for model in (gpt2, bert, llama, lora, vit, resnet50)}
