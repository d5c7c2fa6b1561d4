"""Fine-tuning jobs of 50 steps on pretrained models, which are downloaded. The held-out loss decides."""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.optim.problems import Problem, token_loss, windows

GPT, MINILM, DISTILBERT = (
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
)
Job = partial(Problem, steps=50, by_test=True, measurements=1, other_share=1.0)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids).logits  # type: ignore[no-any-return]


def _source(pattern: str) -> str:
    """Files of Python's standard library, with single spaces."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    return " ".join(" ".join(file.read_text() for file in files).split())


def _tokens(name: str, text: str) -> Tensor:
    return torch.tensor(AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False).input_ids)


def _classes(model: Callable[[], nn.Module], x: Tensor, y: Tensor, batch: int, rate: float) -> Problem:
    test, train = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tensor_split([256])
    return Job(model, F.cross_entropy, (x[train], y[train]), (x[test], y[test]), batch, rate=rate)


def decoder(code: bool, lora: bool = True) -> Problem:
    """distilgpt2 on Python code, or on the language reference. LoRA has rank 8, on every linear layer of the blocks."""

    def model() -> nn.Module:
        gpt = AutoModelForCausalLM.from_pretrained(GPT)
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
        return Logits(get_peft_model(gpt, adapters) if lora else gpt)

    text = _source("asyncio/*.py") if code else " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    data = windows(_tokens(GPT, text), 32, 48)
    return Job(model, token_loss, *data, 8, rate=4e-3 if lora else 2e-4)


def classifier(name: str, packages: str) -> Problem:
    """An encoder, trained whole, tells from 30 tokens of its words which package a text is from."""
    texts = [" ".join(re.findall("[A-Za-z]{2,}", _source(f"{package}/**/*.py"))) for package in packages.split()]
    parts = [_tokens(name, text[:150_000]).unfold(0, 30, 30)[:400] for text in texts]
    x = F.pad(F.pad(torch.cat(parts), (1, 0), value=101), (0, 1), value=102)  # [CLS] and [SEP]
    y = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    model = lambda: Logits(AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(parts)))  # noqa: E731
    return _classes(model, x, y, 16, 4e-4 if name == MINILM else 1e-4)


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


def _images(x: Tensor, y: Tensor) -> Problem:
    x = F.interpolate((x - x.mean()) / x.std(), 64, mode="bilinear").expand(-1, 3, -1, -1)
    return _classes(partial(ResNet18, int(y.max()) + 1), x, y, 32, 4e-3)


def digits() -> Problem:
    """ResNet-18 on scikit-learn's digits, enlarged to 64 pixels."""
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    return _images(x.float().view(-1, 1, 8, 8), y)


def tiles() -> Problem:
    """ResNet-18 tells which of the 12 tiles of scikit-learn's two photographs a crop is from."""
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2).float()
    crops = photos.unfold(2, 213, 213).unfold(3, 213, 213).unfold(4, 32, 15).unfold(5, 32, 15)
    x = crops.permute(0, 2, 3, 4, 5, 1, 6, 7).reshape(-1, 3, 32, 32)
    return _images(x, torch.arange(12).repeat_interleave(len(x) // 12))


TUNING = {
    "lora-reference": partial(decoder, code=False),
    "minilm-first": partial(classifier, MINILM, "asyncio email xml unittest logging multiprocessing http importlib"),
    "resnet-tiles": tiles,
}
_OTHERS = "urllib json concurrent ctypes collections re wsgiref xmlrpc"
HELD_OUT = {
    "lora": partial(decoder, code=True),
    "minilm": partial(classifier, MINILM, _OTHERS),
    "resnet": digits,
    "distilgpt2": partial(decoder, code=True, lora=False),
    "distilbert": partial(classifier, DISTILBERT, _OTHERS),
}
