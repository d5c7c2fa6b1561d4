"""Lightning's Trainer, against a plain loop and plain autograd."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from backjac.errors import NotExtendedError, UnsupportedError
from backjac.extensions import BatchDotGrad, BatchL2Grad, ClippedGradSum, Variance
from backjac.integrations.lightning import ExtractCallback
from backjac.optim import KFAC, DiagonalNewton
from test.integrations.models import IDS, Snapshots, assert_trained, flat, llama, shares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
both_classes = pytest.mark.parametrize("make", [KFAC, DiagonalNewton])


class Module(lightning.LightningModule):
    def __init__(self, make=None, lora=False, manual=False, skips=False):
        super().__init__()
        self.net, self.make, self.automatic_optimization, self.skips = llama(lora), make, not manual, skips
        if lora:
            self.net.gradient_checkpointing_enable()

    def training_step(self, ids, index):
        if self.skips and self.global_step == 1:
            return None
        loss = self.net(input_ids=ids, labels=ids).loss
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss / 2)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def configure_optimizers(self):
        return self.make(self, seed=0) if self.make else torch.optim.Adam(self.parameters(), 0.01)


def fit(module, folder, steps=3, resume=None, scaler=False, **options):
    if scaler:  # what precision="16-mixed" does on a GPU
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0, growth_interval=2))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options["accumulate_grad_batches"] = 2 if module.automatic_optimization else 1
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps, default_root_dir=folder, **quiet, **options)
    trainer.fit(module, DataLoader(IDS, batch_size=4), ckpt_path=resume)
    return trainer


@both_classes
@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ({"lora": True}, {"gradient_clip_val": 0.5}, 1e-3),
        ({"manual": True}, {}, 1e-3),
        ({}, {"scaler": True}, 0.1),
        ({}, {"precision": "bf16-mixed"}, 0.2),
    ],
    ids=["checkpointed lora", "manual", "float16", "bfloat16"],
)
def test_our_optimizer_and_the_callback(make, kind, options, tolerance, tmp_path):
    callback = ExtractCallback(BatchL2Grad(), Variance(), every=2, on_step=(seen := Snapshots(lambda own: own.net)))
    fit(module := Module(make, **kind), tmp_path, callbacks=[callback], **options)
    assert_trained(module.net, make, tolerance, "lora" in kind, options.get("gradient_clip_val"))
    seen.check([2], tolerance, "lora" in kind)


@both_classes
def test_resumes_bit_for_bit(make, tmp_path):
    fit(whole := Module(make), tmp_path, 4)
    fit(Module(make), tmp_path, 2).save_checkpoint(tmp_path / "two.ckpt")
    fit(resumed := Module(make), tmp_path, 4, resume=tmp_path / "two.ckpt")
    assert torch.equal(flat(resumed), flat(whole))


def test_the_callback_with_adam_and_a_scaler(tmp_path):
    callback = ExtractCallback(BatchL2Grad(), Variance(), on_step=(seen := Snapshots(lambda own: own.net)))
    fit(Module(), tmp_path, callbacks=[callback], scaler=True, gradient_clip_val=0.1)
    seen.check([1, 2, 3], 0.05)


@pytest.mark.parametrize(
    "make",
    [None, KFAC, lambda own, seed: torch.optim.Adam(own.parameters(), 0.01, fused=True)],
    ids=["adam", "kfac", "fused"],
)
def test_on_step_sees_grad_without_the_scale(make, tmp_path):
    def on_step(step, module):
        for name, each in shares(module.net.state_dict(), IDS).items():
            assert (module.net.get_parameter(name).grad - each.sum(0)).norm() < 0.05 * each.sum(0).norm()
        steps.append(step)

    steps = []
    fit(watched := Module(make), tmp_path, callbacks=[ExtractCallback(BatchL2Grad(), on_step=on_step)], scaler=True)
    fit(plain := Module(make), tmp_path, scaler=True)
    assert steps == [1, 2, 3] and torch.equal(flat(watched), flat(plain))


@pytest.mark.parametrize("manual", [False, True])
def test_gradients_that_are_no_part_of_the_step_do_not_count(manual, tmp_path):
    class Probing(Module):
        def training_step(self, ids, index):
            torch.autograd.grad(self.net(input_ids=ids[:2], labels=ids[:2]).loss, list(self.parameters()))
            if manual and index == 0:
                self.manual_backward(self.net(input_ids=ids[:3], labels=ids[:3]).loss)
                self.zero_grad()
            return super().training_step(ids, index)

    callback = ExtractCallback(BatchL2Grad(), Variance(), on_step=(seen := Snapshots(lambda own: own.net)))
    fit(Probing(manual=manual), tmp_path, 2, callbacks=[callback])
    seen.check([1, 2], 1e-3)


@pytest.mark.parametrize("extension", [ClippedGradSum(1.0), BatchDotGrad()], ids=["clipped", "dot"])
def test_what_micro_batches_would_spoil_is_refused(extension, tmp_path):
    with pytest.raises(UnsupportedError, match="accumulat"):
        fit(Module(), tmp_path, callbacks=[ExtractCallback(extension)])


def test_clipping_under_a_scaler(tmp_path):
    class Clipping(Module):
        def on_before_optimizer_step(self, optimizer):
            self.trainer.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    fit(
        module := Clipping(KFAC),
        tmp_path,
        scaler=True,
    )
    assert_trained(module.net, KFAC, 0.1, max_norm=0.5)


def test_a_skipped_step_is_no_error(tmp_path):
    seen = Snapshots(lambda module: module.net)
    callback = ExtractCallback(BatchL2Grad(), Variance(), on_step=seen)
    assert fit(Module(KFAC, skips=True), tmp_path, callbacks=[callback]).optimizers[0].steps == 2
    seen.check([1, 3], 1e-3)


def test_a_step_that_never_calls_the_model_is_refused(tmp_path):
    module = Module()
    module.training_step = lambda *_: module.net.lm_head.weight.square().sum()
    with pytest.raises(NotExtendedError, match="saw no backward pass through the model"):
        fit(module, tmp_path, callbacks=[ExtractCallback(BatchL2Grad())])


def test_an_exception_takes_the_hooks_off(tmp_path):
    module = Module()
    module.net.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(module, tmp_path, callbacks=[ExtractCallback(BatchL2Grad())])
    assert not module.net._forward_hooks


def test_several_optimizers_are_refused(tmp_path):
    module = Module(lambda own, seed: [torch.optim.SGD(own.parameters()) for _ in range(2)], manual=True)
    with pytest.raises(UnsupportedError, match="several optimizers"):
        fit(module, tmp_path, callbacks=[ExtractCallback(BatchL2Grad())])
