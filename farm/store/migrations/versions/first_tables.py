"""Runs, pending jobs, results and known failures."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", Id, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("started", sa.DateTime, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("commit", sa.Text),
        sa.Column("dirty", sa.Boolean),
        sa.Column("versions", sa.JSON, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("jobs", sa.Integer, nullable=False),
        sa.Column("rerun_of", sa.Text),
        sa.Column("finished", sa.DateTime),
        sa.Column("heartbeat", sa.DateTime),
        sa.Column("host", sa.Text),
        sa.Column("pid", sa.Integer),
        sa.UniqueConstraint("name", name="runs_name"),
    )
    op.create_table(
        "pending_jobs",
        sa.Column("run_id", Id, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("job", sa.JSON, nullable=False),
    )
    op.create_table(
        "results",
        sa.Column("id", Id, primary_key=True),
        sa.Column("run_id", Id, sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        sa.Column("precision", sa.Text, nullable=False),
        sa.Column("engine", sa.Text, nullable=False),
        sa.Column("hardware", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("stage", sa.Text),
        sa.Column("category", sa.Text),
        sa.Column("signature", sa.Text),
        sa.Column("compile_s", sa.Double),
        sa.Column("latency_ms", sa.Double),
        sa.Column("rel_error", sa.Double),
        sa.Column("cores", sa.Integer),
        sa.Column("peak_memory_bytes", sa.BigInteger),
        sa.Column("peak_device_bytes", sa.BigInteger),
        sa.Column("program_size", sa.BigInteger),
        sa.Column("recompiles", sa.Integer),
        sa.Column("spills", sa.Integer),
        sa.Column("reference", sa.Text),
        sa.Column("weak_reference", sa.Boolean),
        sa.Column("rule", sa.Text),
        sa.Column("tolerance", sa.Double),
        sa.Column("shapes", sa.JSON),
        sa.Column("model_sha256", sa.Text),
        sa.Column("code_hash", sa.Text),
        sa.Column("source", sa.Text),
        sa.Column("host", sa.Text),
        sa.Column("toolchain", sa.Text),
        sa.Column("driver", sa.Text),
        sa.Column("attempts", sa.Integer),
        sa.Column("duration_s", sa.Double),
        sa.Column("signal", sa.Text),
        sa.Column("operator", sa.Text),
        sa.Column("node", sa.Text),
        sa.Column("pass_name", sa.Text),
        sa.Column("message", sa.Text),
        sa.Column("blockers", sa.JSON),
        sa.UniqueConstraint(
            "run_id", "model", "target", "precision", "engine", "hardware", name="results_series"
        ),
    )
    op.create_index("results_model", "results", ["model", "run_id"])
    failed = sa.text("signature IS NOT NULL")
    op.create_index(
        "results_failed",
        "results",
        ["signature", "run_id"],
        sqlite_where=failed,
        postgresql_where=failed,
    )

    op.create_table(
        "details",
        sa.Column(
            "result_id", Id, sa.ForeignKey("results.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("latency_samples_ms", sa.JSON),
        sa.Column("stage_seconds", sa.JSON),
        sa.Column("host_operators", sa.JSON),
        sa.Column("checked_shapes", sa.JSON),
        sa.Column("outputs", sa.JSON),
        sa.Column("kernels", sa.JSON),
        sa.Column("log", sa.Text),
    )

    op.create_table(
        "known_failures",
        sa.Column("signature", sa.Text, primary_key=True),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("url", sa.Text),
        sa.Column("note", sa.Text),
        sa.Column("expires", sa.DateTime),
    )
