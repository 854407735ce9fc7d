"""`farm node start`."""

import signal
import threading
from typing import Annotated

import typer

from farm.cluster import quiet
from farm.errors import FarmError, UsageError

app = typer.Typer(rich_markup_mode=None)


@app.callback()
def _node() -> None:
    """Make this machine a node of a cluster."""


@app.command()
def start(
    head: Annotated[bool, typer.Option("--head", help="Begin a cluster.")] = False,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join the cluster with this head.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            help="This machine's address, as other nodes reach it. Default: loopback for a head, "
            "else the one that faces the head.",
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The head's.")] = quiet.DEFAULT_PORT,
    cores: Annotated[int | None, typer.Option(min=0, help="For jobs. Default: all.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="For jobs. Default: all.")] = None,
) -> None:
    """Run a Ray node, without Ray's probes of outside addresses, until Ctrl-C or SIGTERM."""
    if head == (address is not None):
        raise UsageError("give --head to begin a cluster, or --address HOST:PORT to join one")
    stop = threading.Event()
    with quiet.node(join=address, host=host, port=port, cores=cores, gpus=gpus) as node:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        print(f"This node is up. Sweep with --address {node.gcs_address}", flush=True)
        while not stop.wait(1):
            if dead := [name for name, _ in node.dead_processes()]:  # type: ignore[no-untyped-call]
                raise FarmError(f"this node has stopped: Ray's {' and '.join(dead)} ended")
