"""Whatever goes wrong in a stage leaves it as an `Error` that names the stage."""

import errno

from compiler.errors import Category, Error, Stage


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
    """A context that classifies what is raised in it. It has no state, and so can be shared."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if isinstance(exception, Exception):
            error = classified(exception, self._stage)
            if error is not exception:
                raise error
