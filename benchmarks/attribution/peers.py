"""bergson and kronfluence on a Hugging Face language model, called as their own commands and examples do."""

import contextlib
import copy
import io
import logging
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from transformers.pytorch_utils import Conv1D

SIDE = 16  #: bergson keeps SIDE² numbers of each linear layer, in float32: the default of its TrackStar


def bergson_bytes(model):
    """For each sample."""
    return 4 * SIDE**2 * sum(isinstance(layer, nn.Linear | Conv1D) for layer in model.base_model.modules())


def for_bergson(model):
    """A copy whose backward pass skips the weights' gradients."""
    model = copy.deepcopy(model).requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
    return model


def bergson_pass(path, model, tokens, batch_size, hessian=False):
    """Write an index, or else the second moments of its vectors. Returns the folder."""
    import bergson
    import datasets
    from bergson.hessians.autocorrelation import AutocorrelationCollector

    logging.disable(logging.INFO)
    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "length": [tokens.shape[1]] * len(tokens)})
    config, processor = bergson.IndexConfig(run_path=str(path)), bergson.GradientProcessor(projection_dim=SIDE)
    batches = [rows.tolist() for rows in torch.arange(len(tokens)).split(batch_size)]
    (folder := config.partial_run_path).mkdir(parents=True)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        if hessian:
            collector = AutocorrelationCollector(model=model.base_model, data=data, path=folder, processor=processor)
            bergson.CollectorComputer(
                model, data, collector=collector, batches=batches, cfg=config
            ).run_with_collector_hooks()
        else:
            bergson.collect_gradients(model, data, processor, config, batches=batches)
    return folder


def bergson_scores(folder, model, train, queries):
    """``[Q, M]`` for each way to search its index."""
    import bergson

    model = for_bergson(model)
    index, asked = (bergson_pass(folder / name, model, x, 128) for name, x in (("train", train), ("queries", queries)))
    hessian, vectors = (
        bergson_pass(folder / "hessian", model, train, 128, hessian=True),
        bergson.Attributor(asked).grads,
    )
    ways = {
        "dot products": {},
        "TrackStar's whitening": {"hessian_path": hessian},
        "TrackStar's whitening, cosines": {"hessian_path": hessian, "unit_norm": True},
    }
    found = {name: bergson.Attributor(index, **options).search(dict(vectors), None) for name, options in ways.items()}
    return {name: values.gather(1, positions.argsort()) for name, (values, positions) in found.items()}


def kronfluence_factors(folder, model, loss, train, head=True):
    """An analyzer that has fitted "ekfac" to these texts, in ``folder``. It changes the model."""
    from kronfluence import Analyzer, Task, prepare_model

    layers = []
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # it knows only Linear
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
            layers.append(name)

    class LanguageModeling(Task):
        def compute_train_loss(self, batch, model, sample=False):
            output = model(batch[0])
            if not sample:
                return loss(output, batch[0])
            logits = output.logits[:, :-1].flatten(0, 1)
            return F.cross_entropy(logits, logits.detach().softmax(1).multinomial(1)[:, 0], reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return [*layers, "lm_head"] if head else layers

    options = {"cpu": True, "disable_tqdm": True, "log_level": logging.ERROR, "output_dir": folder}
    analyzer = Analyzer("lds", prepare_model(model, LanguageModeling()), LanguageModeling(), **options)
    analyzer.fit_all_factors("ekfac", TensorDataset(train), 128)
    return analyzer


def kronfluence_scores(model, loss, train, queries):
    """``[Q, M]`` by EKFAC: with its default damping, and with the relative one of its language model examples."""
    from kronfluence import ScoreArguments

    with tempfile.TemporaryDirectory() as folder:
        analyzer = kronfluence_factors(folder, copy.deepcopy(model), loss, train)
        train, queries, scores = TensorDataset(train), TensorDataset(queries), {}
        for key, name, arguments in (("a", "EKFAC", {}), ("b", "EKFAC, relative damping", {"damping_factor": None})):
            analyzer.compute_pairwise_scores(
                key, "ekfac", queries, train, 128, 128, score_args=ScoreArguments(**arguments)
            )
            scores[name] = analyzer.load_pairwise_scores(key)["all_modules"]
    return scores
