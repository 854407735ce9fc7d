"""Whole feeds for one model."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.random import Generator

from model_zoo.errors import FetchError, HintError
from model_zoo.inputs.hints import InputHints
from model_zoo.inputs.patterns import STYLES, Style, draw
from model_zoo.inputs.shapes import (
    DETECTOR_SIZES,
    LAST_RESORTS,
    PROPOSALS,
    ShapePlanner,
    Sizes,
)
from model_zoo.inputs.uses import Uses
from model_zoo.model import Array, Feed, Model, declared_dtype, declared_shape, fits
from model_zoo.refs import Shape
from model_zoo.stored import data_sets

Shapes = Mapping[str, Shape]

MAX_ELEMENTS = 1 << 29
_FEWEST_RANDOM_BITS = 6

# A graph does not say that a tensor is a mask or a length. By convention, its name does.
_MASK = re.compile(r"mask")
_LENGTHS = re.compile(r"len(gth)?s?(\b|_)")
_POSITIONS = re.compile(r"position")
_SAMPLE_RATE = re.compile(r"^sr$|sampl\w*rate")
_IMAGE_SIZE = re.compile(r"(im|img|image|orig\w*|target)_(shape|size)")
_WORDS = ("the", "Farm", "runs", "every", "model", "at", "night", "42", "naïve", ".")


class InputGenerator:
    def __init__(self, model: Model, hints: InputHints | None = None) -> None:
        self._hints = hints or InputHints()
        self._hints.check(model)
        self._ports = self._hints.ports(model)
        self._uses = Uses(model.skeleton)
        self._planner = ShapePlanner(self._ports.values(), self._uses)
        self._proposals = self._planner.proposals
        self._bounds: dict[str, dict[str, int]] = {}
        self._known = {
            name: shape
            for name, shape in model.shapes.items()
            if name in self._ports and fits(shape, declared_shape(self._ports[name].type))
        }

    @property
    def has_choices(self) -> bool:
        """Whether any input is left to generate."""
        return not self._ports.keys() <= self._hints.values.keys()

    def requested_shapes(self) -> list[dict[str, Shape]]:
        """The shapes that the hints ask for, completed."""
        return [self._propose(PROPOSALS[0], shapes) for shapes in self._hints.shapes if shapes]

    def proposed_shapes(self) -> list[dict[str, Shape]]:
        """Different shapes to try, the likeliest first. A static model has one."""
        takes_size = any(_IMAGE_SIZE.search(name.lower()) for name in self._ports)
        first = self._propose(DETECTOR_SIZES if takes_size else self._proposals[0], self._known)
        return _distinct([first, *self._around(first, (*self._proposals, *LAST_RESORTS))])

    def further_shapes(self, working: Shapes) -> list[dict[str, Shape]]:
        """Other shapes to try once one is known to work."""
        near = [dict(working) | varied for varied in self._planner.varied(self._open(working))]
        return _distinct([dict(working), *self._around(working, self._proposals), *near])[1:]

    def feed(self, shapes: Shapes, style: Style, seed: int = 0) -> Feed:
        feed: Feed = {}
        for name, port in self._ports.items():
            dtype = declared_dtype(port.type)
            if dtype is None:
                message = f"cannot generate input {name!r}: it has no known tensor type"
                raise FetchError(message, stage="run")
            if np.prod(shapes[name], dtype=float) > MAX_ELEMENTS:
                message = f"cannot generate input {name!r} of shape {shapes[name]}: too large"
                raise FetchError(message, "limit", "run")
            rng = np.random.default_rng([seed, zlib.crc32(ascii(name).encode())])
            several = port.type.HasField("sequence_type")
            tensors = [
                self._tensor(name, dtype, shapes, style, rng, seed) for _ in range(1 + several)
            ]
            feed[name] = [*tensors] if several else tensors[0]
        return feed

    def index_inputs(self, shapes: Shapes) -> set[str]:
        """The inputs whose values index something, as token ids do."""
        return set(self._uses.index_bounds(shapes))

    def resized(self, feed: Feed) -> list[Feed]:
        """A known good feed at other shapes, its own values repeated so that they stay valid."""
        tensors = {n: v for n, v in feed.items() if isinstance(v, np.ndarray) and v.size}
        shapes = self._open({name: tensor.shape for name, tensor in tensors.items()})
        return [
            feed | {name: _repeated(tensors[name], shape) for name, shape in varied.items()}
            for varied in _distinct(self._planner.varied(shapes))
            if any(shape != shapes[name] for name, shape in varied.items())
        ]

    def _open(self, shapes: Shapes) -> dict[str, Shape]:
        """Without the inputs whose shape is settled: by a given value, or by an unknown rank."""
        return {
            name: shape
            for name, shape in shapes.items()
            if name in self._ports and declared_shape(self._ports[name].type) is not None
            if not np.ndim(self._given_values().get(name, 0))
        }

    def _around(self, shapes: Shapes, proposals: Sequence[Sizes]) -> list[dict[str, Shape]]:
        settled = {name: shapes[name] for name in shapes.keys() - self._open(shapes).keys()}
        return [self._propose(sizes, settled) for sizes in proposals]

    def _propose(self, sizes: Sizes, given: Shapes) -> dict[str, Shape]:
        whole = {name: np.shape(v) for name, v in self._given_values().items() if np.ndim(v)}
        return self._planner.propose(sizes, whole | dict(given))

    def _given_values(self) -> dict[str, Array]:
        values = {}
        for name, value in self._hints.values.items():
            declared = self._ports[name].type
            try:
                values[name] = array = np.asarray(value, declared_dtype(declared))
                if array.dtype.kind in "iub" and not np.array_equal(array, np.asarray(value)):
                    raise ValueError(f"{array.dtype} cannot hold it")
            except (ValueError, TypeError, OverflowError) as error:
                raise HintError(f"the value of input {name!r} is unusable: {error}") from None
            if array.ndim and not fits(array.shape, declared_shape(declared)):
                message = f"input {name!r} is {declared_shape(declared)}, not {array.shape}"
                raise HintError(message)
        return values

    def _tensor(
        self,
        name: str,
        dtype: np.dtype[Any],
        shapes: Shapes,
        style: Style,
        rng: Generator,
        seed: int,
    ) -> Array:
        shape = shapes[name]
        # The turn differs between one call and the next, and between one input and the next.
        turn = seed + list(self._ports).index(name)
        if name in self._hints.values:
            try:
                values: Array | None = np.broadcast_to(self._given_values()[name], shape)
            except ValueError:
                raise HintError(f"the value of input {name!r} is not of shape {shape}") from None
        elif dtype.kind == "O":
            words = np.array(self._uses.vocabulary(name) or _WORDS, object)
            values = words[rng.integers(len(words), size=shape)]
        elif name in self._hints.ranges:
            low, high = self._hints.ranges[name]
            if dtype.kind in "iub":
                values = _integers(int(low), int(high), shape, rng, turn)
            else:
                values = low + (high - low) * draw(style.pattern, shape, rng)
        else:
            call = self._planner.decoder_call(shapes)
            values = call.value(name, shape, self._uses) if call else None
            if values is None:
                values = _by_convention(name, dtype, shapes, self._bound(name, shapes), seed)
        if values is None:
            values = self._by_use(name, dtype, shapes, style, rng, turn)
        return np.array(values, dtype, order="C")

    def _bound(self, name: str, shapes: Shapes) -> int | None:
        """The size of the smallest thing that the input indexes, if it indexes anything."""
        if repr(shapes) not in self._bounds:
            self._bounds[repr(shapes)] = self._uses.index_bounds(shapes)
        return self._bounds[repr(shapes)].get(name)

    def _by_use(
        self,
        name: str,
        dtype: np.dtype[Any],
        shapes: Shapes,
        style: Style,
        rng: Generator,
        turn: int,
    ) -> Array:
        shape, bound = shapes[name], self._bound(name, shapes)
        integers = partial(_integers, shape=shape, rng=rng, turn=turn)
        if bound is not None and dtype.kind != "b":
            most = np.iinfo(dtype).max if dtype.kind in "iu" else bound
            return integers(0, min(bound, most) - 1)
        if dtype.kind == "b":
            return integers(0, 1)
        if self._uses.is_target_shape(name) and len(shape) == 1:
            return np.where(np.arange(shape[0]) == 0, -1, 1)
        if self._uses.is_axes(name) and len(shape) <= 1:
            return np.arange(np.prod(shape, dtype=int)).reshape(shape)
        if self._uses.is_resize_scales(name) and len(shape) == 1:
            return np.where(np.arange(shape[0]) < 2, 1, 2)
        unit = draw(style.pattern, shape, rng)
        if self._uses.is_size(name) and unit.size <= 8:
            return integers(1, 3)
        if dtype.kind in "iu" and dtype.itemsize == 1:
            return np.asarray(np.iinfo(dtype).min + np.floor(255.9 * unit))
        if dtype.kind in "iu":
            # Its use is unknown, so it is never 0, and the style decides how large it gets.
            return integers(1, max(1, int(style.high - style.low)))
        if unit.size <= 4 and any(np.prod(other) >= 16 for other in shapes.values()):
            return 0.5 + unit / 2  # A threshold, a temperature or a scale beside the data.
        return style.low + (style.high - style.low) * unit


def _integers(low: int, high: int, shape: Shape, rng: Generator, turn: int) -> Array:
    """From `low` to `high`, inclusive.

    A flag or a time step has so few values that two random inputs would often be equal, and a
    program that kept the first would pass. Such values take turns instead, in long strides.
    """
    choices, size = high - low + 1, math.prod(shape)
    if size and size * math.log2(choices) < _FEWEST_RANDOM_BITS:
        stride = next(n for n in count(choices * 3 // 5) if math.gcd(n, choices) == 1)
        return np.asarray(low + stride * (turn + np.arange(size).reshape(shape)) % choices)
    return rng.integers(low, high, shape, endpoint=True)


def _by_convention(
    name: str, dtype: np.dtype[Any], shapes: Shapes, bound: int | None, seed: int
) -> Array | None:
    """Masks, lengths and positions vary with the seed, or a program could ignore or keep them."""
    shape, name = shapes[name], name.lower()
    largest = max(shapes.values(), key=lambda other: np.prod(other, dtype=float))
    if _MASK.search(name) and len(shape) == 2:
        rows, length = shape
        return np.arange(length) < _unpadded_lengths(rows, length, seed)[:, None]
    if _IMAGE_SIZE.search(name) and shape[-1:] == (2,) and len(largest) >= 3:
        size = largest[-3:-1] if largest[-1] <= 4 else largest[-2:]
        return np.broadcast_to(size, shape)
    if dtype.kind not in "iu":
        return None
    if _SAMPLE_RATE.search(name):
        return np.full(shape, 16_000)
    if _POSITIONS.search(name) and shape:
        starts = max((bound or 0) - shape[-1] + 1, 1)
        return np.broadcast_to(seed % starts + np.arange(shape[-1]), shape)
    if _LENGTHS.search(name) and len(shape) == 1 and len(largest) >= 2:
        full = largest[1] if largest[0] == shape[0] else largest[0]
        lengths = _unpadded_lengths(shape[0], full, seed)
        # Some models demand that the longest sequence fill the axis, so a lone one does in turn.
        if shape[0] > 1 or seed % 2 == 0:
            lengths[:1] = full
        return lengths
    return None


def _unpadded_lengths(rows: int, length: int, seed: int) -> Array:
    """Each row is padded a little more than the one before, and none entirely."""
    more = seed * (length // 8 + 1) % max(length // 2, 1)
    return np.maximum(length - more - (1 + np.arange(rows)) * (length // 8), min(length, 1))


def _distinct(proposals: list[dict[str, Shape]]) -> list[dict[str, Shape]]:
    return list({repr(shapes): shapes for shapes in proposals}.values())


def _repeated(tensor: Array, shape: Shape) -> Array:
    places = (np.arange(new) % old for new, old in zip(shape, tensor.shape, strict=True))
    return tensor[np.ix_(*places)]


def sample_feed(model: Model, hints: InputHints | None = None, style: Style = STYLES[0]) -> Feed:
    """The first stored feed, or else a generated one. No reference is run to choose it."""
    if not hints and (stored := data_sets(model)):
        return stored[0].feed
    generator = InputGenerator(model, hints)
    shapes = generator.requested_shapes() or generator.proposed_shapes()
    return generator.feed(shapes[0], style)


def pinned_shapes(model: Model, hints: InputHints | None = None) -> dict[str, Shape] | None:
    """Shapes for the inputs of unknown rank, without which a model cannot be compiled."""
    unknown = [
        port.name
        for port in model.required_inputs
        if port.type.HasField("tensor_type") and declared_shape(port.type) is None
    ]
    if not unknown:
        return None
    feed = sample_feed(model, hints)
    return {name: np.asarray(feed[name]).shape for name in unknown}
