"""A small decoder in the form that onnxruntime-genai's builder writes."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.compiler.operators.nodes import floats

_DECODER = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (
    int64[batch_size, sequence_length] input_ids,
    int64[batch_size, total_sequence_length] attention_mask,
    float[batch_size, 2, past_sequence_length, kv_cache_dim] past_key,
    float[batch_size, 2, past_sequence_length, kv_cache_dim] past_value
) => (float[] logits, float[] present_key, float[] present_value)
<int64[1] axes = {1}, int64 one = {1}> {
    lengths = ReduceSum<keepdims = 0>(attention_mask, axes)
    last = Sub(lengths, one)
    seqlens = Cast<to = 6>(last)
    shape = Shape(attention_mask)
    length = Gather(shape, one)
    total = Cast<to = 6>(length)
    x = Gather(embedding, input_ids)
    normal = SimplifiedLayerNormalization(x, gamma)
    qkv = MatMul(normal, projection)
    y, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
        (qkv, , , past_key, past_value, seqlens, total, cos, sin)
    hidden = com.microsoft.SkipSimplifiedLayerNormalization(x, y, gamma)
    logits = MatMul(hidden, head)
}
"""


def decoder():
    angles = np.outer(np.arange(128), 100.0 ** -np.linspace(0, 1, 8)).astype(np.float32)
    weights = {"embedding": floats(50, 64), "gamma": floats(64, low=0.5), "head": floats(64, 50)}
    weights |= {"projection": floats(64, 128) / 2, "cos": np.cos(angles), "sin": np.sin(angles)}
    model = onnx.parser.parse_model(_DECODER)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model
