"""A tiny language model, and what plain autograd says of its samples."""

import copy
import functools

import torch
import torch.nn.functional as F
import transformers

import backjac
from test.reference import loop

IDS = torch.randint(11, (8, 5), generator=torch.Generator().manual_seed(0))


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, initializer_range=0.3, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        import peft

        options = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "up_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(model, options)
    return model


def losses(model, ids):
    """Each sample's share of the mean over all tokens."""
    logits = model(input_ids=ids).logits[:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none").mean(1) / len(ids)


def shares(weights, ids, lora=False):
    """``{name: [N, *shape]}`` in float64, for the model with these weights."""
    with torch.random.fork_rng():
        model = llama(lora).double()
    model.load_state_dict(weights)
    return loop(losses(model, ids), model)


def noise_scale(shares):
    gradients = torch.cat([each.flatten(1) for each in shares], 1)
    gradients = gradients * len(gradients)
    trace = gradients.var(0).sum()
    return trace.item(), (gradients.mean(0).square().sum() - trace / len(gradients)).item()


class Snapshots(list):
    """An ``on_step`` that keeps the weights, the results and the noise scale."""

    def __init__(self, inner=lambda model: model):
        self.inner = inner

    def __call__(self, step, model):
        inner = self.inner(model)
        results = {n: (p.batch_l2, p.variance) for n, p in inner.named_parameters() if p.requires_grad}
        self.append((step, copy.deepcopy(inner.state_dict()), results, backjac.gradient_noise_scale(model)))

    def check(self, steps, tolerance, lora=False):
        """Each step must have seen all of `IDS`."""
        assert [step for step, *_ in self] == steps
        for _, weights, results, scale in self:
            expected = shares(weights, IDS, lora)
            for name, each in expected.items():
                for found, right in zip(results[name], (each.flatten(1).square().sum(1), each.var(0, correction=0))):
                    assert (found - right).norm() <= tolerance * right.norm(), name
            trace, squared_norm = noise_scale(expected.values())
            assert abs(scale.trace - trace) < tolerance * trace
            assert abs(scale.squared_norm - squared_norm) < tolerance * trace / len(IDS)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@functools.cache
def plain_loop(make, lora, max_norm):
    """The parameters after three steps on `IDS`, in two micro-batches each and in float32."""
    model = llama(lora)
    optimizer = make(model, seed=0)
    for _ in range(3):
        optimizer.zero_grad()
        for ids in IDS.chunk(2):
            (model(input_ids=ids, labels=ids).loss / 2).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    optimizer.close()
    return flat(model)


def assert_trained(model, make, tolerance, lora=False, max_norm=None):
    """The model is where `plain_loop` ends or, in half precision, which draws other labels, has learnt as much."""
    plain, expected = llama(lora), plain_loop(make, lora, max_norm)
    if tolerance < 0.01:
        assert (flat(model) - expected).norm() < tolerance * (expected - flat(plain)).norm()
    else:
        start = losses(plain, IDS).sum()
        torch.nn.utils.vector_to_parameters(expected, plain.parameters())
        assert start - losses(model, IDS).sum() > (1 - tolerance) * (start - losses(plain, IDS).sum()) > 0
