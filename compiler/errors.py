"""The one exception that the compiler raises."""

from collections.abc import Sequence
from enum import StrEnum


class Stage(StrEnum):
    PARSE = "parse"
    OPTIMIZE = "optimize"
    CODEGEN = "codegen"
    RUN = "run"


class Category(StrEnum):
    INVALID_MODEL = "invalid_model"
    UNSUPPORTED_OPERATOR = "unsupported_operator"
    UNSUPPORTED_ATTRIBUTE = "unsupported_attribute"
    UNSUPPORTED_TYPE = "unsupported_type"
    SHAPE = "shape"
    LIMIT = "limit"
    TOOLCHAIN = "toolchain"
    DEVICE = "device"
    OOM = "oom"
    INTERNAL = "internal"


class Error(Exception):
    """A refusal or a failure, classified.

    Whoever raises it gives the category and the cause. The layers that it passes through fill in
    what they know: the stage, the ONNX node and the pass. `blockers` lists every reason for which
    a model is refused, when there is more than one.
    """

    def __init__(
        self,
        category: Category,
        message: str,
        *,
        stage: Stage | None = None,
        operator: str | None = None,
        node: str | None = None,
        pass_name: str | None = None,
        blockers: Sequence["Error"] = (),
    ) -> None:
        super().__init__(category, message)
        self.category = category
        self.message = message
        self.stage = stage
        self.operator = operator
        self.node = node
        self.pass_name = pass_name
        self.blockers = tuple(blockers)

    def __str__(self) -> str:
        if self.blockers:
            return f"{self.message}: " + "; ".join(map(str, self.blockers))
        place = [self.operator] if self.operator else []
        if self.node:
            place.append(f"node {self.node!r}")
        if self.pass_name:
            place.append(f"in pass {self.pass_name}")
        return f"{' '.join(place)}: {self.message}" if place else self.message
