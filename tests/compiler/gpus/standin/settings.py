"""What the stand-in pretends to be, from the environment."""

import os
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    cards: list[str]
    """STANDIN_CARDS, with commas between, of which the visibility variables pick some."""
    memory_bytes: int
    """STANDIN_MEMORY"""
    faulty_kernels: str
    """STANDIN_FAULT: kernels whose name holds this get a null pointer as their first argument."""
    abort_on_fault: bool
    """As in the real runtime, unless HIP_SKIP_ABORT_ON_GPU_ERROR is 1."""
    records: Path
    """Holds the source of each code object."""


@cache
def settings():
    variable = os.environ.get
    cards = variable("STANDIN_CARDS", "gfx942:sramecc+:xnack-").replace(",", " ").split()
    for visible in (
        variable("ROCR_VISIBLE_DEVICES"),
        variable("HIP_VISIBLE_DEVICES", variable("CUDA_VISIBLE_DEVICES")),
    ):
        if visible is not None:
            numbered = {str(number): card for number, card in enumerate(cards)}
            valid = takewhile(numbered.__contains__, visible.split(","))
            cards = [numbered[each] for each in dict.fromkeys(valid)]
    return Settings(
        cards,
        int(variable("STANDIN_MEMORY", 4 << 30)),
        variable("STANDIN_FAULT", ""),
        variable("HIP_SKIP_ABORT_ON_GPU_ERROR") != "1",
        Path(os.environ["ROCM_PATH"], "records"),
    )
