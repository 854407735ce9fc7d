"""Branches, the version of the verdict rules, the fastest sample, and acceptances."""

import sqlalchemy as sa
from alembic import op

from farm.store.signatures import update_signatures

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
    op.add_column("results", sa.Column("latency_min_ms", sa.Double))
    sqlite = op.get_bind().dialect.name == "sqlite"
    samples = "json_each" if sqlite else "json_array_elements_text"
    op.execute(
        "UPDATE results SET rules_version = 1, latency_min_ms = ("
        "SELECT min(CAST(value AS DOUBLE PRECISION)) "
        f"FROM details, {samples}(latency_samples_ms) WHERE result_id = results.id)"
    )
    op.create_table(
        "acceptances",
        *(
            sa.Column(name, sa.Text, primary_key=True)
            for name in ("model", "target", "precision", "hardware", "engine", "kind")
        ),
        sa.Column("level", sa.Double),
        sa.Column("signature", sa.Text),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
    )
    if sqlite:
        _cascade_with_triggers()
    update_signatures(op.get_bind())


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
