"""Brings stored signatures up to date, for a migration that follows a change of their rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from reports.signatures import signature_key

# Not the tables of `schema`, which may have columns that an old database does not have yet.
_FAILURE = ("model", "status", "stage", "category", "message")
_results = sa.table(
    "results",
    *map(sa.column, ("id", "signature", "operator", *_FAILURE)),
    sa.column("blockers", sa.JSON),
)
_known = sa.table(
    "known_failures", *map(sa.column, ("signature", "since", "url", "note", "expires"))
)


def update_signatures(connection: sa.Connection) -> None:
    """Computes each failure's signature again, and moves known failures to the new signatures.

    First-seen dates follow, since they are read from the results.
    """
    changed: list[dict[str, object]] = []
    renamings: set[tuple[str, str]] = set()
    for row in connection.execute(sa.select(_results).where(_results.c.signature.is_not(None))):
        failure = (getattr(row, name) for name in (*_FAILURE, "blockers", "operator"))
        key = signature_key(*failure) or ""
        renamings.add((row.signature, key))
        if key != row.signature:
            changed.append({"changed_id": row.id, "key": key})
    if not changed:
        return
    update = _results.update().where(_results.c.id == sa.bindparam("changed_id"))
    connection.execute(update.values(signature=sa.bindparam("key")), changed)

    query = sa.select(_known).order_by(_known.c.since)
    entries = {row["signature"]: dict(row) for row in connection.execute(query).mappings()}
    successors = _successors(renamings, entries)
    moved = {
        new: entry | {"signature": new}
        for old, entry in entries.items()
        for new in successors.get(old) or [old]
    }
    connection.execute(_known.delete())
    if moved:
        connection.execute(_known.insert(), list(moved.values()))


def _successors(
    renamings: Iterable[tuple[str, str]], known: Mapping[str, object]
) -> dict[str, set[str]]:
    """For each old signature, the new ones that stand for the same failures."""
    successors = defaultdict(set)
    for old_key, new_key in renamings:
        old, new = set(old_key.split()), set(new_key.split())
        for signature in old & new:
            successors[signature].add(signature)
        # Among several changed causes of one result, which became which is not known. They carry
        # over together or not at all, so that no entry comes to excuse a failure that it did not.
        if all(signature in known for signature in old - new):
            for signature in old - new:
                successors[signature] |= new - old
    return successors
