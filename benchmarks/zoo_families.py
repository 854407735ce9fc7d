"""Rebuilds one model of each family of the zoo's non-validated models, with seeded weights.

    python benchmarks/zoo_families.py OUT [GLOB ...] [--every K]

The zoo's authors exported them from timm, torchvision, transformers and PyTorch Geometric, with
static shapes. This does the same with today's libraries, so a graph is like the zoo's but not
identical to it. Each becomes OUT/NAME/model.onnx, with no test data, as in the zoo. A model that
today's libraries cannot build or export is named and left out.
"""

import argparse
import multiprocessing
import re
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from unittest import mock

import replicas
import torch
from torch import nn

Feed = dict[str, torch.Tensor]

# The zoo's copies of these are far smaller than today's defaults, or need a setting to run.
_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_CONFIGS = {
    "albert": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    "gptj": _SMALL | {"rotary_dim": 16},
    "gptneox": _SMALL | {"intermediate_size": 1024},
    "esm": _SMALL | {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
}
# ConvMixer's batch norms follow a ReLU, so some see a channel that is nearly always zero. Scaling
# those up in every layer would turn all outputs into NaN.
_LEAST_VARIANCE = {"convmixer_768_32": 0.03}
_MOST_WEIGHTS = 7e8
_TOKENS, _UNMASKED_TOKENS = 128, 120
# The zoo's graph convolutions are shaped for the Cora data set.
_VERTICES, _EDGES, _FEATURES, _CLASSES = 2708, 10556, 1433, 7


@dataclass(frozen=True)
class Family:
    source: str
    architecture: str
    batches: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.architecture}_{self.source}"

    def build(self, batch: int = 1) -> tuple[nn.Module, Feed]:
        torch.manual_seed(0)
        torch.backends.mha.set_fastpath_enabled(False)  # That path cannot be exported.
        return _BUILDERS[self.source](self.architecture, batch)


def families(globs: Sequence[str] = ()) -> list[Family]:
    lines = Path(__file__).with_name("families.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    found = (Family(source, name, tuple(map(int, batches))) for source, name, *batches in rows)
    return [each for each in found if any(fnmatch(each.name, glob) for glob in globs or "*")]


def _settled(model: nn.Module, size: int) -> nn.Module:
    """Scales that start at zero would switch whole branches off, and hide their errors."""
    for name, weight in model.named_parameters():
        is_scale = weight.ndim <= 1 or "gamma" in name or "gain" in name
        if is_scale and not name.endswith("bias") and weight.abs().max() < 1e-3:
            nn.init.constant_(weight, 0.2)
        elif not weight.any():
            nn.init.normal_(weight, std=0.02)
    has_statistics = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    return replicas.calibrated(model, size) if has_statistics else model.eval()


def _timm(name: str, batch: int) -> tuple[nn.Module, Feed]:
    import timm

    model = timm.create_model(name)
    size = model.default_cfg["input_size"][-1]
    for key, statistic in _settled(model, size).named_buffers():
        if key.endswith("running_var"):
            statistic.clamp_(min=_LEAST_VARIANCE.get(name, 0))
    return model, {"x": torch.rand(batch, 3, size, size)}


def _classifier(name: str, batch: int) -> tuple[nn.Module, Feed]:
    import torchvision

    is_inception = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": False} if is_inception else {}
    size = 299 if name == "inception_v3" else 224
    model = torchvision.models.get_model(name, weights=None, **options)
    return _settled(model, size), {"x": torch.rand(batch, 3, size, size)}


def _detector(name: str, batch: int) -> tuple[nn.Module, Feed]:
    # With FCOS's own threshold, untrained weights would find no box, and nothing would be checked.
    options = {"score_thresh": 0.05} if name.startswith("fcos") else {}
    model = replicas.detector(name, num_classes=5, **options)()
    return model, {"images": torch.rand(batch, 3, 224, 224)}


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.keywords, tensors, strict=True)))[0]


def _transformer(name: str, batch: int) -> tuple[nn.Module, Feed]:
    import transformers

    classes = {each.lower(): each for each in dir(transformers) if each.endswith("Model")}
    kind = getattr(transformers, classes[f"{name}model"])
    config = kind.config_class(**_CONFIGS.get(name, {}))
    config.use_cache = False
    with torch.device("meta"):
        if sum(weight.numel() for weight in kind(config).parameters()) > _MOST_WEIGHTS:
            raise ValueError("today's default configuration is far larger than the zoo's")
    ids = torch.randint(5, min(1000, getattr(config, "vocab_size", 1000)), (batch, _TOKENS))
    mask = (torch.arange(_TOKENS) < _UNMASKED_TOKENS).long().repeat(batch, 1)
    feed = {"input_ids": ids, "attention_mask": mask}
    if config.is_encoder_decoder and "encoder" not in name:
        feed["decoder_input_ids"] = ids.flip(1)
    return _FirstOutput(kind(config), list(feed)).eval(), feed


def _graph_convolution(name: str, batch: int) -> tuple[nn.Module, Feed]:
    import torch_geometric.nn as layers

    kind = next(getattr(layers, each) for each in dir(layers) if each.lower() == name)
    options = {}
    if name == "pnaconv":
        options = {"aggregators": ["sum", "mean"], "scalers": ["identity"], "deg": torch.ones(9)}
    feed = {
        "x": torch.rand(batch * _VERTICES, _FEATURES),
        "edge_index": torch.randint(0, batch * _VERTICES, (2, batch * _EDGES)),
    }
    return kind(_FEATURES, _CLASSES, **options).eval(), feed


_BUILDERS = {
    "timm": _timm,
    "torch_hub": _classifier,
    "torchvision": _detector,
    "transformers": _transformer,
    "graph_convolutions": _graph_convolution,
}


_REPEAT_INTERLEAVE = torch.repeat_interleave


def _repeat_interleave(
    x: torch.Tensor, repeats: int | torch.Tensor, dim: int | None = None
) -> torch.Tensor:
    """The exporter repeats the wrong axis if `dim` is negative, which makes CANINE invalid."""
    return _REPEAT_INTERLEAVE(x, repeats, dim if dim is None else dim % x.ndim)


@torch.no_grad()
@mock.patch("torch.repeat_interleave", _repeat_interleave)
def export(model: nn.Module, feed: Feed, path: Path, open_batch: bool = False) -> None:
    axes = {name: {0: "batch"} for name in feed} if open_batch else None
    options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    torch.onnx.export(model, tuple(feed.values()), str(path), input_names=list(feed), **options)


def one_line(error: BaseException) -> str:
    return re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")[:200]


def _export_into(out: Path, family: Family) -> str:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    folder = out / family.name
    folder.mkdir(parents=True, exist_ok=True)
    try:
        export(*family.build(), folder / "model.onnx")
    except Exception as error:  # Three libraries raise what they like.
        shutil.rmtree(folder)
        return f"{family.name}: left out, {one_line(error)}"
    return family.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("globs", nargs="*", metavar="GLOB")
    parser.add_argument("--every", type=int, default=1, help="keeps each Kth family by size")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    largest_first = families(args.globs)[:: args.every][::-1]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for line in pool.map(partial(_export_into, args.out), largest_first):
            print(line, flush=True)


if __name__ == "__main__":
    main()
