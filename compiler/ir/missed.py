"""The fast paths that a compilation could not take, with the reasons."""

from compiler.ir.graph import Origin


class MissedFastPaths:
    """Any stage may add to it. Its sentences become `Program.missed_fast_paths`."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, origin: Origin | None, what: str, reason: str) -> None:
        self._add(str(origin or "a generated node"), what, reason)

    def add_input(self, name: str, what: str, reason: str) -> None:
        self._add(f"input {name!r}", what, reason)

    def _add(self, place: str, what: str, reason: str) -> None:
        self._places.setdefault(f"{what}, because {reason}", []).append(place)

    def sentences(self) -> tuple[str, ...]:
        """One for each reason, which names the first node or input that it applies to."""
        return tuple(
            f"{text} ({first}{f' and {len(rest)} more' if rest else ''})"
            for text, (first, *rest) in self._places.items()
        )
