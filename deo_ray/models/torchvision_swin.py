"""DEO's backbone on torchvision's own Swin, in the published layout: the oracle for ours, and the speed baseline."""

from torch import Tensor, nn
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.ops import Permute

from deo_ray.models.backbone import BackboneConfig


class TorchvisionDeo(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        patch, width = config.patch, config.width
        swin = SwinTransformer(
            [patch] * 2,
            width,
            config.depths,
            config.heads,
            [config.window] * 2,
            stochastic_depth_prob=config.stochastic_depth,
        )
        self.features, self.norm = nn.Sequential(*swin.features[1:]), swin.norm
        self.conv_ms, self.conv_rgb = (
            nn.Sequential(nn.Conv2d(bands, width, patch, patch), Permute([0, 2, 3, 1]), nn.LayerNorm(width))
            for bands in (10, 3)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """The four stages, each (batch, h, w, channels)."""
        x, outputs = self.conv_rgb(x) if x.shape[1] == 3 else self.conv_ms(x), []
        for layer in self.features:
            outputs.append(x := layer(x))
        return outputs[::2]
