"""The names that `model_zoo` exports."""

from model_zoo.cache import Cache
from model_zoo.catalog import ZOO_REPO
from model_zoo.errors import FetchError, HintError, SourceError
from model_zoo.fetching import cache_growth, download_size, fetch, is_cached, pull
from model_zoo.inputs import (
    STYLES,
    UNIFORM,
    InputGenerator,
    InputHints,
    Style,
    pinned_shapes,
    sample_feed,
)
from model_zoo.inputs.batches import batch_of, open_batch_axes, with_batch
from model_zoo.model import Array, Feed, Model, Value
from model_zoo.naming import has_test_data
from model_zoo.refs import Filter, ModelRef, Origin, Shape
from model_zoo.settings import Settings
from model_zoo.sizes import format_size, parse_size
from model_zoo.sources import resolve, resolve_one
from model_zoo.stored import DataSet, data_sets

__all__ = [
    "STYLES",
    "UNIFORM",
    "ZOO_REPO",
    "Array",
    "Cache",
    "DataSet",
    "Feed",
    "FetchError",
    "Filter",
    "HintError",
    "InputGenerator",
    "InputHints",
    "Model",
    "ModelRef",
    "Origin",
    "Settings",
    "Shape",
    "SourceError",
    "Style",
    "Value",
    "batch_of",
    "cache_growth",
    "data_sets",
    "download_size",
    "fetch",
    "format_size",
    "has_test_data",
    "is_cached",
    "open_batch_axes",
    "parse_size",
    "pinned_shapes",
    "pull",
    "resolve",
    "resolve_one",
    "sample_feed",
    "with_batch",
]
