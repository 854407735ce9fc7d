"""Studies as bytes. The cache may be shared, so nothing in it is pickled."""

from typing import Any

import msgpack
import numpy as np
import onnx

from farm.verdicts.probes import Probe
from farm.verdicts.records import Reference
from farm.verdicts.studies import Study

_TENSOR = 1


def pack(content: object) -> bytes:
    """Lists, maps, text, numbers and tensors of any ONNX type."""
    return bytes(msgpack.packb(content, default=_pack_tensor, unicode_errors="surrogateescape"))


def pack_study(study: Study | str) -> bytes:
    """A study, or the reason for which there is none."""
    if isinstance(study, str):
        return pack(study)
    probes = [[p.feed, p.outputs, p.sensitivity, sorted(p.random_outputs)] for p in study.probes]
    return pack([study.reference.value, probes, study.spread])


def unpack_study(data: bytes) -> Study | str:
    content = _unpack(data)
    if isinstance(content, str):
        return content
    reference, rows, spread = content
    probes = [Probe(feed, out, moved, frozenset(random)) for feed, out, moved, random in rows]
    return Study(Reference(reference), probes, spread)


def _unpack(data: bytes) -> Any:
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
    element, shape, content = _unpack(data)
    if element == onnx.TensorProto.STRING:
        return np.array(content, object).reshape(shape)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    return np.frombuffer(content, dtype).reshape(shape).copy()
