"""Task accuracy: how often a classifier is right on a user's labelled data."""

import hashlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import model_zoo
from farm import verdicts
from farm.verdicts.caching import cached
from farm.verdicts.engines import Refused, open_engine
from model_zoo import Array, HintError
from model_zoo.model import declared_dtype, declared_shape, fits

_LABELS = "labels"

Classifier = Callable[[dict[str, Any]], Any]
"""From a feed to the model's first output."""


@dataclass(frozen=True)
class Dataset:
    """A .npz file with `labels` and an array for each input. Items lie along the first axis."""

    sha256: str
    labels: Array
    inputs: Mapping[str, Array]
    batch: int
    """The items in one call."""

    @classmethod
    def load(cls, path: Path, model: model_zoo.Model, batch: int) -> Self:
        try:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            with np.load(path) as archive:
                arrays = dict(archive)
        except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise HintError(f"cannot read the dataset {path} as a .npz file: {error}") from None
        labels = arrays.pop(_LABELS, np.empty(0))
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        if labels.ndim != 1 or not labels.size or labels.dtype.kind not in "iu":
            raise HintError(f"{path.name} needs an array {_LABELS!r}, of one integer an item")
        ports = model.required_inputs
        if len(ports) == len(arrays) == 1:
            arrays = {ports[0].name: arrays.popitem()[1]}
        inputs = {}
        for port in ports:
            if port.name not in arrays:
                raise HintError(f"{path.name} has no array for the input {port.name!r}")
            array, declared = arrays[port.name], declared_shape(port.type)
            if array.shape[:1] != labels.shape or not fits((batch, *array.shape[1:]), declared):
                raise HintError(
                    f"{path.name} has {len(labels):,} labels and the shape {array.shape} for "
                    f"{port.name!r}, which the model declares as {declared}"
                )
            dtype = declared_dtype(port.type) or array.dtype
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise HintError(f"{path.name} has {array.dtype} for {port.name!r}, not {dtype}")
            inputs[port.name] = array.astype(dtype, copy=False)
        return cls(sha256, labels, inputs, batch)

    def rank(self, classify: Classifier) -> tuple[Array, int | None]:
        """Each item's five best classes, and the number of classes if the output has scores."""
        ranks, classes = [], None
        for feed in self._feeds():
            output = np.asarray(classify(feed))
            if not output.size or output.size % self.batch or output.dtype.kind in "OSU":
                raise HintError("the model's first output has no class scores for each item")
            scores = output.reshape(self.batch, -1)
            if scores.shape[1] == 1 and scores.dtype.kind in "iu":
                ranks.append(scores)  # The model has picked the class itself.
            else:
                classes = scores.shape[1]
                ranks.append(np.argsort(-scores.astype(np.float64), 1, kind="stable")[:, :5])
        return np.concatenate(ranks)[: len(self.labels)], classes

    def _feeds(self) -> Iterator[dict[str, Any]]:
        """The last batch is filled up with the first items."""
        count = len(self.labels)
        for start in range(0, count, self.batch):
            items = np.arange(start, start + self.batch) % count
            yield {name: array[items] for name, array in self.inputs.items()}


def reference_classes(dataset: Dataset, expectation: verdicts.Expectation) -> Array | None:
    """The class that the reference picks for each item, if an outside reference runs the model."""
    model, reference = expectation.model, expectation.noise_reference
    if reference is None:
        return None

    def compute() -> Array | None:
        try:
            run = open_engine(reference, model, expectation.threads)
            return dataset.rank(lambda feed: run(feed)[model.output_names[0]])[0][:, 0]
        except Refused:
            return None

    inputs = [dataset.sha256, reference]
    classes: Array | None = cached(model, expectation.settings, "classes", inputs, compute)
    return classes


def score(dataset: Dataset, classify: Classifier, reference: Array | None) -> dict[str, Any]:
    """Fields of `Result`."""
    ranks, classes = dataset.rank(classify)
    labels = dataset.labels
    if classes is not None and not 0 <= labels.min() <= labels.max() < classes:
        raise HintError(
            f"the dataset's labels run from {labels.min()} to {labels.max()}, but the model's "
            f"classes from 0 to {classes - 1}"
        )
    right = ranks == labels[:, None]
    return {
        "dataset_sha256": dataset.sha256,
        "top1": float(right[:, 0].mean()),
        "top5": None if classes is None else float(right.any(axis=1).mean()),
        "agreement": None if reference is None else float((ranks[:, 0] == reference).mean()),
    }
