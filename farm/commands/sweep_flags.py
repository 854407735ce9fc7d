"""The flags that `farm sweep` and `farm check` share. Most are keys of farm.toml too."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.config import Config

KEYS = {field.name for field in dataclasses.fields(Config)}


def flag(metavar: str, help_: str, *names: str) -> Any:
    """Values stay text here. `Config` reads them as it reads farm.toml's."""
    return typer.Option(*names, metavar=metavar, help=help_, show_default=False)


def settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that override farm.toml."""
    return {key: value for key, value in arguments.items() if key in KEYS and value != []}


Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        help="starter (the default), zoo:validated, zoo:all, zoo:GLOB, hf:REPO/FILE, @LIST, "
        "a .onnx file, a zoo tarball, or a folder of those.",
    ),
]
Target = Annotated[
    str | None,
    flag("T", "auto (the default), cpu, cuda, hip, ref, sim:ARCH; hip:ARCH or cuda:ARCH."),
]
Precision = Annotated[list[str] | None, flag("LIST", "Default: fp32,fp16.")]
Batch = Annotated[list[str] | None, flag("LIST", "A job for each batch size, as in 1,16,64.")]
Engine = Annotated[
    list[str] | None,
    flag("NAME", "compiler (the default), onnxruntime, openvino, a module or FILE.py."),
]
EngineOption = Annotated[list[str] | None, flag("KEY=VALUE", "Passed on to the engine.")]
Dataset = Annotated[str | None, flag("FILE", "Labelled items as .npz, for task accuracy.")]
Tune = Annotated[bool | None, flag("", "Choose GPU kernels by timing them.", "--tune")]
Tolerance = Annotated[str | None, flag("X", "A fixed limit on errors. Default: a measured one.")]
Timeout = Annotated[str | None, flag("S", "For each job: 90, 15m, 1h30m. Default: 15m.")]
LocateTimeout = Annotated[
    str | None, flag("S", "For finding a job's first wrong node; 0 for never. Default: 60.")
]
Memory = Annotated[str | None, flag("SIZE", "For each job, such as 8G.")]

Address = Annotated[str | None, flag("HOST:PORT", "A cluster's head. Default: this machine.")]
Hardware = Annotated[str | None, flag("GLOB", "Only devices of this name.")]
Workers = Annotated[str | None, flag("N", "At most this many jobs at once.")]
JobsPerGpu = Annotated[
    str | None, flag("N", "At most this many jobs take turns on a GPU. Default: 16.")
]
Cores = Annotated[str | None, flag("N", "For each job, to itself.")]
ScaleTimeout = Annotated[
    str | None, flag("TIME", "How long to wait for a cluster to add a node. Default: 10m.")
]
NodeTimeout = Annotated[str | None, flag("S", "Silence that loses a node. Default: 60.")]

Name = Annotated[list[str] | None, flag("GLOB", "Only these models.", "--name", "--model")]
Exclude = Annotated[list[str] | None, flag("GLOB", "Not these models.")]
Tag = Annotated[list[str] | None, flag("TAG", "Only models with all these tags.", "--tag")]
MinOpset = Annotated[str | None, flag("N", "Only models from this opset on.")]
MaxOpset = Annotated[str | None, flag("N", "Only models up to this opset.")]
MinSize = Annotated[str | None, flag("SIZE", "Only models from this size on.")]
MaxSize = Annotated[str | None, flag("SIZE", "Only models up to this size.")]
LastStatus = Annotated[
    list[str] | None, flag("LIST", "Only jobs that last ended so: a status, failed or new.")
]

Cache = Annotated[str | None, flag("DIR", "Each node's folder of downloaded models.")]
CacheLimit = Annotated[str | None, flag("SIZE", "The cap on that folder.")]
Mirror = Annotated[str | None, flag("DIR", "A copy of the zoo, in place of the hub.")]
Offline = Annotated[bool | None, flag("", "Download nothing.", "--offline")]

DryRun = Annotated[
    bool, flag("", "Only estimate the time, the download and the disk.", "--dry-run")
]
ConfigFile = Annotated[Path | None, flag("FILE", "Settings. Default: farm.toml here.", "--config")]
