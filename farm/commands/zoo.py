"""`farm zoo`: the models that there are, and this node's cache of them."""

import dataclasses
import sys
import time
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from typing import Annotated, Any

import typer

import model_zoo
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.commands.reporting import emit
from farm.commands.sweep import history_of
from farm.commands.sweep_flags import ConfigFile, flag
from farm.config import Config, load_config
from farm.errors import FarmError, UsageError
from farm.sweep import plan
from farm.text import one_line
from model_zoo import format_size
from reports.figures import counted
from reports.formats.document import Section

app = typer.Typer(help="List and download models, and prune the cache.", rich_markup_mode=None)

_DAY_S = 24 * 3600

Sources = Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...", help="As for a sweep.")]
Name = Annotated[list[str] | None, flag("GLOB", "Only these models.", "--name", "--model")]
Exclude = Annotated[list[str] | None, flag("GLOB", "Not these models.")]
Tag = Annotated[list[str] | None, flag("TAG", "Only models with all these tags.", "--tag")]
OpsetBound = Annotated[str | None, flag("N", "A bound on the opset.")]
SizeBound = Annotated[str | None, flag("SIZE", "A bound on the model's size, such as 500M.")]
LastStatus = Annotated[
    list[str] | None, flag("LIST", "Only models with a job that last ended so; or failed, or new.")
]
CacheFolder = Annotated[str | None, flag("DIR", "The folder of downloaded models.")]
CacheLimit = Annotated[str | None, flag("SIZE", "The cap on that folder.")]
Mirror = Annotated[str | None, flag("DIR", "A copy of the zoo, in place of the hub.")]


@app.command("list")
def list_(
    sources: Sources = None,
    name: Name = None,
    exclude: Exclude = None,
    tag: Tag = None,
    min_opset: OpsetBound = None,
    max_opset: OpsetBound = None,
    min_size: SizeBound = None,
    max_size: SizeBound = None,
    last_status: LastStatus = None,
    cached: Annotated[bool, flag("", "Only models that this node has.", "--cached")] = False,
    cache: CacheFolder = None,
    mirror: Mirror = None,
    offline: Annotated[bool | None, flag("", "Use the last listing.", "--offline")] = None,
    config_file: ConfigFile = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """List the models of each SOURCE (default: zoo:all). No model is downloaded."""
    sources = sources or ["zoo:all"]
    config = _config(locals())
    settings = plan.zoo_settings(config)
    found = [(ref, model_zoo.is_cached(ref, settings)) for ref in _models(config)]
    found = [(ref, held) for ref, held in found if held or not cached]
    if output is TextOrJson.JSON:
        print_json([_as_json(ref, held) for ref, held in found])
        return
    rows = [
        (ref.name, str(ref.opset or "-"), format_size(ref.size), "yes" * held, " ".join(ref.tags))
        for ref, held in found
    ]
    total = format_size(sum(ref.size for ref, _ in found))
    missing = format_size(sum(ref.download_size for ref, held in found if not held))
    title = f"{counted(len(found), 'model')}, {total}; {missing} to download"
    with_data = sum(model_zoo.has_test_data(ref) for ref, _ in found)
    note = f"{with_data:,} with stored test data; the rest are checked on generated inputs."
    emit([Section(title, [note], header=("name", "opset", "size", "cached", "tags"), rows=rows)])


@app.command()
def pull(
    sources: Sources = None,
    name: Name = None,
    exclude: Exclude = None,
    tag: Tag = None,
    min_opset: OpsetBound = None,
    max_opset: OpsetBound = None,
    min_size: SizeBound = None,
    max_size: SizeBound = None,
    last_status: LastStatus = None,
    cache: CacheFolder = None,
    cache_limit: CacheLimit = None,
    mirror: Mirror = None,
    parallel: Annotated[int, typer.Option(min=1, max=64, help="Downloads at once.")] = 4,
    config_file: ConfigFile = None,
    db: Database = None,
) -> None:
    """Bring into this node's cache the models that `farm sweep` would take with these flags."""
    config = _config(locals())
    settings = plan.zoo_settings(config)
    refs = _models(config)
    _check_room(refs, settings)
    if errors := _pull_all(refs, settings, parallel):
        kind = FarmError if any(error.category == "download" for error in errors) else UsageError
        raise kind(f"{len(errors)} of {counted(len(refs), 'model')} could not be pulled")
    if evicted := [ref for ref in refs if not model_zoo.is_cached(ref, settings)]:
        raise UsageError(f"{counted(len(evicted), 'model')} did not fit; raise --cache-limit")
    print(f"{counted(len(refs), 'model')} ready; the cache is {settings.cache_folder}")


@app.command()
def prune(
    cache: CacheFolder = None,
    cache_limit: CacheLimit = None,
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="Also remove what has lain unused for so long.")
    ] = None,
    everything: Annotated[bool, flag("", "Remove every model and reference.", "--all")] = False,
    config_file: ConfigFile = None,
) -> None:
    """Shrink the cache to its cap, least recently used first. What a job is using stays."""
    store = model_zoo.Cache(plan.zoo_settings(_config(locals())))
    stale = store.entries() if everything or unused_days is not None else []
    if not everything and unused_days is not None:
        stale = [entry for entry in stale if entry.last_used <= time.time() - unused_days * _DAY_S]
    try:
        removed = [entry for entry in stale if store.evict(entry.key)] + store.make_room()
    except OSError as error:
        raise FarmError(f"cannot prune {store.root}: {error}") from None
    freed, left = (sum(entry.size for entry in part) for part in (removed, store.entries()))
    print(f"freed {format_size(freed)}; {format_size(left)} remain in {store.root}")


def _config(arguments: Mapping[str, Any]) -> Config:
    keys = {field.name for field in dataclasses.fields(Config)}
    flags = {key: arguments[key] for key in keys & arguments.keys() if arguments[key] != []}
    return load_config(arguments["config_file"]).with_flags(flags)


def _models(config: Config) -> list[model_zoo.ModelRef]:
    refs = plan.select_models(config)
    if not config.last_status:
        return refs
    wanted = {job.model.name for job in plan.plan_jobs(config, refs, history_of(config))}
    return [ref for ref in refs if ref.name in wanted]


def _as_json(ref: model_zoo.ModelRef, cached: bool) -> dict[str, object]:
    return {
        "name": ref.name,
        "source": ref.source,
        "path": ref.path,
        "opset": ref.opset,
        "bytes": ref.size,
        "download_bytes": ref.download_size,
        "sha256": ref.sha256,
        "tags": ref.tags,
        "cached": cached,
        "test_data": model_zoo.has_test_data(ref),
    }


def _check_room(refs: list[model_zoo.ModelRef], settings: model_zoo.Settings) -> None:
    cache = model_zoo.Cache(settings)
    limit = cache.limit(used=sum(entry.size for entry in cache.entries()))
    needed = sum(ref.size for ref in refs if ref.origin is not model_zoo.Origin.LOCAL)
    if needed > limit:
        raise UsageError(
            f"these models take {format_size(needed)}, and the cache's limit is "
            f"{format_size(limit)}; pull fewer, or raise --cache-limit"
        )


def _pull_all(
    refs: list[model_zoo.ModelRef], settings: model_zoo.Settings, parallel: int
) -> list[model_zoo.FetchError]:
    def attempt(ref: model_zoo.ModelRef) -> model_zoo.FetchError | None:
        try:
            model_zoo.pull(ref, settings)
        except model_zoo.FetchError as error:
            return error
        return None

    errors = []
    # Its threads are daemons, so Ctrl-C does not wait for downloads, which will resume.
    with ThreadPool(parallel) as pool:
        outcomes = zip(refs, pool.imap(attempt, refs), strict=True)
        for count, (ref, error) in enumerate(outcomes, 1):
            line = f"[{count}/{len(refs)}] {ref.name}: {error or format_size(ref.size)}"
            print(one_line(line), file=sys.stderr)
            if error:
                errors.append(error)
    return errors
