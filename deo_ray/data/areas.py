"""Splits by area, so that the ground that a model is scored on is ground that it never saw."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deo_ray.data.source import Item, chip_windows
from deo_ray.imagery.grid import Grid, geocentric

# Five parts to train and one each to validate and test; the first three serve the smallest data sets.
PATTERN = ("train", "val", "test", "train", "train", "train", "train")
CHIPS_IN_AREA, MOST_ROUNDS = 30, 6


def split_by_name(name: str) -> str:
    """70, 15 and 15 in a hundred, the same on every machine."""
    place = zlib.crc32(name.encode()) % 100
    return "train" if place < 70 else "val" if place < 85 else "test"


def _areas(points: np.ndarray, members: np.ndarray, count: int) -> list[np.ndarray]:
    """Compact groups of equal size, by cutting along the longest axis."""
    if count == 1:
        return [members]
    members = members[np.argsort(points[members, np.ptp(points[members], axis=0).argmax()], kind="stable")]
    cut = round(len(members) * (count // 2) / count)
    return _areas(points, members[:cut], count // 2) + _areas(points, members[cut:], count - count // 2)


def _anchors(item: Item, grid: Grid, size: int) -> np.ndarray:
    """A point for each chip. An edge chip overlaps its neighbour, so it takes the neighbour's point."""
    windows = chip_windows(grid, size)
    centres = np.array(
        [(w.col_off // size * size + w.width / 2, w.row_off // size * size + w.height / 2) for w in windows]
    )
    if grid.is_on_earth:
        return np.nan_to_num(geocentric(*grid.lonlat(*centres.T)), posinf=0, neginf=0).round(2)
    somewhere = 1e10 * np.random.default_rng(zlib.crc32(item.key.encode())).random(3)
    return somewhere + np.pad(centres, ((0, 0), (0, 1)))


def _overlapping_other_splits(grids: Sequence[Grid], size: int, splits: np.ndarray) -> np.ndarray:
    """The held-out chips that share ground with a chip of an earlier split, as scenes on different grids can."""
    import shapely

    footprints = []
    for grid in grids:
        windows = np.array([window.flatten() for window in chip_windows(grid, size)], float)
        if not grid.is_on_earth:
            footprints += [None] * len(windows)
            continue
        columns = windows[:, :1] + 0.5 + (windows[:, 2:3] - 1) * [0, 1, 1, 0]
        rows = windows[:, 1:2] + 0.5 + (windows[:, 3:] - 1) * [0, 0, 1, 1]
        longitude, latitude = np.nan_to_num(grid.lonlat(columns, rows), posinf=0, neginf=0)
        longitude = np.unwrap(longitude, period=360)
        footprints += list(shapely.polygons(np.stack([longitude, latitude], axis=-1)))
    shapes = np.array(footprints, object)
    held = np.flatnonzero(splits != "train")
    which, other = shapely.STRtree(shapes).query(shapes[held], predicate="intersects")
    return np.unique(held[which][(splits[held[which]] != splits[other]) & (splits[other] != "test")])


def split_by_area(
    items: Sequence[Item], grids: Sequence[Grid], size: int, labelled: Sequence[np.ndarray]
) -> list[Item]:
    """labelled: for each item, which of its chips have labels. Only those are shared out."""
    anchors = [_anchors(item, grid, size) for item, grid in zip(items, grids, strict=True)]
    counted = np.concatenate(labelled)
    points, point_of_chip = np.unique(np.concatenate(anchors)[counted], axis=0, return_inverse=True)
    rounds = np.clip(len(points) // (CHIPS_IN_AREA * len(PATTERN)), 1, MOST_ROUNDS)
    count = min(len(points), rounds * len(PATTERN))
    names = np.random.default_rng(0).permutation(np.resize(np.array(PATTERN, object), count))
    split_of_point = np.empty(len(points), object)
    for name, members in zip(names, _areas(points, np.arange(len(points)), count) if count else [], strict=True):
        split_of_point[members] = name
    splits = np.full(len(counted), "test", object)
    splits[counted] = split_of_point[point_of_chip]
    if len(items) > 1:
        counted[_overlapping_other_splits(grids, size, splits)] = False
    splits[~counted] = None
    by_item = np.split(splits, np.cumsum([len(chips) for chips in anchors])[:-1])
    return [replace(item, chip_splits=tuple(own)) for item, own in zip(items, by_item, strict=True)]
