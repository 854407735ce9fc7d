"""`farm known`."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated

import typer

from farm.commands.options import Database, Format, TextOrJson, open_store, print_json
from farm.commands.reporting import emit
from farm.errors import UsageError
from farm.history import History, usage_errors
from reports.formats.data import known_json
from reports.formats.document import Section
from reports.known import Known
from reports.when import parse_expiry

app = typer.Typer()

Signature = Annotated[str, typer.Argument(help="As `farm triage` prints it, or its beginning.")]


@app.command()
def add(
    signature: Signature,
    url: Annotated[str | None, typer.Option(help="Where the failure is tracked.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="30d, or the last day. Default: never.")
    ] = None,
    note: Annotated[str | None, typer.Option(help="A few words for whoever meets it next.")] = None,
    db: Database = None,
) -> None:
    """Quiet a failure until it changes, expires, or returns after a fix."""
    with open_store(db) as store:
        history = History(store)
        with usage_errors():
            end = parse_expiry(expires, history.now) if expires else None
        signature = complete(signature, history.first_seen(), "no stored failure", "triage")
        since = history.runs[-1].started
        entry = Known(signature=signature, since=since, url=url, note=note, expires=end)
        store.add_known_failure(entry)
    if entry.expired(history.now):
        print(f"{signature} is stored, but quiets nothing: its expiry, {_expiry(entry)}, is past.")
    else:
        print(f"{signature} is known" + (f" until {_expiry(entry)}." if end else "."))


@app.command("list")
def list_(form: Format = TextOrJson.TEXT, db: Database = None) -> None:
    """List the entries."""
    with open_store(db) as store:
        entries = store.known_failures()
    now = datetime.now(UTC)
    if form is TextOrJson.JSON:
        print_json([known_json(entry) | {"expired": entry.expired(now)} for entry in entries])
        return
    rows = [
        [e.signature, _expiry(e) + " (expired)" * e.expired(now), e.url or "-", e.note or ""]
        for e in entries
    ]
    emit(
        [Section(f"Known failures ({len(rows)})", (), ["signature", "until", "url", "note"], rows)]
    )


@app.command()
def remove(signature: Signature, db: Database = None) -> None:
    """Let a failure be reported again."""
    with open_store(db) as store:
        entries = [entry.signature for entry in store.known_failures()]
        signature = complete(signature, entries, "no entry", "known list")
        store.remove_known_failure(signature)
    print(f"{signature} is no longer known.")


def complete(typed: str, signatures: Collection[str], nothing: str, command: str) -> str:
    start = typed.strip().lower()
    found = sorted(each for each in signatures if start and each.startswith(start))
    if not found:
        raise UsageError(f"{nothing} has the signature {typed!r}; `farm {command}` shows them")
    if len(found) > 1:
        raise UsageError(f"{typed!r} begins several signatures: {', '.join(found)}")
    return found[0]


def _expiry(entry: Known) -> str:
    return f"{entry.expires.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if entry.expires else "no end"
