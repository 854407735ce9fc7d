"""The heavy workloads of `gpu.py`, with seeded weights.

They are the kinds of model that the replicas leave out: a diffusion UNet, a language model's
prefill and decoding, speech, recurrent layers, volumes, and single large kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


class Call(nn.Module):
    """A model that is called through a function."""

    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: torch.Tensor):
        return self.call(self.model, *tensors)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: list[torch.Tensor]
    memory_format: torch.memory_format = torch.preserve_format
    """The layout in which PyTorch runs its convolutions fastest."""
    masked_flops: int = 0
    """The operations that a causal mask makes needless, and that PyTorch's counter includes."""


def rms_norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class DecoderLayer(nn.Module):
    """A layer of TinyLlama's sizes: RMS norm, rotary positions, grouped heads and a gated MLP."""

    def __init__(self) -> None:
        super().__init__()
        widths = (2048, 256, 256, 2048, 5632, 5632)
        layers = (nn.Linear(2048, width, bias=False) for width in widths)
        self.q, self.k, self.v, self.o, self.gate, self.up = layers
        self.down = nn.Linear(5632, 2048, bias=False)
        self.first, self.second = (nn.Parameter(torch.rand(2048) + 0.5) for _ in range(2))

    def forward(self, x, cos, sin, past):
        h = rms_norm(x, self.first)
        heads = (1, x.shape[1], -1, 64)
        q, k, v = (each(h).view(heads).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        repeated = (t[:, :, None].expand(1, 4, 8, -1, 64).reshape(1, 32, -1, 64) for t in (k, v))
        attended = functional.scaled_dot_product_attention(q, *repeated, is_causal=not past)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = rms_norm(x, self.second)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h)), k, v


def llama(new: int, cached: int, layers: int = 11) -> Workload:
    def step(parts, x, cos, sin, *cache):
        present = []
        for index, layer in enumerate(parts[:-1]):
            x, *pair = layer(x, cos, sin, cache[2 * index : 2 * index + 2])
            present += pair
        return parts[-1](x[:, -1]), *present

    parts = [*(DecoderLayer() for _ in range(layers)), nn.Linear(2048, 32000, bias=False)]
    angles = torch.rand(new, 32).repeat(1, 2) * 6
    cache = [torch.randn(1, 4, cached, 64) for _ in range(2 * layers if cached else 0)]
    inputs = [torch.randn(1, new, 2048), angles.cos(), angles.sin(), *cache]
    masked = layers * 2 * 2048 * new * (new - 1)
    return Workload(Call(nn.ModuleList(parts), step), inputs, masked_flops=masked)


def sdxl_unet() -> Workload:
    """SDXL's UNet at 1024 x 1024 with guidance, with fewer transformer layers in each block."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 1, 2),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    inputs = [torch.randn(2, 4, 128, 128), torch.tensor([500, 500]), torch.randn(2, 77, 2048)]
    call = Call(model, lambda m, *x: m(*x, return_dict=False)[0])
    return Workload(call, inputs, torch.channels_last)


def whisper_encoder() -> Workload:
    from transformers import WhisperConfig, WhisperModel

    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    config = WhisperConfig(d_model=768, encoder_layers=12, encoder_ffn_dim=3072, **heads)
    call = Call(WhisperModel(config).encoder, lambda m, x: m(x)[0])
    return Workload(call, [torch.randn(4, 80, 3000)])


def recurrent(kind: type[nn.RNNBase]) -> Workload:
    return Workload(Call(kind(650, 650, 2), lambda m, x: m(x)[0]), [torch.randn(128, 1, 650)])


def volume() -> Workload:
    layers = []
    for inputs, outputs, stride in ((1, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs), nn.ReLU()]
    layers += [nn.ConvTranspose3d(64, 32, 2, 2), nn.Conv3d(32, 3, 1)]
    x = torch.randn(1, 1, 128, 128, 128)
    return Workload(nn.Sequential(*layers), [x], torch.channels_last_3d)


def attention(width: int, causal: bool) -> Workload:
    def attend(_, *operands):
        return functional.scaled_dot_product_attention(*operands, is_causal=causal)

    inputs = [torch.randn(2, 16, 4096, width) for _ in range(3)]
    masked = causal * 2 * 32 * width * 4096 * 4095
    return Workload(Call(nn.Identity(), attend), inputs, masked_flops=masked)


HEAVY: dict[str, Callable[[], Workload]] = {
    "sdxl-unet": sdxl_unet,
    "llama-prefill": lambda: llama(2048, 0),
    "llama-decode": lambda: llama(1, 2047),
    "whisper-encoder": whisper_encoder,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "unet-3d": volume,
    "gemm-8192": lambda: Workload(nn.Linear(8192, 8192), [torch.randn(8192, 8192)]),
    "attention-64": lambda: attention(64, False),
    "attention-128-causal": lambda: attention(128, True),
}
