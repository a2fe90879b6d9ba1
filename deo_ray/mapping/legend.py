"""A map's classes: their names, the values that stand for them, and their colours."""

from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from deo_ray.imagery.pictures import Colour, class_colours


@dataclass(frozen=True)
class Legend:
    names: tuple[str, ...]
    ids: tuple[int, ...]
    multilabel: bool = False  # then the map has one band of 0 and 1 for each class

    @property
    def dtype(self) -> str:
        return "uint8" if max(self.ids) < 255 else "uint16"

    @property
    def nodata(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def colours(self) -> list[Colour]:
        return class_colours(self.names)

    def colour_table(self) -> dict[int, tuple[int, ...]] | None:
        table: dict[int, tuple[int, ...]] = {
            value: (*colour, 255) for value, colour in zip(self.ids, self.colours, strict=True)
        }
        return None if self.multilabel else table | {self.nodata: (0, 0, 0, 0)}

    def tags(self) -> dict[str, str]:
        return {f"CLASS_{value}": name for value, name in zip(self.ids, self.names, strict=True)}

    def indices(self, bands: np.ndarray) -> np.ndarray:
        """From a map's values (bands, h, w) to places in the legend; nodata is past its end.

        Of several labels, the first.
        """
        if self.multilabel:
            return np.where((bands == 1).any(0), (bands == 1).argmax(0), len(self.names))
        table = np.full(self.nodata + 1, len(self.names))
        table[list(self.ids)] = range(len(self.names))
        return table[bands[0]]

    def category_names(self) -> bytes:
        """A GDAL sidecar, which is where QGIS and ArcGIS look for the names of a GeoTIFF's classes."""
        root = ElementTree.Element("PAMDataset")
        categories = ElementTree.SubElement(ElementTree.SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        name_of = dict(zip(self.ids, self.names, strict=True))
        for value in range(max(self.ids) + 1):
            ElementTree.SubElement(categories, "Category").text = name_of.get(value, "")
        return ElementTree.tostring(root, "utf-8")
