"""Batches from columns of plain values: a Hugging Face dataset, or a dict of lists of token ids of any lengths."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from backjac._messages import quoted
from backjac._trees import tensors_in
from backjac.errors import BackjacError
from backjac.model.calls import Model

_ROWS, _TOKENS = 32, 512  #: the most that a dataset's batch holds; GPT-2's logits take 100 MB for so many tokens
_IGNORED = -100
Row = dict[str, Tensor]


def is_table(data: Any) -> bool:
    """Whether it is a ``Dataset`` or an ``IterableDataset`` of Hugging Face's."""
    return hasattr(data, "column_names") and hasattr(data, "iter")


class Collator:
    """Turns columns into batches ``(x, labels)`` for one model. It pads only if that takes an attention mask."""

    def __init__(self, model: Model) -> None:
        arguments = inspect.signature(getattr(model.function, "forward", model.function)).parameters
        self._names, self._config = set(arguments), getattr(model.module, "config", None)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
        self._generates = getattr(model.module, "can_generate", bool)()
        weights = () if model.module is None else model.module.parameters()
        self._dtype = next((p.dtype for p in weights if p.is_floating_point()), torch.get_default_dtype())
        self.pads = self._takes("attention_mask")

    def rows(self, columns: Mapping[str, Any]) -> list[Row]:
        """Without the columns that hold no numbers, and with the mask that padding needs."""
        found = {name: list(map(self._tensor, values)) for name, values in columns.items() if _is_numeric(values)}
        if "label" in found and "labels" not in found:
            found["labels"] = found.pop("label")
        if not found.keys() - {"labels"}:
            raise TypeError(f"The columns {list(columns)} hold no numbers for the model. Tokenize the dataset first.")
        if "input_ids" in found and self.pads:
            found.setdefault("attention_mask", [torch.ones_like(ids) for ids in found["input_ids"]])
        return [dict(zip(found, values)) for values in zip(*found.values())]

    def shapes(self, row: Row) -> list[torch.Size]:
        """What the rows of a batch must have in common."""
        pads = self.pads and "input_ids" in row
        return [value.shape for value in row.values() if not pads or value.dim() != 1 or value.is_floating_point()]

    def batch(self, rows: list[Row]) -> tuple[Any, Tensor | None]:
        """The model gets the columns that it names, or all in their order. Without labels, the tokens are those."""
        fills = {"labels": _IGNORED, "input_ids": getattr(self._config, "pad_token_id", None) or 0}
        columns = {name: _padded([row[name] for row in rows], fills.get(name, 0)) for name in rows[0]}
        labels = columns.get("labels")
        if labels is None and "input_ids" in columns:
            labels = _padded([row["input_ids"] for row in rows], _IGNORED)
            labels = labels.masked_fill(columns.get("attention_mask", labels.new_ones(())) == 0, _IGNORED)
            columns |= {"labels": labels} if self._generates else {}
        named = {name: column for name, column in columns.items() if self._takes(name)}
        if named.keys() - {"labels"}:
            return named, labels
        inputs = ["input_ids"] if "input_ids" in columns else [name for name in columns if name != "labels"]
        return tuple(columns[name] for name in inputs), labels

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self._names

    def _tensor(self, value: Any) -> Tensor:
        tensor = value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
        if tensor.is_floating_point() and tensor.numel():  # an empty list has no type
            return tensor.to(self._dtype)
        return tensor if tensor.dtype == torch.bool else tensor.long()


class Table:
    """The batches of a Hugging Face dataset, in its order."""

    def __init__(self, dataset: Any, model: Model) -> None:
        self._dataset, self._collator = dataset, Collator(model)
        form = getattr(dataset, "format", {})
        if form.get("type") in ("arrow", "pandas", "polars"):  # whose batches are no dictionaries
            self._dataset = dataset.with_format(None, form["columns"])

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for columns in self._dataset.iter(_ROWS):
            for _, alike in itertools.groupby(self._collator.rows(columns), self._collator.shapes):
                rows = list(alike)
                count = max(1, _TOKENS // max(1, *(len(row.get("input_ids", ())) for row in rows)))
                yield from (self._collator.batch(rows[start : start + count]) for start in range(0, len(rows), count))

    def __length_hint__(self) -> int:
        first = tensors_in(next(iter(self), None))
        return -(-operator.length_hint(self._dataset) // len(first[0])) if first else 0


def collated(batch: Any, model: Model) -> Any:
    """A batch whose ``input_ids`` are lists, as a tokenizer or a slice of a dataset gives it, padded. Others stay."""
    if isinstance(batch, list) and batch and all(map(_is_text, batch)):
        batch = {name: [row[name] for row in batch] for name in batch[0]}
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not (isinstance(ids, list) and (collator := Collator(model)).pads):
        return batch
    if len(ids) > 1 and isinstance(ids[0], Tensor) and len({each.shape for each in ids}) == 1:
        raise TypeError(
            "input_ids is a list of tensors of one length, which may be samples or positions: a DataLoader's default "
            "collation transposes lists. Pass the dataset itself, give the loader a collator, or stack the samples."
        )
    return collator.batch(collator.rows({name: [value] for name, value in batch.items()} if _is_text(batch) else batch))


@contextlib.contextmanager
def naming_missing_labels(x: Any, y: Any) -> Iterator[None]:
    """Says what the loss got in their place, if it fails in the block on a batch without labels."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        if not isinstance(x, Mapping) or "labels" in x or isinstance(error, BackjacError | torch.OutOfMemoryError):
            raise
        if y is not None and not _are_tokens(y, x.get("input_ids")):
            raise
        raise TypeError(
            f'The batch has no "labels", so lossfunc got {"None" if y is None else "the tokens"} as y, and failed: '
            f"{quoted(error)}. Add them under that name. A query needs them too: its true class, or the predicted one."
        ) from error


def _are_tokens(y: Any, ids: Any) -> bool:
    is_alike = isinstance(y, Tensor) and isinstance(ids, Tensor) and y.shape == ids.shape
    return is_alike and bool(((y == ids) | (y == _IGNORED)).all())


def _is_text(row: Any) -> bool:
    """Whether it is one row of a tokenized dataset."""
    ids = row.get("input_ids") if isinstance(row, Mapping) else None
    return isinstance(ids, list) and all(isinstance(each, int) for each in ids)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return all(map(_is_numeric, value))
    is_array = isinstance(value, np.ndarray | np.generic)
    return value.dtype.kind in "biuf" if is_array else isinstance(value, Tensor | int | float)


def _padded(values: list[Tensor], fill: int) -> Tensor:
    padded = pad_sequence(values, batch_first=True, padding_value=fill) if values[0].dim() else torch.stack(values)
    return padded if padded.numel() else padded.new_full((len(values), 2), fill)  # texts that are all empty
