"""The tables of today. A change here needs a migration; a test holds the two together."""

from datetime import UTC, datetime

import sqlalchemy as sa

REVISION = "0002"
"""The newest migration."""


class Instant(sa.TypeDecorator[datetime]):
    """A time with its zone, kept as UTC. SQLite would drop the zone."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


Json = sa.JSON(none_as_null=True)
# SQLite numbers rows by itself only where the key's type is spelled INTEGER.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

SERIES = ("model", "target", "precision", "engine", "hardware", "series_batch")
"""The columns that tell the results of one run apart."""

metadata = sa.MetaData()

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("started", Instant, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("commit", sa.Text),
    sa.Column("dirty", sa.Boolean),
    sa.Column("versions", Json, nullable=False),
    sa.Column("options", Json, nullable=False),
    sa.Column("jobs", sa.Integer, nullable=False),
    sa.Column("rerun_of", sa.Text),
    sa.Column("finished", Instant),
    sa.Column("heartbeat", Instant),
    sa.Column("host", sa.Text),
    sa.Column("pid", sa.Integer),
    sa.Column("branch", sa.Text),
    sa.UniqueConstraint("name", name="runs_name"),
)

# A job leaves this table in the transaction that stores its result. So it has exactly one, and
# what is here is what `--resume` runs.
pending_jobs = sa.Table(
    "pending_jobs",
    metadata,
    sa.Column("run_id", Id, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("job", Json, nullable=False),
)

# What reports scan by the hundred thousand. Anything bulky belongs in `details`.
results = sa.Table(
    "results",
    metadata,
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
    sa.Column("latency_min_ms", sa.Double),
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
    sa.Column("rules_version", sa.Integer),
    sa.Column("shapes", Json),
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
    sa.Column("blockers", Json),
    sa.Column("series_batch", sa.Integer, nullable=False, server_default="1"),
    sa.Column("batch", sa.Integer),
    sa.Column("fixed_batch", sa.Boolean),
    sa.Column("tuned", sa.Boolean),
    sa.Column("throughput", sa.Double),
    sa.Column("top1", sa.Double),
    sa.Column("top5", sa.Double),
    sa.Column("agreement", sa.Double),
    sa.Column("dataset_sha256", sa.Text),
    sa.Column("exporter", sa.Text),
    sa.Column("tags", Json),
    sa.UniqueConstraint("run_id", *SERIES, name="results_series"),
    sa.Index("results_model", "model", "run_id"),
)

FAILED = sa.text("signature IS NOT NULL")
sa.Index(
    "results_failed",
    results.c.signature,
    results.c.run_id,
    sqlite_where=FAILED,
    postgresql_where=FAILED,
)

details = sa.Table(
    "details",
    metadata,
    sa.Column("result_id", Id, sa.ForeignKey("results.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("latency_samples_ms", Json),
    sa.Column("stage_seconds", Json),
    sa.Column("host_operators", Json),
    sa.Column("checked_shapes", Json),
    sa.Column("outputs", Json),
    sa.Column("kernels", Json),
    sa.Column("log", sa.Text),
    sa.Column("kernel_times", Json),
)

DETAIL_FIELDS = tuple(column.name for column in details.c if not column.primary_key)

known_failures = sa.Table(
    "known_failures",
    metadata,
    sa.Column("signature", sa.Text, primary_key=True),
    sa.Column("since", Instant, nullable=False),
    sa.Column("url", sa.Text),
    sa.Column("note", sa.Text),
    sa.Column("expires", Instant),
)

acceptances = sa.Table(
    "acceptances",
    metadata,
    *(
        sa.Column(name, sa.Text, primary_key=True)
        for name in ("model", "target", "precision", "hardware", "engine", "kind")
    ),
    sa.Column("batch", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("level", sa.Double),
    sa.Column("signature", sa.Text),
    sa.Column("since", Instant, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
)
