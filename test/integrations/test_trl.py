"""TRL's trainers as they come, with their fused head."""

import copy

import pytest
import torch
import torch.nn.functional as F

import backjac
from backjac.engine.backward import roots
from backjac.engine.ops import heads
from backjac.extensions import BatchL2Grad, DiagGGNExact
from backjac.integrations.transformers import ExtractCallback

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopq"]
TEXTS = ["a b c d e", "f g h", "i j k l m n", "o p"]
PAIRS = {"prompt": ["a b", "c", "d e f"], "chosen": [" g h", " i", " j k l"], "rejected": [" m", " n o p", " q"]}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 9 * len(WORDS))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama(lora=False):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)) if lora else model


def trainer_of(kind, model, folder, steps=1, callbacks=(), optimizer=None, **settings):
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings |= {"max_steps": steps, "per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    shared = {"processing_class": tokenizer(), "callbacks": list(callbacks), "optimizers": (optimizer, None)}
    if kind == "sft":
        data = datasets.Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, trl.SFTConfig(folder, **settings), train_dataset=data, **shared)
    reference, data = (
        None if isinstance(model, peft.PeftModel) else copy.deepcopy(model),
        datasets.Dataset.from_dict(PAIRS),
    )
    return trl.DPOTrainer(model, reference, trl.DPOConfig(folder, **settings), train_dataset=data, **shared)


def first_step(kind, model, folder, extension, **settings):
    """The extension's value for each trainable parameter."""
    found = []

    def keep(step, model):
        found.extend(getattr(p, extension.attribute) for p in model.parameters() if p.requires_grad)

    trainer_of(kind, model, folder, callbacks=[ExtractCallback(extension, on_step=keep)], **settings).train()
    return found


def log_probabilities(model, text):
    """Of each token after the first, and of the end, by the plain head in float64."""
    ids = torch.tensor([WORDS.index(word) for word in (*text.split(), "<eos>")])
    return -F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")


def squared_norms(model, losses):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.stack([sum(g.square().sum() for g in torch.autograd.grad(loss, parameters)) for loss in losses])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5 * float(expected.max()))  # TRL's is float32


@pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize(("lora", "packing"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_sample_of_sft_is_a_document(lora, packing, tmp_path):
    model = llama(lora)
    plain, tokens = copy.deepcopy(model).double(), sum(len(text.split()) for text in TEXTS)
    expected = squared_norms(plain, (-log_probabilities(plain, text).sum() / tokens for text in TEXTS))
    norms = sum(first_step("sft", model, tmp_path, BatchL2Grad(), packing=packing, max_length=12))
    assert_close(*((each.sort().values if packing else each) for each in (norms, expected)))


def test_the_curvature_of_sft(tmp_path, monkeypatch):
    monkeypatch.delattr(roots, "measured_roots")  # with a real vocabulary, only the closed form is affordable
    model = llama()
    plain, expected = copy.deepcopy(model).double(), 0
    for text in TEXTS:
        for logits in plain(torch.tensor([[WORDS.index(word) for word in text.split()]])).logits[0]:
            p, weight = logits.detach().softmax(0), plain.lm_head.weight
            (jacobian,) = torch.autograd.grad(logits, weight, torch.eye(len(p)).to(p), True, is_grads_batched=True)
            expected += torch.einsum("cij,cd,dij->ij", jacobian, p.diag() - p.outer(p), jacobian) / 16
    assert_close(first_step("sft", model, tmp_path, DiagGGNExact())[0], expected)


@pytest.mark.parametrize("lora", [False, True])
def test_a_sample_of_dpo_is_a_pair(lora, tmp_path):
    model = llama(lora)
    plain = copy.deepcopy(model).double()

    def loss(prompt, *answers):  # the policy starts as its reference
        chosen, rejected = (
            log_probabilities(plain, prompt + each)[len(prompt.split()) - 1 :].sum() for each in answers
        )
        return -F.logsigmoid(0.1 * (chosen - rejected - (chosen - rejected).detach())) / 3

    expected = squared_norms(plain, map(loss, *PAIRS.values()))
    assert_close(sum(first_step("dpo", model, tmp_path, BatchL2Grad())), expected)


@pytest.mark.filterwarnings("error::backjac.optim.SkippedStepWarning")
@pytest.mark.parametrize(
    ("kind", "lora", "settings"),
    [("sft", False, {}), ("sft", True, {"packing": True}), ("dpo", False, {}), ("dpo", True, {})],
)
def test_kfac_trains(kind, lora, settings, tmp_path):
    model = llama(lora)
    optimizer = backjac.optim.KFAC(model)
    trainer = trainer_of(kind, model, tmp_path, 8, optimizer=optimizer, logging_steps=1, **settings)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert optimizer.steps == 8 and losses[-1] < 0.98 * losses[0]
