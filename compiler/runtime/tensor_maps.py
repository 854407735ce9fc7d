"""Tensor maps as kernel parameters.

A tensor map holds an address and sizes, which change from run to run. It is passed by value, so the
driver copies it with the other arguments, and a recorded graph keeps the one that it was made with.
"""

import ctypes

from compiler.ir.dims import Dim
from compiler.plan import Launch, TensorMap
from compiler.runtime.device import Words
from compiler.runtime.driver import TENSOR_MAP_BYTES, Driver


class TensorMapParameter:
    """Host memory that holds one tensor map of a launch, encoded for the launch's arguments."""

    def __init__(self, driver: Driver, launch: Launch, tensor_map: TensorMap, start: int) -> None:
        """`start` is where the launch's words begin, with its number of blocks."""
        self._driver = driver
        self._map = tensor_map
        self._start = start
        self._buffer_word = start + 1 + tensor_map.buffer
        first_size = start + 1 + len(launch.buffers)
        self._size_words = {dim: first_size + launch.sizes.index(dim) for dim in tensor_map.open}
        self._encoded_for: list[int] = []
        self._memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES)
        self.address = ctypes.addressof(self._memory)

    def update(self, words: Words) -> None:
        """Encodes the map again if its address or one of its sizes has changed."""
        arguments = [words[at] for at in (self._buffer_word, *self._size_words.values())]
        # A launch without blocks is skipped, and its tensor may be empty, which no map can be.
        if arguments == self._encoded_for or words[self._start] <= 0:
            return

        def value(dim: Dim) -> int:
            return dim if isinstance(dim, int) else words[self._size_words[dim]]

        self._memory.raw = self._driver.encode_tensor_map(
            self._map,
            words[self._buffer_word] + value(self._map.offset),
            [value(size) for size in self._map.sizes],
            [value(stride) for stride in self._map.strides],
        )
        self._encoded_for = arguments
