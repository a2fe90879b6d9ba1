"""Options that several commands share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deo_ray.bands import Units
from deo_ray.classes import split_list

if TYPE_CHECKING:
    from deo_ray.imagery.options import ReadOptions

Model = Annotated[str, Argument(metavar="MODEL", help="A model bundle.")]
Scene = Annotated[
    str, Argument(metavar="SRC", help="A raster, a folder of bands, a .SAFE folder or zip, or a STAC item.")
]
Destination = Annotated[str, Argument(metavar="DEST")]
Settings = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE...", help="For example preset=small train.steps=100.")
]
Bands = Annotated[str | None, Option(help="The file's bands in file order, such as B04,B03,B02. - leaves one out.")]
UnitsOption = Annotated[Units | None, Option("--units", case_sensitive=False, help="Where the file does not say.")]
Scale = Annotated[float | None, Option(help="Stored value x scale + offset runs from 0 to 1.")]
Offset = Annotated[float | None, Option(help="-0.1 (or -1000) removes Sentinel-2's offset; 0 says that there is none.")]
AfterOffset = Annotated[float | None, Option(help="The later scene's offset, where it differs.")]
MaskClouds = Annotated[
    bool, Option("--mask-clouds", help="Leave out what Sentinel-2's SCL band calls cloud or shadow.")
]
Crs = Annotated[str | None, Option(help="The true CRS, where the file's is missing or wrong.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int | None, Option(min=1, help="By default one for each GPU or core.")]
PromptedClasses = Annotated[
    str | None,
    Option("--classes", help='For CAFe-DINO: "road|street,low vegetation", or a .txt file with a class a line.'),
]
Threshold = Annotated[float | None, Option(help='Pixels whose top probability is lower become "other".')]
LowPrecision = Annotated[
    bool, Option("--low-precision", help="bf16 on a GPU, or CAFe-DINO's ViT in int8: faster, and a few pixels change.")
]


def typed_list(text: str | None) -> tuple[str, ...] | None:
    """A list from the command line, or from the .txt file that it names."""
    if text is None:
        return None
    if text.lower().endswith(".txt"):
        from deo_ray import storage

        text = storage.read_text(storage.absolute(text))
    return tuple(split_list(text))


def reading(
    bands: str | None,
    units: Units | None,
    scale: float | None,
    offset: float | None,
    mask_clouds: bool,
    crs: str | None,
    after_offset: float | None = None,
) -> "ReadOptions":
    from deo_ray.imagery.options import ReadOptions

    return ReadOptions(typed_list(bands), units, scale, offset, mask_clouds, crs, after_offset)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(
            *("-" if cell is None else f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row)
        )
    Console(markup=False, highlight=False, emoji=False).print(table)
