"""A noiseless private step that draws every item, each with the loss that it has alone."""

import copy

import torch
from torch.utils.data import default_collate


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def flat(tensors):
    return torch.cat([each.detach().flatten().double() for each in tensors])


def mean_clipped_gradient(model, loss, dataset, bound, collate_fn=default_collate):
    rows = []
    for index in range(len(dataset)):
        plain = copy.deepcopy(model)
        own = loss(plain, collate_fn([dataset[index]])).sum()
        rows.append(flat(g.to_dense() for g in torch.autograd.grad(own, trainable(plain), materialize_grads=True)))
    rows = torch.stack(rows)
    rows = rows[rows.isfinite().all(1)]
    return (rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0) / len(dataset)
