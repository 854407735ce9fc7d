"""Keeps what a reference computed in the node's cache. It may be shared, so nothing is pickled."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgpack
import numpy as np
import onnx

from model_zoo import Cache, FetchError, Model, Settings
from model_zoo.cache import key_of
from model_zoo.local import digest_of, model_files

RECIPE = 29
"""Part of each cache key. Raise it with any change to how inputs, references or noise are made."""

_TENSOR = 1


def cached(
    model: Model, settings: Settings, kind: str, inputs: object, compute: Callable[[], object]
) -> Any:
    """What `compute` returns, computed once for these bytes of the model and these `inputs`."""

    @cache
    def packed() -> bytes:
        with unchanged(model, settings):
            return pack(compute())

    key = key_of(kind, RECIPE, model.sha256, hashlib.sha256(pack(inputs)).hexdigest(), _versions())
    try:
        with Cache(settings).entry(
            key, f"{model.name} ({kind})", lambda folder: (folder / "data").write_bytes(packed())
        ) as folder:
            return unpack((folder / "data").read_bytes())
    except FetchError as error:
        if not error.transient:
            raise
        return unpack(packed())  # A cache that cannot be written only costs time.


@contextmanager
def unchanged(model: Model, settings: Settings) -> Iterator[None]:
    """Raises a transient `FetchError` unless the model's files had `model.sha256` throughout.

    This error replaces any other, because a file that changes while it is read can cause them all.
    """
    changed = FetchError(f"{model.path} changed while it was in use", "download", transient=True)

    def identity() -> list[tuple[int, int, int]]:
        try:
            stats = [file.stat() for file in files]
        except OSError:
            raise changed from None
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]

    files = model_files(model.path, model.skeleton)
    before = identity()
    if digest_of(files, Cache(settings)) != model.sha256:
        raise changed
    try:
        yield
    finally:
        if identity() != before:
            raise changed


def pack(content: object) -> bytes:
    """Lists, maps, text, numbers and tensors of any ONNX type."""
    return bytes(msgpack.packb(content, default=_pack_tensor, unicode_errors="surrogateescape"))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(
        data, ext_hook=_unpack_tensor, strict_map_key=False, unicode_errors="surrogateescape"
    )


def _pack_tensor(value: Any) -> Any:
    tensor = np.asarray(value)
    if tensor.dtype.kind in "OSU":
        fields = [onnx.TensorProto.STRING, tensor.shape, tensor.ravel().tolist()]
    else:
        fields = [
            onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype),
            tensor.shape,
            tensor.tobytes(),
        ]
    return msgpack.ExtType(_TENSOR, pack(fields))


def _unpack_tensor(_: int, data: bytes) -> Any:
    element, shape, content = unpack(data)
    if element == onnx.TensorProto.STRING:
        return np.array(content, object).reshape(shape)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    return np.frombuffer(content, dtype).reshape(shape).copy()


@cache
def _versions() -> list[str]:
    found = []
    for package in ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-rocm"):
        try:
            found.append(version(package))
        except PackageNotFoundError:
            found.append("")
    return found
