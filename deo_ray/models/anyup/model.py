"""AnyUp's attention from pixels to the cells around them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.anyup.bands import Bands, with_margins
from deo_ray.models.anyup.chunks import chunk_length, in_chunks
from deo_ray.models.anyup.layers import Encoder, FeatureBasis, GridConv, Rotation
from deo_ray.models.anyup.stencil import Stencil, Tiling, gather
from deo_ray.models.linear import Linear
from deo_ray.models.spares import Spares
from deo_ray.models.winograd import TILE, Winograd

HEADS = 4
RMS_EPS = torch.finfo(torch.float32).eps


class AnyUp(nn.Module):
    """Each pixel becomes a weighted mean of nearby cells. The published width is 128."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.width = width
        self.image_encoder = Encoder(Linear(3, width, bias=False), width)
        self.rope = Rotation(width)
        self.query_encoder = Encoder(Linear(width, width, bias=False), width)
        self.query_conv = nn.Conv2d(width, width, 3, bias=False)
        self.key_encoder = Encoder(Linear(width, width, bias=False), width)
        self.key_features_encoder = Encoder(FeatureBasis(width), width)
        self.aggregation = Encoder(GridConv(2 * width, width), width)
        self.query_gain = nn.Parameter(torch.ones(width))
        self.key_norm = nn.RMSNorm(width, RMS_EPS)
        self.query_projection = Linear(width, width)
        self.key_projection = Linear(width, width)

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
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (image, *self.parameters()))
        cpu_float32 = image.is_cpu and image.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        spares = Spares(enabled=cpu_float32 and not trains)

        def weigh(images: slice) -> Tensor:
            pixels = self._encode_pixels(image[images], height // rows, spares)
            keys = self._keys(self.key_encoder(pixels, spares, (height // rows, width // columns)), features[images])
            return self._attend(self._queries(pixels, spares), keys, tiling)

        return Stencil(tiling, in_chunks(weigh, len(image), height * width * self.width, image))

    def _encode_pixels(self, image: Tensor, cell_height: int, spares: Spares) -> Bands:
        cell_rows = chunk_length(len(image) * cell_height * image.shape[3] * self.width, image.device)
        bands = image.permute(0, 2, 3, 1).split(cell_rows * cell_height, 1)
        return self.rope(self.image_encoder([band.contiguous() for band in bands], spares), spares)

    def _queries(self, pixels: Bands, spares: Spares) -> Iterator[Tensor]:
        """One band at a time, before their norm."""
        encoded = self.query_encoder(pixels, spares)
        winograd = Winograd(self.query_conv.weight) if spares.enabled else None
        for index, band in enumerate(encoded):
            padded = with_margins(encoded, index)
            if winograd and band.shape[1] % TILE == band.shape[2] % TILE == 0:
                yield winograd(padded, spares)
            else:
                yield self.query_conv(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        spares.give(*pixels, *encoded)

    def _keys(self, pooled: Bands, features: Tensor) -> Tensor:
        """(B, h * w, heads, width / heads), projected and scaled."""
        no_spares = Spares(enabled=False)  # gradients reach the features even through a frozen AnyUp
        (described,) = self.key_features_encoder([features.permute(0, 2, 3, 1)], no_spares)
        (keys,) = self.aggregation([torch.cat([torch.cat(pooled, 1), described], -1)], no_spares)
        keys = self.key_projection(self.key_norm(keys.flatten(1, 2).to(self.key_norm.weight.dtype)))
        return keys.unflatten(-1, (HEADS, -1)) * (self.width // HEADS) ** -0.5

    def _attend(self, query_bands: Iterable[Tensor], keys: Tensor, tiling: Tiling) -> Tensor:
        """Attention averaged over the heads, in the shape that Stencil holds."""
        # There are far fewer cells than pixels, so the queries' gain and projection are applied to the keys.
        projection = (self.query_projection.weight * self.query_gain).unflatten(0, (HEADS, -1))
        folded = torch.einsum("bnhd,hdc->bnhc", keys, projection).contiguous()
        offsets = (keys * self.query_projection.bias.view(HEADS, -1)).sum(-1)
        weights, rows = [], slice(0, 0)
        for queries in map(tiling.split, query_bands):
            rows = slice(rows.stop, rows.stop + queries.shape[1])
            length = torch.linalg.vector_norm(queries, dim=-1, dtype=torch.float32)
            inverse_rms = (length.square() / self.width + RMS_EPS).rsqrt()[..., None, None, :]
            # (B, tile rows, tile columns, span, heads, pixels of a tile)
            scores = (gather(folded, 1, tiling.cells[rows]).flatten(3, 4) @ queries.mT).unflatten(3, (-1, HEADS))
            scores = torch.addcmul(gather(offsets, 1, tiling.cells[rows])[..., None], scores, inverse_rms)
            scores.add_(torch.where(tiling.unseen[rows, :, :, None], -torch.inf, 0.0))
            weights.append(scores.softmax(3).mean(4))
        return torch.cat(weights, 1)
