"""Options that several commands share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from inspect import Signature, signature
from typing import Annotated, Any

from typer import Argument, Option

from deo_ray.bands import Units
from deo_ray.classes import split_list
from deo_ray.imagery.options import ReadOptions

Model = Annotated[str, Argument(metavar="MODEL", help="A model bundle.")]
Scene = Annotated[
    str, Argument(metavar="SRC", help="A raster, a folder of bands, a .SAFE folder or zip, or a STAC item.")
]
Destination = Annotated[str, Argument(metavar="DEST")]
Settings = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE...", help="For example preset=small train.steps=100.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int | None, Option(min=1, help="By default one for each GPU or core.")]
PromptedClasses = Annotated[
    str | None,
    Option("--classes", help='For CAFe-DINO: "road|street,low vegetation", or a .txt file with a class a line.'),
]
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


def takes(**groups: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the options of each function here, and pass it their results under these names."""
    members = {name: signature(group).parameters for name, group in groups.items()}

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def run(**given: Any) -> Any:
            built = {name: groups[name](**{key: given.pop(key) for key in keys}) for name, keys in members.items()}
            return command(**given, **built)

        own = signature(command).parameters
        parameters = [one for name in own for one in (members[name].values() if name in members else [own[name]])]
        run.__signature__ = Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


def reading(
    bands: Annotated[
        str | None, Option(help="The file's bands in file order, such as B04,B03,B02. - leaves one out.")
    ] = None,
    units: Annotated[Units | None, Option(case_sensitive=False, help="Where the file does not say.")] = None,
    scale: Annotated[float | None, Option(help="Stored value x scale + offset runs from 0 to 1.")] = None,
    offset: Annotated[
        float | None, Option(help="-0.1 (or -1000) removes Sentinel-2's offset; 0 says that there is none.")
    ] = None,
    mask_clouds: Annotated[
        bool, Option("--mask-clouds", help="Leave out what Sentinel-2's SCL band calls cloud or shadow.")
    ] = False,
    crs: Annotated[str | None, Option(help="The true CRS, where the file's is missing or wrong.")] = None,
) -> ReadOptions:
    return ReadOptions(typed_list(bands), units, scale, offset, mask_clouds, crs)


@takes(first=reading)
def pair_reading(
    first: ReadOptions,
    after_offset: Annotated[float | None, Option(help="The later scene's offset, where it differs.")] = None,
) -> ReadOptions:
    return replace(first, after_offset=after_offset)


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
