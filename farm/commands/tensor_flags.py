"""Shapes and tensors on the command line."""

import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from farm.errors import UsageError
from model_zoo import Array, Shape


def parse_dims(flags: Sequence[str]) -> list[dict[str, Shape]]:
    """`NAME=1x3x416x416`. An input that is named again begins another set of shapes."""
    sets: list[dict[str, Shape]] = []
    for text in flags:
        name, _, sizes = text.rpartition("=")
        sizes = sizes.strip("[]() ")
        if not name or not re.fullmatch(r"([0-9]{1,18}( ?[xX,] ?[0-9]{1,18})*)?", sizes):
            raise UsageError(f"--input-dim cannot be {text!r}: write NAME=1x3x416x416")
        if not sets or name in sets[-1]:
            sets.append({})
        sets[-1][name] = tuple(map(int, re.findall("[0-9]+", sizes)))
    return sets


def parse_values(flags: Sequence[str]) -> dict[str, object]:
    """`NAME=FILE.npy`, `NAME=FILE.pb`, `NAME=16000` or `NAME=[[1,2]]`."""
    values: dict[str, object] = {}
    for text in flags:
        name, _, value = text.partition("=")
        try:
            if not name or not value:
                raise ValueError("write NAME=FILE.npy, NAME=FILE.pb, NAME=7 or NAME=[1,2]")
            values[name] = (
                _read(Path(value)) if value.endswith((".npy", ".pb")) else _literal(value)
            )
        except (OSError, ValueError, TypeError, EOFError, DecodeError) as error:
            raise UsageError(f"--input cannot be {text!r}: {error}") from None
    return values


def _literal(text: str) -> object:
    with suppress(json.JSONDecodeError):
        if isinstance(value := json.loads(text), int | float | str | list):
            return value
    raise ValueError('it is neither a .npy or .pb file nor JSON such as 7, true, [1,2] or "text"')


def _read(path: Path) -> Array:
    if path.suffix == ".pb":
        return onnx.numpy_helper.to_array(onnx.load_tensor(path))
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def write_npz(path: Path, tensors: Mapping[str, Array]) -> None:
    # Not `np.savez`, which takes names as keywords and has two of its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            if tensor.dtype.kind in "OV":  # Strings, and the types that NumPy does not know.
                tensor = tensor.astype(str if tensor.dtype.kind == "O" else np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, tensor, allow_pickle=False)
