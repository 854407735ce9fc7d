"""Sizes for a model's open axes. They are proposals: the reference says which ones work."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx

from model_zoo.inputs.decoders import DecoderCall
from model_zoo.inputs.uses import Uses
from model_zoo.model import declared_shape
from model_zoo.refs import Shape


class Axis(Enum):
    BATCH = auto()
    CHANNELS = auto()
    HEIGHT = auto()
    WIDTH = auto()
    LENGTH = auto()
    PAST = auto()
    """The length of a decoder's key-value cache."""

    TOTAL = auto()
    """The past and the new tokens together."""


@dataclass(frozen=True)
class Sizes:
    batch: int
    height: int
    width: int
    length: int
    past: int

    def of(self, axis: Axis) -> int:
        return {
            Axis.BATCH: self.batch,
            Axis.CHANNELS: 3,
            Axis.HEIGHT: self.height,
            Axis.WIDTH: self.width,
            Axis.LENGTH: self.length,
            Axis.PAST: self.past,
            Axis.TOTAL: self.past + self.length,
        }[axis]


# The size that YOLOv3 is made for. It comes first for a model that also takes its image's size.
DETECTOR_SIZES = Sizes(1, 416, 416, 1, 7)

# The first three are the usual ones. The rest are for models that want a batch of one, a square or
# a large image, or a long signal. Images are multiples of 32 for the detectors.
PROPOSALS = (
    Sizes(1, 224, 224, 128, 16),
    Sizes(2, 160, 192, 17, 5),
    Sizes(3, 96, 64, 40, 1),
    Sizes(1, 160, 192, 17, 5),
    Sizes(2, 224, 224, 128, 16),
    DETECTOR_SIZES,
    Sizes(1, 48, 320, 512, 0),
    Sizes(1, 640, 640, 576, 0),
)

# For a model with a key-value cache: a prompt, a decoding step, and a second prompt.
_DECODER_PROPOSALS = (
    Sizes(1, 224, 224, 24, 0),
    Sizes(2, 224, 224, 1, 19),
    Sizes(1, 224, 224, 5, 7),
    Sizes(1, 224, 224, 1, 19),
)

# All axes equal. A reference may run these although they shrink inner tensors to nothing.
LAST_RESORTS = (Sizes(4, 4, 4, 4, 4), Sizes(1, 1, 1, 1, 1))

_NARROW_ROW = 8


@dataclass(frozen=True)
class _Open:
    kind: Axis
    name: str | None


class ShapePlanner:
    def __init__(self, ports: Iterable[onnx.ValueInfoProto], uses: Uses) -> None:
        self._inputs = {
            port.name: _axes(declared_shape(port.type), *uses.weight_sizes(port.name))
            for port in ports
        }
        self._window = uses.cache_window()
        self._has_cache = any(map(uses.is_cache, self._inputs))
        for name, axes in self._inputs.items():
            if len(axes) >= 4 and uses.is_cache(name) and isinstance(past := axes[-2], _Open):
                axes[-2] = _Open(Axis.PAST, past.name)
        if all(map(_is_narrow_table, self._inputs.values())):
            # A batch of one would be a handful of numbers, and test nothing.
            for axes in self._inputs.values():
                axes[:] = [a if isinstance(a, int) else _Open(Axis.LENGTH, a.name) for a in axes]

    @property
    def is_decoder(self) -> bool:
        axes = (axis for each in self._inputs.values() for axis in each)
        return self._has_cache or any(isinstance(a, _Open) and a.kind is Axis.PAST for a in axes)

    @property
    def proposals(self) -> tuple[Sizes, ...]:
        """The likeliest first. A cache that is a sliding window is always full, even in a padded
        sequence, because ONNX Runtime leaves the rest of one uninitialised."""
        calls = (replace(each, past=each.past + 2 * self._window) for each in _DECODER_PROPOSALS)
        return (*calls, *PROPOSALS) if self.is_decoder else PROPOSALS

    def decoder_call(self, shapes: Mapping[str, Shape]) -> DecoderCall | None:
        """What these shapes ask of a decoder, whose tokens are its first input of 2 or 3 axes."""
        sizes: dict[Axis, int] = {}
        for name, axes in self._inputs.items():
            for axis, size in zip(axes, shapes[name], strict=False):
                if isinstance(axis, _Open):
                    sizes.setdefault(axis.kind, size)
        tokens = next((shapes[name] for name in self._inputs if len(shapes[name]) in (2, 3)), None)
        if (
            tokens is None
            or not self.is_decoder
            or sizes.keys().isdisjoint((Axis.PAST, Axis.TOTAL))
        ):
            return None
        # A cache that is a sliding window says nothing of the past's length.
        past = sizes.get(Axis.PAST, max(sizes.get(Axis.TOTAL, 0) - tokens[1], 0))
        return DecoderCall(tokens[0], sizes.get(Axis.TOTAL, past + tokens[1]) - past, past)

    def propose(self, sizes: Sizes, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """All inputs' shapes. Open axes follow `given`: those of its name, else of its kind."""
        by_name: dict[str | None, int] = {}
        by_kind: dict[Axis, int] = {}
        for name, shape in given.items():
            for axis, size in zip(self._inputs.get(name, ()), shape, strict=False):
                if isinstance(axis, _Open):
                    by_name[axis.name] = by_kind[axis.kind] = size
        past, length = (by_kind.get(kind, sizes.of(kind)) for kind in (Axis.PAST, Axis.LENGTH))
        by_kind.setdefault(Axis.TOTAL, past + length)

        def size_of(axis: int | _Open) -> int:
            if isinstance(axis, int):
                return axis
            size = by_kind.get(axis.kind, sizes.of(axis.kind))
            return size if axis.name is None else by_name.setdefault(axis.name, size)

        return {
            name: tuple(given[name]) if name in given else tuple(map(size_of, axes))
            for name, axes in self._inputs.items()
        }

    def varied(self, shapes: Mapping[str, Shape]) -> list[dict[str, Shape]]:
        """Shapes near known good ones: with other extents, another batch, or both."""
        steps = {Axis.HEIGHT: 32, Axis.WIDTH: 64, Axis.LENGTH: 3, Axis.PAST: 2, Axis.TOTAL: 5}
        batch = {Axis.BATCH: 1}
        return [
            {
                name: tuple(
                    size + (step.get(axis.kind, 0) if isinstance(axis, _Open) else 0)
                    for axis, size in zip(self._inputs[name], shape, strict=True)
                )
                for name, shape in shapes.items()
                if len(self._inputs.get(name, ())) == len(shape) > 0
            }
            for step in (steps | batch, steps, {Axis.WIDTH: 64} | batch, {Axis.WIDTH: 32}, batch)
        ]


def _is_narrow_table(axes: list[int | _Open]) -> bool:
    return len(axes) <= 2 and all(isinstance(a, int) and a <= _NARROW_ROW for a in axes[1:])


def _axes(
    declared: tuple[int | str, ...] | None, rank: int | None, demanded: dict[int, int]
) -> list[int | _Open]:
    dims = list(("",) * (rank or 2) if declared is None else declared)
    for position, size in demanded.items():
        if -len(dims) <= position < len(dims) and isinstance(dims[position], str):
            dims[position] = size
    # Exporters give unrelated axes names such as `?`, `None` or `-1`.
    return [
        dim
        if isinstance(dim, int)
        else _Open(kind_of(dims, position), dim if re.match(r"(?!None$)[^\W\d]", dim) else None)
        for position, dim in enumerate(dims)
    ]


def kind_of(dims: list[int | str], position: int) -> Axis:
    name, rank = str(dims[position]).lower(), len(dims)
    if "batch" in name:
        return Axis.BATCH
    if "total" in name or ("past" in name and "+" in name):
        return Axis.TOTAL
    if "past" in name:
        return Axis.PAST
    if re.search("seq|len|time|token|frames|samples", name):
        return Axis.LENGTH
    channels_last = dims[-1] in {1, 3, 4} or "channel" in str(dims[-1]).lower()
    image = (Axis.HEIGHT, Axis.WIDTH)
    layout = (*image, Axis.CHANNELS) if channels_last else (Axis.CHANNELS, *image)
    if rank == 4:
        return (Axis.BATCH, *layout)[position]
    if rank == 3 and 3 in {dims[0], dims[-1]} and dims[1] != 3 and isinstance(dims[1], str):
        return layout[position]
    if rank == 1 and name not in {"n", "b"} and not name.startswith("unk"):
        return Axis.LENGTH
    if rank == 3 and position == 1 and dims[0] in {2, 4} and isinstance(dims[2], int):
        return Axis.BATCH  # A recurrent state: directions or layers, batch, width.
    return Axis.BATCH if position == 0 else Axis.LENGTH
