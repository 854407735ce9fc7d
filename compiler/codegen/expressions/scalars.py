"""Element types and elementwise operations, in C.

A value is computed in its arithmetic type, and converted only where it is loaded, stored or cast.
Each function gives a template in which `{0}`, `{1}` and `{2}` stand for the operands.
"""

import math

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.primitives import Op
from compiler.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    DType,
    arithmetic_type,
    is_float,
    is_integer,
    value_range,
)

_SMALL_FLOATS = {
    "float8_e4m3fn": "4, 3, 7, NAN_ON_TOP",
    "float8_e4m3fnuz": "4, 3, 8, NAN_FOR_MINUS_0",
    "float8_e5m2": "5, 2, 15, LIKE_IEEE",
    "float8_e5m2fnuz": "5, 2, 16, NAN_FOR_MINUS_0",
    "float6_e2m3fn": "2, 3, 1, ALL_FINITE",
    "float6_e3m2fn": "3, 2, 3, ALL_FINITE",
    "float4_e2m1fn": "2, 1, 1, ALL_FINITE",
}


_FLOATS = {F16: "half", BF16: "bf16", F32: "float", F64: "double"}
_BIT_NAMES = {F16: "f16", BF16: "bf16", F32: "f32", F64: "f64"}
"""As in `f16_bits` and `bits_f16` of `kernels/scalar.h`."""


def stored_as(dtype: DType) -> str:
    if dtype in _FLOATS:
        return _FLOATS[dtype]
    return f"{'i' if dtype.kind == 'i' else 'u'}{dtype.itemsize * 8}"


def computed_as(dtype: DType) -> str:
    # Booleans are as wide as floats, so that a loop over both vectorises well.
    return "i32" if dtype == BOOL else stored_as(arithmetic_type(dtype))


def _conversions(dtype: DType) -> tuple[str, str]:
    """From memory, and back."""
    if dtype == BOOL:
        return "({0} != 0)", "(u8){0}"
    if dtype == F16:
        return "half_to_float({0})", "float_to_half({0})"
    if dtype == BF16:
        return "bf16_to_float({0})", "float_to_bf16({0})"
    if form := _SMALL_FLOATS.get(dtype.name):
        return f"decode_small_float({{0}}, {form})", f"encode_small_float({{0}}, {form})"
    if dtype.name == "float8_e8m0fnu":
        return "decode_exponent({0})", "encode_exponent({0})"
    if dtype.kind in "iuf" and dtype == arithmetic_type(dtype):
        return "{0}", "{0}"
    if not is_integer(dtype):
        raise Error(Category.UNSUPPORTED_TYPE, f"kernels cannot hold {dtype.name}")
    low, high = map(int, value_range(dtype))
    return f"((({{0}} & {high - low}) ^ {-low}) - {-low})", f"(u8)({{0}} & {high - low})"


def decode(dtype: DType) -> str:
    return _conversions(dtype)[0]


def encode(dtype: DType) -> str:
    return _conversions(dtype)[1]


def literal(number: float, dtype: DType) -> str:
    if not is_float(dtype):
        whole = int(number)
        small = -(2**31) < whole < 2**31
        return f"(({computed_as(dtype)}){whole if small else f'{whole % 2**64:#x}ull'})"
    if dtype == F64:
        bits = np.array(number, F64).view(np.uint64)
        return f"({float(number)!r})" if math.isfinite(number) else f"bits_f64({bits:#x}ull)"
    single = np.float32(number)
    return f"({single!s}f)" if np.isfinite(single) else f"bits_f32({single.view(np.uint32):#x}u)"


def cast(source: DType, target: DType) -> str:
    if target == BOOL:
        return "{0} != 0"
    wide = "{0}"
    if is_float(source) and is_integer(target) and target.itemsize < 8:
        wide = "(i64){0}" if target == np.uint32 else "(i32){0}"
    return decode(target).format(encode(target).format(f"({computed_as(target)}){wide}"))


def bitcast(source: DType, target: DType) -> str:
    bits = encode(source)
    if source in _BIT_NAMES:
        bits = f"{_BIT_NAMES[source]}_bits({bits})"
    if target in _BIT_NAMES:
        return decode(target).format(f"bits_{_BIT_NAMES[target]}({bits})")
    return decode(target).format(f"({stored_as(target)}){bits}")


_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_INFIX |= {Op.EQ: "==", Op.LT: "<", Op.LE: "<="}
_LIBRARY = {Op.ABS: "fabs", Op.ROUND: "rint", Op.REM: "fmod"}
_OWN_IN_FP32 = (Op.EXP, Op.TANH, Op.ERF, Op.SIGMOID)


FAST_MATH = {
    Op.DIV: "fast_div({0}, {1})",
    Op.EXP: "fast_exp({0})",
    Op.TANH: "fast_tanh({0})",
    Op.ERF: "fast_erf({0})",
}
"""Quicker fp32 operations for a GPU, whose error is far below the rounding to fp16."""

ON_GPU = {(Op.MIN, "float"): "min_f32({0}, {1})", (Op.MAX, "float"): "max_f32({0}, {1})"}
"""The operations for which a GPU has one instruction that its compiler does not find."""

_PICK = "((u64){1} & -(u64){0}) | ((u64){2} & ((u64){0} - 1))"

BY_MASK = {
    **{
        (Op.SELECT, each): "pick_i32({0}, {1}, {2})"
        for each in ("i8", "u8", "i16", "u16", "i32", "u32")
    },
    (Op.SELECT, "i64"): _PICK,
    (Op.SELECT, "u64"): _PICK,
    (Op.SELECT, "double"): f"bits_f64({_PICK.format('{0}', 'f64_bits({1})', 'f64_bits({2})')})",
    (Op.SELECT, "float"): "pick_f32({0}, {1}, {2})",
    (Op.MIN, "float"): "min_f32({0}, {1})",
    (Op.MAX, "float"): "max_f32({0}, {1})",
}
"""The same operations for a CPU, without a branch that could stop a loop from vectorising."""


def operation(op: Op, dtype: DType) -> str:
    """`dtype` is that of the operands."""
    if op is Op.SELECT:
        return "{0} ? {1} : {2}"
    if op is Op.NEG and is_float(dtype):
        return "-{0}"
    if op in (Op.MIN, Op.MAX):
        wins = f"({{0}} {'<' if op is Op.MIN else '>'} {{1}})"
        return (
            f"({wins} | ({{0}} != {{0}})) ? {{0}} : {{1}}"
            if is_float(dtype)
            else f"{wins} ? {{0}} : {{1}}"
        )
    if not is_float(dtype) and (special := _on_integers(op, dtype)):
        return special
    if op in _INFIX:
        return f"{{0}} {_INFIX[op]} {{1}}"
    if dtype != F64 and op in _OWN_IN_FP32:
        return f"{op}_f32({{0}})"
    if op is Op.SIGMOID:
        return "1 / (1 + exp(-{0}))"
    name = _LIBRARY.get(op, op) + ("" if dtype == F64 else "f")
    return f"{name}({{0}}, {{1}})" if op in (Op.POW, Op.REM) else f"{name}({{0}})"


def _on_integers(op: Op, dtype: DType) -> str | None:
    """The operations that C leaves undefined for some operands, such as a divisor of zero.

    ONNX's integers wrap around, and C's signed ones may not overflow. So sums and products are
    computed as unsigned integers, of at least 32 bits so that C does not promote them to `int`.
    """
    signed, width = value_range(dtype)[0] < 0, dtype.itemsize * 8
    ctype, unsigned = computed_as(dtype), f"u{max(width, 32)}"
    negated = f"({ctype})-({unsigned}){{0}}"
    match op:
        case Op.ADD | Op.SUB | Op.MUL:
            return f"({ctype})(({unsigned}){{0}} {_INFIX[op]} ({unsigned}){{1}})"
        case Op.NEG:
            return negated
        case Op.NOT:
            return "{0} ^ 1" if dtype == BOOL else "~{0}"
        case Op.ABS:
            return f"{{0}} < 0 ? {negated} : {{0}}"
        case Op.DIV:
            return "{1} == 0 ? 0 : " + f"{{1}} == -1 ? {negated} : " * signed + "{0} / {1}"
        case Op.REM:
            return "{1} == 0 ? 0 : " + "{1} == -1 ? 0 : " * signed + "{0} % {1}"
        case Op.POW:
            return "whole_power({0}, {1})"
        case Op.SHL:
            return f"(u64){{1}} < {width} ? ({unsigned}){{0}} << {{1}} : 0"
        case Op.SHR:
            return f"(u64){{1}} < {width} ? {{0}} >> {{1}} : {'-({0} < 0)' if signed else '0'}"
    return None
