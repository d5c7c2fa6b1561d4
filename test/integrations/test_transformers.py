"""Hugging Face's Trainer and Accelerate, against a plain loop and plain autograd."""

import importlib
import sys

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

from backjac.engine.backward.listeners import listeners
from backjac.errors import UnsupportedError
from backjac.extensions import BatchDotGrad, BatchL2Grad, ClippedGradSum, Variance
from backjac.extensions.extraction import Extraction
from backjac.integrations.transformers import ExtractCallback
from backjac.optim import KFAC, DiagonalNewton
from test.integrations.models import IDS, Snapshots, assert_trained, flat, llama, losses, shares

both_classes = pytest.mark.parametrize("make", [KFAC, DiagonalNewton])

#: The arguments, and the relative error that they allow.
SETUPS = {
    "checkpointed lora": ({"gradient_checkpointing": True, "lora": True}, 1e-3),
    "float16": ({"scaler": True, "half": True}, 0.1),
    "bfloat16": ({"bf16": True}, 0.2),
}


def add_scaler(accelerator, model, half):
    """What ``fp16=True`` does on a GPU; on a CPU, Accelerate ignores it."""
    # Curvature is measured with the root of the scale, which rounds nothing if that is a power of 4.
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_factor=4.0, growth_interval=2)
    accelerator.unscale_gradients = lambda: [accelerator.scaler.unscale_(o.optimizer) for o in accelerator._optimizers]
    if half:
        model.forward = torch.autocast("cpu", torch.float16)(model.forward)


def trainer(folder, make=None, callbacks=(), lora=False, scaler=False, half=False, **options):
    model = llama(lora)
    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    defaults |= {"lr_scheduler_type": "constant", "save_strategy": "no", "max_grad_norm": 0.5, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "train_sampling_strategy": "sequential"}
    made = Trainer(
        model,
        TrainingArguments(folder, **quiet, **defaults | options),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS],
        optimizers=(make and make(model, seed=0), None),
        callbacks=list(callbacks),
    )
    if scaler:
        add_scaler(made.accelerator, model, half)
    return made


@both_classes
@pytest.mark.parametrize("setup", SETUPS)
def test_trainer_with_our_optimizer_and_the_callback(make, setup, tmp_path):
    (options, tolerance), seen = SETUPS[setup], Snapshots()
    callback = ExtractCallback(BatchL2Grad(), Variance(), every=2, on_step=seen)
    (run := trainer(tmp_path, make, [callback], **options)).train()
    assert_trained(run.model, make, tolerance, "lora" in options, max_norm=0.5)
    seen.check([2], tolerance, "lora" in options)


@both_classes
def test_trainer_resumes_bit_for_bit(make, tmp_path):
    (whole := trainer(tmp_path, make, save_strategy="steps", save_steps=2, max_steps=4)).train()
    (resumed := trainer(tmp_path, make, max_steps=4)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(flat(resumed.model), flat(whole.model))


@both_classes
def test_accelerate_steps_and_resumes(make, tmp_path):
    def train(steps, resume):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        add_scaler(accelerator, model, half=False)
        model, optimizer = accelerator.prepare(model, make(model, seed=0))
        if resume:
            accelerator.load_state(tmp_path)
        for ids in IDS.chunk(2) * steps:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids, labels=ids).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model

    train(2, resume=False)
    assert_trained(train(1, resume=True), make, 1e-3, max_norm=0.5)


def test_the_callback_with_trainers_own_optimizer(tmp_path):
    callback = ExtractCallback(BatchL2Grad(), Variance(), on_step=(seen := Snapshots()))
    trainer(tmp_path, callbacks=[callback], scaler=True).train()
    seen.check([1, 2, 3], 1e-3)


@pytest.mark.parametrize("unscales", [True, False], ids=["unscaled by Trainer", "by the optimizer"])
def test_on_step_sees_grad_without_the_scale(unscales, tmp_path):
    def on_step(step, model):
        for name, each in shares(model.state_dict(), IDS).items():
            assert (model.get_parameter(name).grad - each.sum(0)).norm() < 1e-3 * each.sum(0).norm()
        steps.append(step)

    def train(*callbacks):
        run = trainer(tmp_path, callbacks=callbacks, scaler=True, max_grad_norm=0, optim="adamw_torch_fused")
        if not unscales:
            run.accelerator.unscale_gradients = lambda: None
        run.train()
        return flat(run.model)

    steps = []
    assert torch.equal(train(ExtractCallback(BatchL2Grad(), on_step=on_step)), train()) and steps == [1, 2, 3]


def test_gradients_that_are_no_part_of_the_step_do_not_count(tmp_path):
    run = trainer(tmp_path, callbacks=[ExtractCallback(BatchL2Grad(), Variance(), on_step=(seen := Snapshots()))])
    usual = run.training_step

    def training_step(model, *others):
        loss = usual(model, *others)
        torch.autograd.grad(losses(model, IDS[:2]).sum(), list(model.parameters()))
        return loss

    run.training_step = training_step
    run.train()
    seen.check([1, 2, 3], 1e-3)


def test_results_of_bfloat16_parameters_can_be_stored_wider(tmp_path):
    callback = ExtractCallback(BatchL2Grad(), Variance(), on_step=(seen := Snapshots()), dtype=torch.float32)
    run = trainer(tmp_path, callbacks=[callback], max_steps=1)
    run.model.bfloat16()
    run.train()
    assert {value.dtype for values in seen[0][2].values() for value in values} == {torch.float32}
    seen.check([1], 0.2)


def test_other_steps_run_without_backjac(tmp_path):
    run = trainer(tmp_path, callbacks=[ExtractCallback(BatchDotGrad(), every=2)], gradient_accumulation_steps=1)
    head, seen = run.model.lm_head, []
    head.register_forward_pre_hook(lambda *_: seen.append(any(isinstance(each, Extraction) for each in listeners())))
    head.register_forward_pre_hook(lambda *_: seen.append(bool(head._forward_hooks)))
    run.train()
    assert seen == [False, False, True, True, False, False]
    assert head.weight.batch_dot.shape == (4, 4)


def test_an_interrupted_step_leaves_other_models_alone(tmp_path):
    callback = ExtractCallback(BatchL2Grad())
    run = trainer(tmp_path, callbacks=[callback])
    run.model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train()
    losses(other := llama(), IDS).sum().backward()
    assert not hasattr(other.lm_head.weight, "batch_l2")
    callback.on_train_begin(None, None, None)
    assert len(run.model.lm_head._forward_hooks) == 1


def test_what_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="GradScaler.*ClippedGradSum"):
        trainer(tmp_path, callbacks=[ExtractCallback(ClippedGradSum(1.0))], scaler=True).train()
    with pytest.raises(UnsupportedError, match="gradient accumulation"):
        trainer(tmp_path, callbacks=[ExtractCallback(ClippedGradSum(1.0))]).train()
    with pytest.raises(UnsupportedError, match="BatchDotGrad"):
        trainer(tmp_path, callbacks=[ExtractCallback(BatchDotGrad())]).train()
    with pytest.raises(TypeError, match="instance"):
        ExtractCallback(BatchL2Grad)
    with pytest.raises(ValueError, match="every"):
        ExtractCallback(every=0)
    with pytest.raises(TypeError, match="on_step"):
        ExtractCallback(on_step=3)


@pytest.mark.parametrize("package", ["transformers", "lightning"])
def test_a_missing_package_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"backjac.integrations.{package}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install.*\[{package}\]"):
        importlib.import_module(f"backjac.integrations.{package}")
