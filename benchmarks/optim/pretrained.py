"""Fine-tuning jobs of 50 steps on pretrained models, which are downloaded. The held-out loss decides.

The models have their real size. Texts, images and batches are small, so that a CPU runs each job in minutes.
K-FAC's constants were chosen on `TUNING`.
"""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from benchmarks.optim.problems import Problem, token_loss, windows

GPT, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
DINOV2 = "facebook/dinov2-small"
Job = partial(Problem, steps=50, by_test=True, other_share=1.0)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits  # type: ignore[no-any-return]


def _source(pattern: str) -> str:
    """Files of Python's standard library, with single spaces."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    return " ".join(" ".join(file.read_text() for file in files).split())


def _tokens(name: str, text: str) -> Tensor:
    return torch.tensor(AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False).input_ids)


def _classes(model: Callable[[], nn.Module], x: Tensor, y: Tensor, batch: int, rate: float) -> Problem:
    test, train = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tensor_split([256])
    return Job(model, F.cross_entropy, (x[train], y[train]), (x[test], y[test]), batch, rate=rate)


def decoder(name: str, lora: bool = True) -> Problem:
    """A language model on 16 tokens of Python code. LoRA has rank 8, on every linear layer of the blocks."""

    def model() -> nn.Module:
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=name == GPT)
        return Logits(get_peft_model(base, adapters) if lora else base)

    data = windows(_tokens(name, _source("asyncio/*.py")[:300_000]), 16, 96)
    return Job(model, token_loss, *data, 8, rate=6e-3 if lora else 2e-4)


def classifier(name: str, packages: str) -> Problem:
    """An encoder, trained whole, tells from 14 tokens of its words which package a text is from."""
    texts = [" ".join(re.findall("[A-Za-z]{2,}", _source(f"{package}/**/*.py"))) for package in packages.split()]
    parts = [_tokens(name, text[:60_000]).unfold(0, 14, 14)[:400] for text in texts]
    x = F.pad(F.pad(torch.cat(parts), (1, 0), value=101), (0, 1), value=102)  # [CLS] and [SEP]
    y = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    model = lambda: Logits(AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(parts)))  # noqa: E731
    return _classes(model, x, y, 16, 6e-4 if name == MINILM else 1e-4)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """timm's ``resnet18.a1_in1k`` with a new head. timm itself would need torchvision."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(max(width // 2, 64), width), Residual(width, width)) for width in (64, 128, 256, 512)
        )
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.load_state_dict({name: weight for name, weight in weights.items() if not name.startswith("fc.")})
        self.fc = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))  # type: ignore[no-any-return]


def _enlarged(images: Tensor, size: int) -> Tensor:
    return F.interpolate((images - images.mean()) / images.std(), size, mode="bilinear").expand(-1, 3, -1, -1)


def digits() -> Problem:
    """ResNet-18 on scikit-learn's digits, enlarged to 64 pixels."""
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    return _classes(partial(ResNet18, 10), _enlarged(x.float().view(-1, 1, 8, 8), 64), y, 16, 8e-3)


def tiles() -> Problem:
    """DINOv2, trained whole, tells which of the 12 tiles of scikit-learn's two photographs a crop is from."""
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2).float()
    crops = photos.unfold(2, 213, 213).unfold(3, 213, 213).unfold(4, 32, 15).unfold(5, 32, 15)
    x = crops.permute(0, 2, 3, 4, 5, 1, 6, 7).reshape(-1, 3, 32, 32)
    model = lambda: Logits(AutoModelForImageClassification.from_pretrained(DINOV2, num_labels=12))  # noqa: E731
    return _classes(model, _enlarged(x, 42), torch.arange(12).repeat_interleave(len(x) // 12), 16, 1e-5)


_PACKAGES = "urllib json concurrent ctypes collections re wsgiref xmlrpc"
TUNING = {"lora": partial(decoder, GPT), "minilm": partial(classifier, MINILM, _PACKAGES), "resnet": digits}
HELD_OUT = {
    "distilbert": partial(classifier, DISTILBERT, "asyncio email xml unittest logging multiprocessing http importlib"),
    "dinov2": tiles,
    "smollm2": partial(decoder, SMOLLM2),
    "distilgpt2": partial(decoder, GPT, lora=False),
}
