"""AnyUp's attention from pixels to the cells around them."""

import torch
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.anyup.chunks import in_chunks
from deo_ray.models.anyup.layers import Encoder, FeatureBasis, Rotation
from deo_ray.models.anyup.stencil import Stencil, Tiling, gather

HEADS = 4
RMS_EPS = torch.finfo(torch.float32).eps


class AnyUp(nn.Module):
    """Each pixel becomes a weighted mean of nearby cells. The published width is 128."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.width = width
        self.image_encoder = Encoder(nn.Conv2d(3, width, 1, bias=False), width)
        self.rope = Rotation(width)
        self.query_encoder = Encoder(nn.Conv2d(width, width, 1, bias=False), width)
        self.query_conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.key_encoder = Encoder(nn.Conv2d(width, width, 1, bias=False), width)
        self.key_features_encoder = Encoder(FeatureBasis(width), width)
        self.aggregation = Encoder(nn.Conv2d(2 * width, width, 3, padding=1, padding_mode="reflect", bias=False), width)
        self.query_gain = nn.Parameter(torch.ones(width))
        self.key_norm = nn.RMSNorm(width, RMS_EPS)
        self.query_projection = nn.Linear(width, width)
        self.key_projection = nn.Linear(width, width)

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        """image: (B, 3, H, W), ImageNet-normalised. features: (B, C, h, w). Returns (B, C, H, W)."""
        return self.stencil(image, features).upsample(features.permute(0, 2, 3, 1))

    def stencil(self, image: Tensor, features: Tensor) -> Stencil:
        """The weights that `forward` applies, for callers that apply them to something narrower."""
        (height, width), (rows, columns) = image.shape[2:], features.shape[2:]
        if height % rows or width % columns or min(rows, columns) < 2:
            raise InputError(
                f"AnyUp cannot upsample {rows}x{columns} cells to {height}x{width} pixels. "
                "Give at least 2x2 cells, and an image whose sides are whole multiples of theirs."
            )
        tiling = Tiling((height, width), (rows, columns), image.device)

        def weigh(images: slice) -> Tensor:
            return self._weights(*self._queries_and_keys(image[images], features[images]), tiling)

        return Stencil(tiling, in_chunks(weigh, len(image), height * width * self.width, image))

    def _queries_and_keys(self, image: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Queries (B, H, W, width) and keys (B, h * w, width), before their norms."""
        cell = (image.shape[2] // features.shape[2], image.shape[3] // features.shape[3])
        pixels = self.rope(self.image_encoder(image.contiguous(memory_format=torch.channels_last)))
        keys = self.aggregation(torch.cat([self.key_encoder(pixels, cell), self.key_features_encoder(features)], 1))
        pixels = self.query_encoder(pixels)
        return self.query_conv(pixels).permute(0, 2, 3, 1), keys.flatten(2).mT

    def _weights(self, queries: Tensor, keys: Tensor, tiling: Tiling) -> Tensor:
        """Attention averaged over the heads, in the shape that Stencil holds."""
        keys = self.key_projection(self.key_norm(keys.to(self.key_norm.weight.dtype))).unflatten(-1, (HEADS, -1))
        keys = keys * keys.shape[-1] ** -0.5
        # There are far fewer cells than pixels, so the queries' gain and projection are applied to the keys.
        projection = (self.query_projection.weight * self.query_gain).unflatten(0, (HEADS, -1))
        folded = torch.einsum("bnhd,hdc->bnhc", keys, projection).contiguous()
        offsets = (keys * self.query_projection.bias.view(HEADS, -1)).sum(-1)

        def attend(rows: slice) -> Tensor:
            tiles, cells = tiling.split(queries, rows), tiling.cells[rows]
            length = torch.linalg.vector_norm(tiles, dim=-1, dtype=torch.float32)
            inverse_rms = (length.square() / self.width + RMS_EPS).rsqrt()
            # (B, tile rows, tile columns, span, heads, pixels of a tile)
            scores = (gather(folded, 1, cells).flatten(3, 4) @ tiles.mT).unflatten(3, (-1, HEADS))
            scores = torch.addcmul(gather(offsets, 1, cells)[..., None], scores, inverse_rms[..., None, None, :])
            hidden = torch.where(tiling.unseen[rows, :, :, None], -torch.inf, 0.0)
            return scores.add_(hidden).softmax(3).mean(4)

        return in_chunks(attend, tiling.shape[0], queries.numel() // tiling.shape[0], folded, dim=1)
