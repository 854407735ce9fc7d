"""A run's branch, a result's version of the verdict rules, and deletions that always cascade."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# The parent table, the child table, and the child's foreign key.
_CASCADES = [
    ("runs", "pending_jobs", "run_id"),
    ("runs", "results", "run_id"),
    ("results", "details", "result_id"),
]


def upgrade() -> None:
    op.add_column("runs", sa.Column("branch", sa.Text))
    op.add_column("results", sa.Column("rules_version", sa.Integer))
    op.execute("UPDATE results SET rules_version = 1")
    if op.get_bind().dialect.name == "sqlite":
        _cascade_with_triggers()


def _cascade_with_triggers() -> None:
    """SQLite ignores foreign keys unless a connection turns them on, and its shell does not.

    It also reuses the id of a deleted row, so the next run would inherit any orphaned results.
    """
    for parent, child, key in _CASCADES:
        op.execute(f"DELETE FROM {child} WHERE {key} NOT IN (SELECT id FROM {parent})")
        op.execute(
            f"CREATE TRIGGER delete_{child} AFTER DELETE ON {parent} "
            f"BEGIN DELETE FROM {child} WHERE {key} = old.id; END"
        )
