"""The one exception that the compiler raises."""

import errno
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


def classified(exception: Exception, stage: Stage) -> Error:
    """The exception itself if it is an `Error`, or else one that it is the cause of."""
    if isinstance(exception, Error):
        error = exception
    else:
        if isinstance(exception, MemoryError) or getattr(exception, "errno", 0) == errno.ENOMEM:
            error = Error(Category.OOM, str(exception) or "out of memory")
        else:
            error = Error(Category.INTERNAL, f"{type(exception).__name__}: {exception}")
        error.__cause__ = exception
    for each in (error, *error.blockers):
        each.stage = each.stage or stage
    return error


class During:
    """A context in which any exception becomes an `Error` that names the stage.

    It has no state, and so can be shared.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if isinstance(exception, Exception):
            error = classified(exception, self._stage)
            if error is not exception:
                raise error
