"""A model's external data, which never comes from outside the model's folder."""

import os
from pathlib import Path

import onnx

from model_zoo.errors import FetchError
from model_zoo.skeleton import all_tensors


def external_files(model: onnx.ModelProto) -> dict[str, int]:
    """Each external-data file that the model names, with the least size that it must have."""
    sizes: dict[str, int] = {}
    for tensor in _external_tensors(model):
        fields = {entry.key: str(entry.value) for entry in tensor.external_data}
        location = fields.get("location", "")
        place = Path(location)
        if not place.parts or place.is_absolute() or ".." in place.parts or "\0" in location:
            message = f"the external data of {tensor.name!r} is outside the model's folder: "
            raise FetchError(message + repr(location), stage="parse")
        extent = [fields.get(key, "") for key in ("offset", "length")]
        end = sum(int(number) for number in extent if number.isdecimal())
        sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def external_path(model: Path, location: str) -> Path:
    """The file that one of `external_files` is, once links are followed."""
    path = Path(os.path.realpath(model.parent / location))
    # In the Hugging Face cache, a model and its data are both links into one `blobs`.
    is_blob = path.parent == model.resolve().parent and path.parent.name == "blobs"
    if not (is_blob or path.is_relative_to(model.parent.resolve())):
        message = f"the external data file {location} is a link to outside the model's folder"
        raise FetchError(message, stage="parse")
    return path


def load_with_weights(path: Path) -> onnx.ModelProto:
    """As `onnx.load`, which refuses external data behind a link, as in the hub's own cache."""
    model: onnx.ModelProto = onnx.load(path, format="protobuf", load_external_data=False)
    files = {location: external_path(path, location) for location in external_files(model)}
    for tensor in _external_tensors(model):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        file = files[location.value]
        location.value = file.name
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [
        tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL
    ]
