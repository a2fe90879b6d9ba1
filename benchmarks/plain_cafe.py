"""CAFe-DINO written plainly, doing the work that the authors' code does: the baseline, and the tests' oracle.

It computes the vision head and drops it, attends from every pixel to every cell under a dense mask, and upsamples
all 64 channels of every class. Its weights have the names of the published checkpoint.
"""

from collections.abc import Mapping
from functools import cache

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.swin_transformer import get_relative_position_index, window_partition, window_reverse
from torch import Tensor, nn

WIDTH, HEADS, WINDOW, UPSAMPLER_WIDTH = 64, 8, 7, 128


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = UPSAMPLER_WIDTH
        halves = [(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 1, bias=False)) for _ in range(2)]
        self.block = nn.Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class Basis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.basis = nn.Parameter(torch.empty(UPSAMPLER_WIDTH, 1, 5, 5))

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        responses = F.conv2d(x, self.basis.repeat(channels, 1, 1, 1), padding=2, groups=channels)
        taps = F.conv2d(x.new_ones(1, 1, height, width), x.new_ones(1, 1, 5, 5), padding=2)
        return (responses / taps).reshape(batch, -1, channels, height, width).softmax(1).mean(2)


@cache
def outside_window(size: tuple[int, int], grid: tuple[int, int], device: torch.device) -> Tensor:
    """(pixels, cells): true where a pixel may not look."""
    seen = []
    for pixels, cells in zip(size, grid, strict=True):
        centre, cell = (torch.arange(pixels)[:, None] + 0.5) / pixels, torch.arange(cells)
        seen.append((((centre - 0.1) * cells).floor() <= cell) & (cell < ((centre + 0.1) * cells).ceil()))
    return ~(seen[0][:, None, :, None] & seen[1][None, :, None, :]).flatten(2).flatten(0, 1).to(device)


class PlainAnyUp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = UPSAMPLER_WIDTH

        def encoder(first: nn.Module) -> nn.Module:
            return nn.Sequential(first, Residual(), Residual())

        self.image_encoder = encoder(nn.Conv2d(3, width, 1, bias=False))
        self.query_encoder = encoder(nn.Conv2d(width, width, 1, bias=False))
        self.key_encoder = encoder(nn.Conv2d(width, width, 1, bias=False))
        self.key_features_encoder = encoder(Basis())
        self.aggregation = encoder(nn.Conv2d(2 * width, width, 3, padding=1, padding_mode="reflect", bias=False))
        self.rope = nn.ParameterDict({"freqs": nn.Parameter(torch.empty(2, width))})
        attention = nn.MultiheadAttention(width, 4, batch_first=True)
        cross = nn.ModuleDict({"norm_q": nn.RMSNorm(width), "norm_k": nn.RMSNorm(width), "attention": attention})
        self.cross_decode = nn.ModuleDict({"conv2d": nn.Conv2d(width, width, 3, 1, 1, bias=False), "cross_attn": cross})

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        size, grid = tuple(image.shape[2:]), tuple(features.shape[2:])
        pixels = self.image_encoder(image).flatten(2).mT
        coordinates = torch.cartesian_prod(*(torch.linspace(0, 1, side, device=image.device) for side in size))
        angle = coordinates @ self.rope["freqs"]
        first, second = pixels.chunk(2, -1)
        pixels = (pixels * angle.cos() + torch.cat([-second, first], -1) * angle.sin()).mT.unflatten(2, size)
        del angle, first, second

        queries = self.cross_decode["conv2d"](self.query_encoder(pixels)).flatten(2).mT
        keys = F.adaptive_avg_pool2d(self.key_encoder(pixels), grid)
        keys = torch.cat([keys, self.key_features_encoder(F.normalize(features, dim=1))], 1)
        keys = self.aggregation(keys).flatten(2).mT
        cross = self.cross_decode["cross_attn"]
        mask = outside_window(size, grid, image.device)
        _, weights = cross["attention"](cross["norm_q"](queries), cross["norm_k"](keys), keys, attn_mask=mask)
        return (weights @ features.flatten(2).mT).mT.unflatten(2, size)


def projections() -> dict[str, nn.Module]:
    return {"q": nn.Linear(2 * WIDTH, WIDTH), "k": nn.Linear(2 * WIDTH, WIDTH), "v": nn.Linear(WIDTH, WIDTH)}


def project(layers: nn.ModuleDict, joined: Tensor) -> list[Tensor]:
    """Queries, keys and values (N, tokens, heads, 8) from [x, guidance]."""
    parts = layers["q"](joined), layers["k"](joined), layers["v"](joined[..., :WIDTH])
    return [part.unflatten(-1, (HEADS, -1)) for part in parts]


@cache
def shift_mask(height: int, width: int, shift: tuple[int, int], device: torch.device) -> Tensor:
    regions = torch.zeros(1, height, width, 1)
    for row, rows in enumerate((slice(-WINDOW), slice(-WINDOW, -shift[0]), slice(-shift[0], None))):
        for column, columns in enumerate((slice(-WINDOW), slice(-WINDOW, -shift[1]), slice(-shift[1], None))):
            regions[:, rows, columns] = 3 * row + column
    regions = window_partition(regions, (WINDOW, WINDOW)).flatten(1)
    return -100.0 * (regions[:, None, :, None] != regions[:, None, None, :]).to(device)


class Swin(nn.Module):
    def __init__(self, shift: int) -> None:
        super().__init__()
        self.shift = shift
        self.norm1, self.norm2, self.mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Mlp(WIDTH, 4 * WIDTH)
        self.attn = nn.ModuleDict({**projections(), "proj": nn.Linear(WIDTH, WIDTH)})
        self.attn.relative_position_bias_table = nn.Parameter(torch.empty((2 * WINDOW - 1) ** 2, HEADS))
        self.register_buffer("index", get_relative_position_index(WINDOW, WINDOW), persistent=False)

    def forward(self, x: Tensor, guidance: Tensor) -> Tensor:
        """Both are (B * K, h, w, 64)."""
        _, height, width, _ = x.shape
        shift = tuple(self.shift if side > WINDOW else 0 for side in (height, width))
        x = self.norm1(x)
        joined = torch.cat([x, guidance], -1).roll((-shift[0], -shift[1]), (1, 2))
        windows = window_partition(joined, (WINDOW, WINDOW)).flatten(1, 2)
        q, k, v = (part.transpose(1, 2) for part in project(self.attn, windows))
        scores = (q * q.shape[-1] ** -0.5) @ k.mT + self.attn.relative_position_bias_table[self.index].permute(2, 0, 1)
        if any(shift):
            scores = (scores.unflatten(0, (len(x), -1)) + shift_mask(height, width, shift, x.device)).flatten(0, 1)
        mixed = self.attn["proj"]((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = x + window_reverse(mixed, (WINDOW, WINDOW), height, width).roll(shift, (1, 2))
        return x + self.mlp(self.norm2(x))


class Layer(nn.Module):
    def __init__(self, class_attention: str) -> None:
        super().__init__()
        self.class_attention = class_attention
        self.spatial_agg = nn.ModuleDict({"swin1": Swin(0), "swin2": Swin(3), "guidance_norm": nn.LayerNorm(WIDTH)})
        ffn = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        norms = {"norm": nn.LayerNorm(WIDTH), "guidance_norm": nn.LayerNorm(WIDTH)}
        self.class_agg = nn.ModuleDict({**projections(), **norms, "ffn": ffn})

    def forward(self, x: Tensor, image_guidance: Tensor, text_guidance: Tensor) -> Tensor:
        """x: (B, K, h, w, 64)."""
        batch, classes, height, width, _ = x.shape
        guidance = self.spatial_agg["guidance_norm"](image_guidance).repeat_interleave(classes, 0)
        x = self.spatial_agg["swin2"](self.spatial_agg["swin1"](x.flatten(0, 1), guidance), guidance)

        x = x.unflatten(0, (batch, classes)).permute(0, 2, 3, 1, 4).flatten(0, 2)
        guidance = self.class_agg["guidance_norm"](text_guidance).expand_as(x)
        x = self.class_agg["norm"](x + self.attend(*project(self.class_agg, torch.cat([x, guidance], -1))).flatten(2))
        x = x + self.class_agg["ffn"](x)
        return x.unflatten(0, (batch, height, width)).permute(0, 3, 1, 2, 4)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are (positions, K, heads, 8)."""
        if self.class_attention == "heads":
            return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if self.class_attention == "classes":
            return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2)
        scores = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
        return (scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)).transpose(1, 2)


class PlainCafe(nn.Module):
    """`image` has the timm `backbone` and the vision `head`. The rest is read from the published `state`."""

    def __init__(
        self, image: nn.Module, state: Mapping[str, Tensor], class_attention: str = "heads", reduce_first: bool = False
    ) -> None:
        super().__init__()
        self.reduce_first = reduce_first
        self.corr_embed = nn.Conv2d(1, WIDTH, 7, padding=3)
        self.text_guidance_projection = nn.Sequential(nn.Linear(1024, WIDTH), nn.ReLU())
        self.vis_guidance_projection = nn.Sequential(nn.Conv2d(1024, WIDTH, 3, padding=1), nn.ReLU())
        self.aggregator = nn.ModuleList(Layer(class_attention) for _ in range(6))
        self.upsampler = PlainAnyUp().requires_grad_(False)
        self.reduce_d = nn.Sequential(
            *(nn.Conv2d(WIDTH, 32, 1), nn.BatchNorm2d(32), nn.GELU()),
            *(nn.Conv2d(32, 16, 1), nn.BatchNorm2d(16), nn.GELU()),
            nn.Conv2d(16, 1, 1),
        )
        self.load_state_dict({key: state[f"_orig_mod.{key}"] for key in self.state_dict()})
        self.image = image

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        """(B, 3, H, W) and (K, 1024) to logits (B, K, H, W)."""
        batch, classes = len(x), len(text)
        tokens = self.image.backbone.forward_features(x)
        self.image.head(tokens)
        patches = tokens[:, self.image.backbone.num_prefix_tokens :].mT.unflatten(2, (x.shape[2] // 16, -1))
        cost = torch.einsum("bdhw,kd->bkhw", F.normalize(patches, dim=1), text)
        volume = self.corr_embed(cost.flatten(0, 1)[:, None]).permute(0, 2, 3, 1).unflatten(0, (batch, classes))
        image_guidance = self.vis_guidance_projection(patches).permute(0, 2, 3, 1)
        text_guidance = self.text_guidance_projection(text)
        for layer in self.aggregator:
            volume = layer(volume, image_guidance, text_guidance)
        if self.reduce_first:
            return self.upsampler(x, self.reduce(volume.permute(0, 1, 4, 2, 3)))
        upsampled = self.upsampler(x, volume.permute(0, 4, 1, 2, 3).flatten(1, 2))
        return self.reduce(upsampled.unflatten(1, (WIDTH, classes)).transpose(1, 2))

    def reduce(self, volume: Tensor) -> Tensor:
        """(B, K, 64, H, W) to (B, K, H, W)."""
        return self.reduce_d(volume.flatten(0, 1).contiguous())[:, 0].unflatten(0, volume.shape[:2])
