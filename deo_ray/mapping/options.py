"""What a user can ask of a map."""

from dataclasses import dataclass, field

from deo_ray.classes import Prompts, check_threshold, fold
from deo_ray.errors import InputError
from deo_ray.imagery.options import ReadOptions

OTHER = "other"


@dataclass(frozen=True)
class MapOptions:
    classes: tuple[str, ...] | None = None  # for CAFe-DINO; "road|street" gives a class several phrasings
    threshold: float | None = None  # below it, the likeliest class gives way to "other"
    overlap: float = 0.25  # share of a tile
    resolution: float | None = None  # metres a pixel that the model sees, in place of the bundle's
    resample: bool = True
    reading: ReadOptions = field(default_factory=ReadOptions)
    block: int = 4096  # pixels across that are held at once; it bounds memory and never changes a map
    max_pixels: int | None = None  # that the model may be asked for, after resampling

    def __post_init__(self) -> None:
        if self.threshold is not None:
            check_threshold(self.threshold)
        if not 0 <= self.overlap <= 0.75:
            raise InputError(f"the overlap is a share of a tile from 0 to 0.75, not {self.overlap}")
        if self.resolution is not None and not 0 < self.resolution < 1e6:
            raise InputError(f"the resolution is in metres a pixel and above 0, not {self.resolution}")
        if self.block < 1:
            raise InputError(f"the block is at least one pixel, not {self.block}")

    def prompts_for(self, kind: str, has_after: bool) -> Prompts | None:
        """The classes to put to a model of this kind, after checking that the request suits it."""
        if kind == "backbone":
            raise InputError("this is a bare backbone, with no classes. Fine-tune a head on it, or use `deo-ray embed`")
        if has_after != (kind == "change"):
            raise InputError(
                "a change model needs the later scene: give --after"
                if kind == "change"
                else f"--after is for change models, and this one is for {kind}"
            )
        if kind != "cafe":
            if self.classes is not None:
                raise InputError("--classes is for CAFe-DINO; this model's classes were fixed when it was trained")
            return None
        prompts = Prompts.parse(self.classes or ())
        if len(prompts.names) < 2:
            raise InputError("name at least two classes, since each pixel takes the likelier: for example water,land")
        if self.threshold is not None and OTHER in map(fold, prompts.names):
            raise InputError(f"with a threshold, the class {OTHER!r} is added for you. Leave it out of the list")
        return prompts


@dataclass(frozen=True)
class Extras:
    """Where to write the outputs that come on request."""

    confidence: str | None = None
    vectors: str | None = None
    stac: str | None = None
    preview: str | None = None
    cost_maps: str | None = None
