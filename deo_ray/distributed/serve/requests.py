"""What clients may send. Nothing here names weights, and unknown fields are refused."""

from typing import Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, field_validator

from deo_ray.bands import Units
from deo_ray.classes import split_list
from deo_ray.imagery.options import ReadOptions
from deo_ray.mapping.options import MapOptions

Format = Literal["cog", "png", "geojson", "json"]


class MapSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    classes: str | list[str] | None = Field(None, description='For CAFe-DINO: "road|street,low vegetation".')
    threshold: float | None = Field(None, description='Pixels whose top probability is lower become "other".')
    bands: str | list[str] | None = Field(
        None, description="The file's bands in file order, where it does not name them."
    )
    units: Units | None = None
    scale: float | None = None
    offset: float | None = None
    after_offset: float | None = None
    crs: str | None = Field(
        None, pattern=r"^[A-Za-z]+:\d+$", description="Such as EPSG:32633, where the file's is wrong."
    )
    mask_clouds: bool = False
    resample: bool = True

    @field_validator("classes", "bands")
    @classmethod
    def _entries(cls, value: str | list[str] | None) -> list[str] | None:
        # A form delivers one text as a list of one.
        texts = [value] if isinstance(value, str) else value or []
        return (split_list(texts[0]) if len(texts) == 1 else texts) or None

    def options(self, roots: tuple[str, ...], max_pixels: int | None = None) -> MapOptions:
        bands, classes = (tuple(entries) if entries else None for entries in (self.bands, self.classes))
        reading = ReadOptions(
            bands, self.units, self.scale, self.offset, self.mask_clouds, self.crs, self.after_offset, roots=roots
        )
        return MapOptions(classes, self.threshold, resample=self.resample, reading=reading, max_pixels=max_pixels)


class Upload(MapSettings):
    image: UploadFile = Field(description="A GeoTIFF, JPEG 2000, PNG or JPEG file.")
    after: UploadFile | None = Field(None, description="For a change model, the later image.")
    format: Format = Field("cog", description="json holds the areas, two previews and the COG, in base64.")


class JobRequest(MapSettings):
    model: str = Field(description="A name from /v1/models.")
    scenes: list[str] = Field([], description="Scenes, folders or bucket prefixes under the server's roots.")
    prefix: str | None = Field(None, description="One more of the same.")
    output: str = Field(description="The folder or prefix for the maps.")
    after: str | None = Field(None, description="For a change model, a folder of later scenes named like the earlier.")
    outputs: list[Literal["confidence", "vectors", "stac", "preview"]] = []

    @property
    def sources(self) -> list[str]:
        return [*self.scenes, *filter(None, [self.prefix])]
