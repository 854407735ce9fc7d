"""The fast paths that a compilation could not take, with the reasons."""

from compiler.ir.graph import Origin


class MissedFastPaths:
    """Any stage may add to it. Its sentences become `Program.missed_fast_paths`."""

    def __init__(self) -> None:
        self._origins: dict[str, list[Origin | None]] = {}

    def add(self, origin: Origin | None, what: str, reason: str) -> None:
        self._origins.setdefault(f"{what}, because {reason}", []).append(origin)

    def sentences(self) -> tuple[str, ...]:
        """One for each reason, which names the first node that it applies to."""
        return tuple(
            f"{text} ({first or 'a generated node'}{f' and {len(rest)} more' if rest else ''})"
            for text, (first, *rest) in self._origins.items()
        )
