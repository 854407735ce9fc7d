"""The operations that all of ONNX is decomposed into, each with its type rule and its meaning."""

from compiler.ir.primitives.attention import Attention, ScoreStep
from compiler.ir.primitives.block_weights import BlockDecode, block_weights_of
from compiler.ir.primitives.caches import Reserve, UpdateInPlace, UpdateSlice
from compiler.ir.primitives.contractions import Contraction, Conv, MatMul
from compiler.ir.primitives.control import Fail, If, Loop, Read, Relation, Require
from compiler.ir.primitives.elementwise import Bitcast, Cast, Elementwise, Op
from compiler.ir.primitives.index_maps import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Take,
    Transpose,
)
from compiler.ir.primitives.reductions import Cumulative, Reduce, Window, WindowReduce, identity
from compiler.ir.primitives.sampling import RoiAlign
from compiler.ir.primitives.selection import (
    Compact,
    NonMaxSuppression,
    NonZero,
    Scatter,
    Suppress,
    TopK,
)
from compiler.ir.primitives.sources import Constant, Iota, Sizes

VIEWS = (Reshape, Transpose, Broadcast, Slice)
"""The primitives whose every element is an element of their one input, at a computed index."""

__all__ = [
    "VIEWS",
    "Attention",
    "Bitcast",
    "BlockDecode",
    "Broadcast",
    "Cast",
    "Compact",
    "Concat",
    "Constant",
    "Contraction",
    "Conv",
    "Cumulative",
    "Elementwise",
    "Fail",
    "If",
    "Iota",
    "Loop",
    "MatMul",
    "NonMaxSuppression",
    "NonZero",
    "Op",
    "Pad",
    "Read",
    "Reduce",
    "Relation",
    "Require",
    "Reserve",
    "Reshape",
    "RoiAlign",
    "Scatter",
    "ScoreStep",
    "Sizes",
    "Slice",
    "Suppress",
    "Take",
    "TopK",
    "Transpose",
    "UpdateInPlace",
    "UpdateSlice",
    "Window",
    "WindowReduce",
    "block_weights_of",
    "identity",
]
