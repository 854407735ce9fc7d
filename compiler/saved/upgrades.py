"""Brings the rows of an older format up to the present one, before they are decoded."""

from collections.abc import Callable

from compiler.saved.encoding import Json


def upgraded(rows: list[Json], version: int) -> list[Json]:
    for upgrade in _UPGRADES[version - 1 :]:
        rows = upgrade(rows)
    return rows


def _from_format_1(rows: list[Json]) -> list[Json]:
    def upgrade(row: Json) -> Json:
        match row:
            case ["object", "Stretch", fields]:
                fields["limited"] = fields.pop("largest")
                return ["object", "LaunchSequence", fields]
            case ["object", "Repeat", fields]:
                return ["object", "HostLoop", fields]
        return row

    return [upgrade(row) for row in rows]


_UPGRADES: tuple[Callable[[list[Json]], list[Json]], ...] = (_from_format_1,)
"""The first takes format 1 to format 2, and so on."""
