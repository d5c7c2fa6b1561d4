"""`make_private` under Trainer and Lightning, against the definition of a private step."""

import copy
import json

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchmetrics import MeanMetric
from transformers import Trainer, TrainingArguments

from backjac.errors import CoupledSamplesError, UnsupportedError
from backjac.integrations import lightning as for_lightning
from backjac.integrations import transformers as for_trainer
from test.privacy.common import classify, llama, mlp, own_loss, pad, points, texts
from test.reference.private import flat, mean_clipped_gradient, trainable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "error::backjac.errors.SlowPathWarning")
NOISELESS = {"max_norm": 0.5, "noise_multiplier": 0}


def assert_step(model, train, expected, tolerance):
    before = flat(trainable(model))
    train()
    assert (before - flat(trainable(model)) - expected).norm() < tolerance * expected.norm()


# ---- Trainer ----


def trainer(folder, model, data, kind=Trainer, extras=(), **options):
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
    settings |= {"lr_scheduler_type": "constant", "save_strategy": "no", "max_grad_norm": 1e-3, "learning_rate": 1.0}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings | options)
    return kind(model, arguments, pad, data, **dict(extras))


def by_tokens(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


@pytest.mark.parametrize("setup", ["plain", "checkpointed lora", "bfloat16", "scaler", "num_items_in_batch"])
def test_a_step_of_trainer(tmp_path, setup):
    model, data = llama(), texts()
    if "lora" in setup:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    expected = mean_clipped_gradient(model, own_loss, data, 0.5, pad)
    extras = {"compute_loss_func": by_tokens} if setup == "num_items_in_batch" else {}
    made = trainer(
        tmp_path, model, data, extras=extras, bf16=setup == "bfloat16", gradient_checkpointing="lora" in setup
    )
    if setup == "scaler":  # what fp16=True does on a GPU
        accelerator, model.forward = made.accelerator, torch.autocast("cpu", torch.float16)(model.forward)
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(made.optimizer.optimizer)
    for_trainer.make_private(made, **NOISELESS)
    assert_step(model, made.train, expected, {"bfloat16": 0.05, "scaler": 0.01}.get(setup, 1e-4))


def test_trainer_logs_epsilon_and_resumes_its_budget(tmp_path):
    data, options = (
        texts([4, 2, 5] * 8),
        {"max_steps": 6, "logging_steps": 3, "save_strategy": "steps", "save_steps": 3},
    )
    first = trainer(tmp_path, llama(), data, learning_rate=0.01, **options)
    private = for_trainer.make_private(first, max_norm=1.0, epsilon=2.0, delta=1e-3)
    metrics = first.train().metrics
    assert 1.98 < metrics["epsilon"] == private.epsilon() <= 2 and first.state.total_flos == 0
    assert 0 < first.state.log_history[0]["epsilon"] < 1.8
    assert not any("loss" in name for logs in first.state.log_history for name in logs)
    with pytest.raises(ValueError, match="leaves nothing"):
        first.train()

    second = trainer(tmp_path, llama(), data, learning_rate=0.01, **options)
    resumed = for_trainer.make_private(second, max_norm=1.0, epsilon=2.0, delta=1e-3, non_private_loss=True)
    assert second.train(tmp_path / "checkpoint-3").metrics["non_private_loss"] > 0
    assert (resumed.epsilon(), resumed.noise_multiplier) == (private.epsilon(), private.noise_multiplier)

    path = tmp_path / "checkpoint-3" / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stateful_callbacks": {}}))
    for_trainer.make_private(third := trainer(tmp_path, llama(), data, **options), **NOISELESS)
    with pytest.raises(UnsupportedError, match="only 0 private ones"):
        third.train(tmp_path / "checkpoint-3")


class OwnStep(Trainer):
    def training_step(self, *args):
        return super().training_step(*args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"include_num_input_tokens_seen": "all"}, "counts the tokens"),
        ({"debug": "underflow_overflow"}, "debug="),
        ({"kind": OwnStep}, "training_step"),
        ({"extras": {"callbacks": [for_trainer.ExtractCallback()]}}, "ExtractCallback"),
    ],
)
def test_settings_of_trainer_that_void_the_guarantee(tmp_path, options, message):
    with pytest.raises(UnsupportedError, match=message):
        for_trainer.make_private(trainer(tmp_path, llama(), texts(), **options), **NOISELESS)


def test_trainer_must_not_evaluate_on_its_training_data(tmp_path):
    with pytest.raises(UnsupportedError, match="evaluates on the training data"):
        for_trainer.make_private(
            trainer(tmp_path, llama(), data := texts(), extras={"eval_dataset": data}), **NOISELESS
        )


# ---- Lightning ----


class Module(lightning.LightningModule):
    def __init__(self, net, lr=1.0):
        super().__init__()
        self.net, self.lr, self.mean = net, lr, MeanMetric()

    def on_after_batch_transfer(self, batch, index):
        return batch[0].to(self.net[0].weight.dtype), batch[1]

    def training_step(self, batch, index):
        self.log("train_loss", loss := classify(self.net, batch))
        self.mean(loss)
        return {"loss": loss}

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), self.lr)


def fitter(folder, callbacks=(), **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 1, "accumulate_grad_batches": 3, "enable_checkpointing": bool(callbacks)} | options
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), **quiet, **options)


@pytest.mark.parametrize("setup", ["plain", "bfloat16", "scaler"])
def test_a_step_of_lightning(tmp_path, setup):
    net, data = mlp(), points()
    expected = mean_clipped_gradient(net, classify, data, 0.5)
    options = {"precision": "bf16-mixed"} if setup == "bfloat16" else {}
    if setup == "scaler":  # what precision="16-mixed" does on a GPU
        options = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}
    made, module = fitter(tmp_path, gradient_clip_val=1e-3, **options), Module(net.float())
    for_lightning.make_private(made, **NOISELESS)
    tolerance = {"bfloat16": 0.05, "scaler": 0.01}.get(setup, 1e-5)
    assert_step(net, lambda: made.fit(module, DataLoader(data, 4)), expected, tolerance)
    assert made.callback_metrics == {"epsilon": torch.inf}
    assert module.mean.weight == 0
    assert not any(callable(value) for value in vars(copy.copy(module)).values())


class Buckets(list):
    batch_size = 2


def test_lightning_takes_a_batch_sampler_that_covers_the_data(tmp_path):
    net, data, made = mlp(), points(6), fitter(tmp_path)
    expected = mean_clipped_gradient(net, classify, data, 0.5)
    for_lightning.make_private(made, **NOISELESS)
    loader = DataLoader(data, batch_sampler=Buckets([[5, 0], [1], [2, 3], [4]]))
    assert_step(net, lambda: made.fit(Module(net), loader), expected, 1e-9)


def test_lightning_keeps_the_budget_of_a_finished_run(tmp_path):
    def fit(name, resume=None):
        made = fitter(tmp_path)
        private = for_lightning.make_private(made, max_norm=1.0, noise_multiplier=4.0, delta=1e-3)
        made.fit(Module(mlp()), DataLoader(points(), 4), ckpt_path=resume)
        made.save_checkpoint(tmp_path / name)
        return private.epsilon(), torch.load(tmp_path / name)["callbacks"]

    assert fit("first") == fit("second", tmp_path / "first")


def test_lightning_keeps_to_the_subset_of_a_sampler(tmp_path):
    net, data, made = mlp(), points(), fitter(tmp_path, accumulate_grad_batches=1)
    expected = mean_clipped_gradient(net, classify, [data[n] for n in range(6)], 0.5)
    for_lightning.make_private(made, **NOISELESS)
    loader = DataLoader(data, 6, sampler=SubsetRandomSampler(range(6)))
    assert_step(net, lambda: made.fit(Module(net), loader), expected, 1e-9)


@pytest.mark.parametrize("resumed_at", [3, 4])
def test_lightning_logs_epsilon_and_resumes_its_budget(tmp_path, resumed_at):
    def fit(resume=None):
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        made = fitter(tmp_path, [saving], max_epochs=2, accumulate_grad_batches=2, log_every_n_steps=4)
        private = for_lightning.make_private(made, max_norm=1.0, epsilon=2.0, delta=1e-3)
        made.fit(Module(mlp(), 0.01), DataLoader(points(24), 4), ckpt_path=resume)
        assert made.global_step == 6 and made.callback_metrics["epsilon"] == pytest.approx(private.epsilon())
        return private.epsilon(), private.noise_multiplier

    first = fit()
    assert 1.98 < first[0] <= 2 and fit(tmp_path / f"step={resumed_at}.ckpt") == first


def test_a_trainer_is_made_private_once(tmp_path):
    for module, made in (for_trainer, trainer(tmp_path, llama(), texts())), (for_lightning, fitter(tmp_path)):
        with pytest.raises(TypeError, match="Trainer, but got an object of type Sequential"):
            module.make_private(mlp(), **NOISELESS)
        with pytest.raises(RuntimeError, match="has not begun"):
            module.make_private(made, **NOISELESS).epsilon(1e-5)
        with pytest.raises(ValueError, match="private already"):
            module.make_private(made, **NOISELESS)


def test_a_callback_cannot_read_the_batch(tmp_path):
    made = fitter(tmp_path, [LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batch[0])])
    for_lightning.make_private(made, **NOISELESS)
    with pytest.raises(UnsupportedError, match="A hook reads a training batch"):
        made.fit(Module(mlp()), DataLoader(points(), 4))


def test_settings_of_lightning_that_void_the_guarantee(tmp_path):
    def fit(message, module=None, data=None, error=UnsupportedError, **options):
        made = fitter(tmp_path, **options)
        with pytest.raises(error, match=message):
            for_lightning.make_private(made, **NOISELESS)
            made.fit(module or Module(mlp()), data or DataLoader(points(), 4))

    manual = Module(mlp())
    manual.automatic_optimization = False
    fit("manually", manual, accumulate_grad_batches=1)
    fit("overfit_batches", overfit_batches=1)
    fit("number of steps is open", max_epochs=-1)
    fit("Scheduler", callbacks=[GradientAccumulationScheduler({0: 2})], accumulate_grad_batches=1)
    fit("one DataLoader", data=[DataLoader(points(), 4)] * 2)
    fit("leave out a part", data=DataLoader(points(), 2, sampler=range(6)))
    fit("leave out a part", data=DataLoader(points(), 2, sampler=DistributedSampler(range(6), 1, 0)))
    fit("leave out a part", data=DataLoader(points(), batch_sampler=Buckets([[0, 1], [2, 3], [4, 5]])))
    fit("BatchNorm", Module(mlp(torch.nn.BatchNorm1d(5))), error=CoupledSamplesError)
