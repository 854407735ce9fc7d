"""Predicts the next run of a launch sequence, so that the host can prepare it ahead of time."""


class Forecast:
    """It expects each size to change as it did last, as the length of a decoder's cache does.

    It expects the addresses of the run before the last, because a caller that holds one result
    while it asks for the next makes two blocks of memory take turns.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.addresses: list[int] = []
        self._last_sizes: list[int] = []
        self._last_addresses: list[int] = []

    def observe(self, sizes: list[int], addresses: list[int]) -> bool:
        """Predicts the run after this one. Returns whether it was right about this one."""
        if sizes == self._last_sizes:
            return False
        was_right = sizes == self.sizes and addresses == self.addresses
        self.sizes = [2 * new - old for new, old in zip(sizes, self._last_sizes, strict=False)]
        self.addresses = self._last_addresses
        self._last_sizes, self._last_addresses = sizes, addresses
        return was_right and min(self.sizes) >= 0
