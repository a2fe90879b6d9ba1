"""Dividing a source into pieces of work, and checking early what all its files must share."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from deo_ray import storage
from deo_ray.classes import UNLABELLED
from deo_ray.data.areas import split_by_area
from deo_ray.data.parts import Expected, Piece
from deo_ray.data.source import Item, Source, chip_starts, chip_windows, open_labels
from deo_ray.errors import DeoRayError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.opening import open_scene
from deo_ray.imagery.units import Encoding

LARGE_FILE_BYTES = 16 * 2**20
PIECE_ROWS = 1024  # JPEG 2000's tiles are this high, and no two processes should decode the same one


@dataclass
class _Survey:
    grid: Grid
    labelled: np.ndarray  # which of its chips have labels
    encoding: Encoding | None  # of a scene that will be divided, so that its pieces need not each work it out


def _survey(source: Source, item: Item) -> _Survey | DeoRayError:
    try:
        with open_scene(item.image, source.reading) as scene:
            grid = scene.grid
            encoding = scene.encoding if grid.height > PIECE_ROWS else None
        windows = chip_windows(grid, source.size)
        if (source.labels_cover_image and len(windows) <= 16) or not item.labels:
            return _Survey(grid, np.ones(len(windows), bool), encoding)
        with closing(open_labels(source, item, grid)) as labels:
            return _Survey(grid, np.array([labels.read(grid, w).min() != UNLABELLED for w in windows]), encoding)
    except DeoRayError as error:
        return error


def plan_pieces(source: Source, pool: Executor, workers: int) -> tuple[list[Piece], dict[str, str]]:
    """The pieces, and why each file that failed did. Small files are opened only once, when they are read."""
    rules, few = replace(source, items=[]), len(source.items) < 4 * workers
    rasters = [] if source.read_arrays else source.items
    large = [item for item in rasters if source.split_by_area or few or item.size > LARGE_FILE_BYTES]
    surveys, failures = dict[str, _Survey](), dict[str, str]()
    outcomes = pool.map(partial(_survey, rules), large, chunksize=1 + len(large) // (8 * workers))
    for item, outcome in zip(large, outcomes, strict=True):
        if isinstance(outcome, _Survey):
            surveys[item.key] = outcome
        elif len(failures) + 1 == len(source.items):
            raise outcome
        else:
            failures[item.image] = str(outcome)
    items = [item for item in source.items if item.image not in failures]
    if source.split_by_area:
        surveyed = [surveys[item.key] for item in items]
        items = split_by_area(items, [s.grid for s in surveyed], source.size, [s.labelled for s in surveyed])
    settings, pieces = storage.digest(replace(rules, read_arrays=None)), []
    for item in items:
        fingerprint = storage.digest(settings, *vars(item).values())[:24]
        if (survey := surveys.get(item.key)) is None:
            pieces.append(Piece(item, None, item.size, fingerprint))
            continue
        grid, item = survey.grid, replace(item, encoding=survey.encoding)
        across, down = len(chip_starts(grid.width, source.size)), len(chip_starts(grid.height, source.size))
        row_bytes, step = 20 * grid.width * min(source.size, grid.height), across * max(1, PIECE_ROWS // source.size)
        for first in range(0, across * down, step):
            chips = range(first, min(first + step, across * down))
            pieces.append(Piece(item, chips, row_bytes * len(chips) // across, f"{fingerprint}:{first}"))
    return pieces, failures


def expected_kind(source: Source, pieces: Sequence[Piece]) -> Expected:
    """The bands and units that every file must have. A fault that all files share is reported at once."""
    errors = []
    for item in (piece.item for piece in pieces[:: -(-len(pieces) // 20)]):
        try:
            if source.read_arrays:
                pixels = source.read_arrays(item).pixels
                return Expected(pixels.bands, pixels.units, item.image)
            with open_scene(item.image, source.reading) as scene:
                return Expected(scene.bands, (item.encoding or scene.encoding).units, item.image)
        except DeoRayError as error:
            errors.append(error)
    raise errors[0]
