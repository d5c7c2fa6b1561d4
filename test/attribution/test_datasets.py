"""Hugging Face datasets and ragged batches give what their samples give alone."""

import datasets
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

import backjac
from backjac import operators
from test import reference
from test.attribution.dense import LanguageModel, assert_close, classifier, gradients

TEXTS = [[1, 2, 3], [4, 0, 1, 2, 2], [3, 1], [2, 4], [1, 1, 4, 3]]
CONFIG = {"vocab_size": 6, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 8, "use_cache": False}


def next_token_loss(output, labels):
    return F.cross_entropy(getattr(output, "logits", output)[:, :-1].mT, labels[:, 1:])


def gram(model, loss, labels):
    losses = (loss(model(torch.tensor([ids])), torch.tensor([y])) for ids, y in zip(TEXTS, labels))
    grads = torch.cat([part.reshape(len(TEXTS), -1) for part in reference.gradients(losses, model)], 1)
    return grads @ grads.T


def gpt2(kind):
    return kind(GPT2Config(**CONFIG, bos_token_id=0, eos_token_id=0, pad_token_id=5)).double().eval()


def test_forms_of_a_corpus(tmp_path):
    model, table = gpt2(GPT2LMHeadModel), datasets.Dataset.from_dict({"text": list("abcde"), "input_ids": TEXTS})
    expected, tensors = gram(model, next_token_loss, TEXTS), table.with_format("torch")
    batches = table.iter(2), tensors[:], DataLoader(table, 2, collate_fn=list)
    for train in (
        table,
        tensors,
        *map(table.with_format, ("numpy", "arrow", "pandas")),
        table.to_iterable_dataset(),
        *batches,
    ):
        assert_close(backjac.influence(model, next_token_loss, train, table[0]), expected[:1])
    found = backjac.influence(model, lambda output, _: output.loss, table, table[:2], reduction="mean")
    assert_close(found, expected[:2], 1e-6)  # that loss is taken in float32
    assert operators.Kronecker(model, next_token_loss, table).trace() > 0

    index = backjac.GradientIndex.build(tmp_path, model, next_token_loss, table, curvature=None)
    best, positions = index.top(model, next_token_loss, table[:2], k=2)
    assert_close(best, expected[:2].topk(2).values)
    for train in table, table.iter(2):
        assert_close(index.rescore(model, next_token_loss, table[:2], train, positions), best)


def test_texts_with_nothing_to_predict_score_zero(tmp_path):
    model, train = gpt2(GPT2LMHeadModel), [{"input_ids": ids} for ids in ([[], []], [[3]], [[], *TEXTS])]
    index = backjac.GradientIndex.build(tmp_path, model, next_token_loss, train, damping=1e9)
    expected = F.pad(gram(model, next_token_loss, TEXTS), (4, 0))
    assert_close(1e9 * index.scores(model, next_token_loss, {"input_ids": TEXTS}), expected, 1e-5)


def test_a_classifier_gets_its_own_padding_token():
    model, labels = gpt2(GPT2ForSequenceClassification), [0, 1, 1, 0, 1]
    table = datasets.Dataset.from_dict({"input_ids": TEXTS, "label": labels})

    def loss(output, y):
        return F.cross_entropy(output.logits, y)

    assert_close(backjac.influence(model, loss, table, table), gram(model, loss, labels))


def test_missing_labels_are_named():
    model, queries = gpt2(GPT2ForSequenceClassification), {"None": torch.tensor(TEXTS[:1]), "the tokens": TEXTS}
    for got, ids in queries.items():
        with pytest.raises(TypeError, match=f'no "labels", so lossfunc got {got} as y'):
            backjac.self_influence(model, lambda output, y: F.cross_entropy(output.logits, y), {"input_ids": ids})
    with pytest.raises(AttributeError, match="logit"):  # with labels, a fault of the loss stays what it is
        backjac.self_influence(model, lambda output, y: output.logit, {"input_ids": TEXTS[:1], "label": [0]})


def test_the_loss_of_the_model_needs_its_reduction():
    with pytest.raises(ValueError, match="the model computes it itself.*Pass reduction="):
        backjac.self_influence(gpt2(GPT2LMHeadModel), lambda output, _: output.loss, {"input_ids": TEXTS})


def test_models_without_a_mask_get_no_padding():
    model, table = LanguageModel(), datasets.Dataset.from_dict({"idx": range(5), "input_ids": TEXTS})
    assert_close(backjac.influence(model, next_token_loss, table, table), gram(model, next_token_loss, TEXTS))
    model, x, y = classifier()
    table, grads = datasets.Dataset.from_dict({"x": x.tolist(), "label": y}), gradients(model, F.cross_entropy, x, y)
    assert_close(backjac.self_influence(model, F.cross_entropy, table), grads.square().sum(1))


def test_what_cannot_be_read_is_named():
    model, table = gpt2(GPT2LMHeadModel), datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4]]})
    refused = {
        "Tokenize": datasets.Dataset.from_dict({"text": ["a"]}),
        "Pass one of them": datasets.DatasetDict(train=table),
        "transposes": DataLoader(table, 2),
    }
    for cause, train in refused.items():
        with pytest.raises(TypeError, match=cause):
            backjac.self_influence(model, next_token_loss, train)
