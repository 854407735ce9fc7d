"""Schemas for ONNX Runtime's own operators, which the `onnx` package does not know.

    @contrib("Scale(x, factor?: F; axis: int64) -> y, norm?", groups=int, epsilon=1e-5)
    def scale(b: Builder, node: Node) -> list[Value]: ...

The node is then checked as a standard one is, and its importer sees the defaults.

In the signature, `?` marks what may be left out, and `*` the inputs from there on. A type is one
element type, or a variable from `_TYPE_VARIABLES`, to which a digit may be added. Inputs with the
same variable must have the same type. An attribute is given by its default, or by a type from
`_ATTRIBUTE_TYPES`.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from onnx import helper
from onnx.defs import OpSchema

from compiler.frontend.domains import MICROSOFT
from compiler.frontend.registry import Importer, operator
from compiler.frontend.schemas import add_schema

_F = TypeVar("_F", bound=Importer)

_FLOATS = ("float", "float16", "bfloat16", "double")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64))
_SMALL_FLOATS = ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1")
_TYPE_VARIABLES = {
    "F": _FLOATS,
    "I": ("int32", "int64"),
    "Q": ("int8", "uint8"),
    "T": (*_FLOATS, *_INTEGERS, *_SMALL_FLOATS, "bool", "string"),
}

_KIND = OpSchema.AttrType
_ATTRIBUTE_TYPES: dict[Any, tuple[OpSchema.AttrType, bool]] = {
    int: (_KIND.INT, True),
    str: (_KIND.STRING, True),
    int | None: (_KIND.INT, False),
    float | None: (_KIND.FLOAT, False),
    str | None: (_KIND.STRING, False),
    list[int]: (_KIND.INTS, False),
    list[float]: (_KIND.FLOATS, False),
    list[str]: (_KIND.STRINGS, False),
}
"""The kind of each, and whether a node must have the attribute."""

_OPTION = OpSchema.FormalParameterOption
_OPTIONS = {"": _OPTION.Single, "?": _OPTION.Optional, "*": _OPTION.Variadic}


def contrib(signature: str, domain: str = MICROSOFT, /, **attributes: Any) -> Callable[[_F], _F]:
    """Register an importer, and the schema of its operator."""
    name, inputs, outputs = re.split(r"\(|\)\s*->", signature)
    formals = [formal for group in inputs.split(";") for formal in _formals(*group.split(":"))]
    variables = {"T", *(each.type_str for each in formals if each.type_str[0].isupper())}
    schema = OpSchema(
        name,
        domain,
        1,
        inputs=formals,
        outputs=_formals(outputs, "T"),
        type_constraints=[
            (each, [f"tensor({element})" for element in _TYPE_VARIABLES[each[0]]], "")
            for each in variables
        ],
        attributes=[_attribute(*each) for each in attributes.items()],
    )
    add_schema(schema)
    return operator(name, domain=domain)


def _formals(names: str, element: str) -> list[OpSchema.FormalParameter]:
    element = element.strip()
    type_name = element if element[0].isupper() else f"tensor({element})"
    return [
        OpSchema.FormalParameter(
            name, type_name, param_option=_OPTIONS[mark], is_homogeneous=mark != "*"
        )
        for name, mark in re.findall(r"(\w+)([?*]?)", names)
    ]


def _attribute(name: str, declared: Any) -> OpSchema.Attribute:
    if declared in _ATTRIBUTE_TYPES:
        kind, required = _ATTRIBUTE_TYPES[declared]
        return OpSchema.Attribute(name, kind, required=required)
    return OpSchema.Attribute(name, helper.make_attribute(name, declared))
