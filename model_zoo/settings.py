"""Where models are kept and where they come from."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from model_zoo.errors import SourceError
from model_zoo.sizes import parse_size

WeightStripper = Callable[[memoryview], bytes]


@dataclass(frozen=True, kw_only=True)
class Settings:
    cache: Path | None = None
    """None stands for each node's own default, so that settings can travel to a cluster."""

    limit: int | None = None
    """The cache's cap in bytes. None: half of the room that its disk can offer."""

    mirror: Path | None = None
    """A folder with the zoo's paths, which `zoo:` sources read in place of the hub."""

    offline: bool = False

    strip_weights: WeightStripper = bytes
    """Turns a model's bytes into those of the model without the data of its large tensors.

    The protobuf library can only decode a whole file, so by default reading a model's graph needs
    memory for its weights. The farm passes the compiler's reader, which skips over them.
    """

    @classmethod
    def from_environment(
        cls,
        *,
        cache: Path | None = None,
        limit: int | None = None,
        mirror: Path | None = None,
        offline: bool | None = None,
        strip_weights: WeightStripper = bytes,
    ) -> Self:
        """The given settings, with the environment's for those that are left out."""
        if limit is None and (text := os.environ.get("FARM_CACHE_LIMIT")):
            try:
                limit = parse_size(text)
            except ValueError as error:
                raise SourceError(f"FARM_CACHE_LIMIT: {error}") from None
        if mirror is None and (folder := os.environ.get("FARM_ZOO_MIRROR")):
            mirror = Path(folder)
        hub_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in {"1", "ON", "YES", "TRUE"}
        return cls(
            cache=cache and cache.expanduser().absolute(),
            limit=limit,
            mirror=mirror and mirror.expanduser().absolute(),
            offline=bool(offline) or hub_offline,
            strip_weights=strip_weights,
        )

    @property
    def cache_folder(self) -> Path:
        """The cache on the node that asks."""
        if self.cache is not None:
            return self.cache
        if folder := os.environ.get("FARM_CACHE"):
            return Path(folder).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-zoo-farm"
