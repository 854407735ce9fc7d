"""Branches, rule versions, batches, task accuracy, time by kernel, and acceptances."""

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
    op.add_column("details", sa.Column("kernel_times", sa.JSON(none_as_null=True)))
    sqlite = op.get_bind().dialect.name == "sqlite"
    if sqlite:
        _delete_orphans()
        # SQLite changes a constraint by replacing the table, and the drop cascades to these.
        op.execute("CREATE TABLE kept_details AS SELECT * FROM details")
    _extend_results()
    if sqlite:
        op.execute("INSERT OR IGNORE INTO details SELECT * FROM kept_details")
        op.execute("DROP TABLE kept_details")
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
        sa.Column("batch", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("level", sa.Double),
        sa.Column("signature", sa.Text),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
    )
    if sqlite:
        _cascade_with_triggers()
    update_signatures(op.get_bind())


def _extend_results() -> None:
    with op.batch_alter_table("results") as table:
        table.add_column(sa.Column("series_batch", sa.Integer, nullable=False, server_default="1"))
        for name in ("fixed_batch", "tuned"):
            table.add_column(sa.Column(name, sa.Boolean))
        table.add_column(sa.Column("tags", sa.JSON(none_as_null=True)))
        for name in ("dataset_sha256", "exporter"):
            table.add_column(sa.Column(name, sa.Text))
        for name in ("rules_version", "batch"):
            table.add_column(sa.Column(name, sa.Integer))
        for name in ("latency_min_ms", "throughput", "top1", "top5", "agreement"):
            table.add_column(sa.Column(name, sa.Double))
        table.drop_constraint("results_series", type_="unique")
        series = ["model", "target", "precision", "engine", "hardware", "series_batch"]
        table.create_unique_constraint("results_series", ["run_id", *series])


def _delete_orphans() -> None:
    """SQLite ignores foreign keys unless a connection turns them on, and its shell does not."""
    for parent, child, key in _CASCADES:
        op.execute(f"DELETE FROM {child} WHERE {key} NOT IN (SELECT id FROM {parent})")


def _cascade_with_triggers() -> None:
    """SQLite reuses the id of a deleted row, so the next run would inherit orphaned results."""
    for parent, child, key in _CASCADES:
        op.execute(
            f"CREATE TRIGGER delete_{child} AFTER DELETE ON {parent} "
            f"BEGIN DELETE FROM {child} WHERE {key} = old.id; END"
        )
