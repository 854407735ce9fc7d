"""The ways in which getting a model fails."""

from typing import Literal

Category = Literal["invalid_model", "download", "limit"]
Stage = Literal["fetch", "parse", "run"]


class SourceError(ValueError):
    """A source, list or setting that is wrong as written, so that no sweep should start."""


class FetchError(Exception):
    """One model cannot be had. `transient` says that the model is not to blame: try again."""

    def __init__(
        self,
        message: str,
        category: Category = "invalid_model",
        stage: Stage = "fetch",
        transient: bool = False,
    ) -> None:
        super().__init__(message, category, stage, transient)
        self.message = message
        self.category = category
        self.stage = stage
        self.transient = transient

    def __str__(self) -> str:
        return self.message


class HintError(FetchError):
    """What the user said of a model's inputs does not fit it. The model is not to blame."""
