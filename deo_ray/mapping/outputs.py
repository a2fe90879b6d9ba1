"""Output files: checked before any work, made in scratch folders, and given their names only when all are whole."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from deo_ray import storage
from deo_ray.errors import InputError

TIFF = (".tif", ".tiff")
SUFFIXES = {
    "map": (*TIFF, ".png"),
    "embedding": TIFF,
    "confidence": TIFF,
    "vectors": (".gpkg", ".geojson", ".json"),
    "stac": (".json",),
    "preview": (".png",),
    "cost_maps": (".png",),
}


def check_outputs(
    wanted: Mapping[str, storage.Location | None], inputs: Sequence[storage.Location | None], overwrite: bool
) -> dict[str, str]:
    urls = {kind: storage.absolute(location) for kind, location in wanted.items() if location}
    taken = [storage.resolved(storage.absolute(location)) for location in inputs if location]
    for kind, url in urls.items():
        if not url.lower().endswith(SUFFIXES[kind]):
            raise InputError(f"the {kind.replace('_', ' ')} file {url} must end in {' or '.join(SUFFIXES[kind])}")
        if storage.resolved(url) in taken:
            raise InputError(f"{url} is named twice. An output cannot replace an input or another output")
        taken.append(storage.resolved(url))
        storage.check_bucket(url)
        if not overwrite and storage.exists(url):
            raise InputError(f"{url} exists. Give --overwrite to replace it")
    return urls


@contextmanager
def staged(urls: Mapping[str, str]) -> Iterator[dict[str, Path]]:
    """A local path for each output. The first is published last, so that it stands for the rest."""
    with ExitStack() as stack:
        yield {kind: stack.enter_context(storage.writing(url)) for kind, url in urls.items()}
        for url in urls.values():
            # A GIS leaves these beside a raster, and would show the old one's overviews and statistics for the new.
            for stale in (f"{url}.ovr", f"{url}.msk") if url.lower().endswith(TIFF) else ():
                storage.remove(stale)
