"""Scenes to shards, in parallel. A rerun keeps what an earlier run finished."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from deo_ray import storage
from deo_ray.bands import Units
from deo_ray.classes import UNLABELLED
from deo_ray.console import Advance
from deo_ray.data import areas
from deo_ray.data.manifest import INDEX_ROW, MANIFEST, SPLITS, Manifest, ShardEntry
from deo_ray.data.parts import Piece, Tally, write_part
from deo_ray.data.source import Item, Source, chip_starts, chip_windows, open_labels
from deo_ray.errors import DeoRayError, InputError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.masks import MaskCoding
from deo_ray.imagery.opening import open_scene

SHARD_BYTES = 256 * 2**20
LARGE_FILE_BYTES = 16 * 2**20
MAX_CHIP = 4096
_OURS = re.compile(r"(train|val|test)-[0-9a-f]{12}\.tar|(index-|receipts/)[0-9a-f]{12}\.(npy|json)")


def _survey(source: Source, item: Item) -> tuple[Grid, np.ndarray] | str:
    """A scene's grid and which of its chips have labels, or why it cannot be opened."""
    try:
        with open_scene(item.image, source.reading) as scene:
            grid = scene.grid
        windows = chip_windows(grid, source.size)
        if (source.labels_cover_image and len(windows) <= 16) or not item.labels:
            return grid, np.ones(len(windows), bool)
        with closing(open_labels(source, item, grid)) as labels:
            return grid, np.array([labels.read(grid, window).min() != UNLABELLED for window in windows])
    except DeoRayError as error:
        return str(error)


def _plan(source: Source, pool: Executor, workers: int, failures: dict[str, str]) -> list[Piece]:
    """Large scenes are divided by rows of chips. Small files are opened only once, when they are read."""
    rules = replace(source, items=[])
    few = len(source.items) < 4 * workers
    large = [
        i
        for i in source.items
        if source.split_by_area or (not source.read_arrays and (few or i.size > LARGE_FILE_BYTES))
    ]
    surveys = dict(
        zip(
            (i.key for i in large),
            pool.map(partial(_survey, rules), large, chunksize=1 + len(large) // (8 * workers)),
            strict=True,
        )
    )
    failures |= {item.image: survey for item in large if isinstance(survey := surveys[item.key], str)}
    opened = {key: survey for key, survey in surveys.items() if not isinstance(survey, str)}
    items = [item for item in source.items if item.image not in failures]
    if source.split_by_area and items:
        grids, labelled = zip(*(opened[item.key] for item in items), strict=True)
        items = areas.split_by_area(items, grids, source.size, labelled)
    settings = storage.digest(replace(rules, read_arrays=None))
    pieces = []
    for item in items:
        fingerprint = storage.digest(settings, *vars(item).values())[:24]
        if item.key not in opened:
            pieces.append(Piece(item, None, item.size, fingerprint))
            continue
        grid = opened[item.key][0]
        across, down = len(chip_starts(grid.width, source.size)), len(chip_starts(grid.height, source.size))
        row_bytes = 20 * grid.width * min(source.size, grid.height)
        # Whole JPEG 2000 tiles, which are 1024 pixels high, so that no two processes decode the same one.
        step = across * max(1, 1024 // source.size)
        for first in range(0, across * down, step):
            chips = range(first, min(first + step, across * down))
            pieces.append(Piece(item, chips, row_bytes * len(chips) // across, f"{fingerprint}:{first}"))
    return pieces


def _first_readable(source: Source, item: Item) -> tuple[tuple[str, ...], Units, str] | DeoRayError:
    try:
        if source.read_arrays:
            pixels = source.read_arrays(item).pixels
            return pixels.bands, pixels.units, item.image
        with open_scene(item.image, source.reading) as scene:
            return scene.bands, scene.units, item.image
    except DeoRayError as error:
        return error


def _expected(source: Source) -> tuple[tuple[str, ...], Units, str]:
    """The bands and units that every file must have. A fault that all files share is reported at once."""
    errors = []
    for item in source.items[:: -(-len(source.items) // 20)]:
        if not isinstance(found := _first_readable(source, item), DeoRayError):
            return found
        errors.append(found)
    raise errors[0]


def _parts(pieces: Sequence[Piece], workers: int) -> Iterator[list[Piece]]:
    target = min(SHARD_BYTES, sum(piece.size for piece in pieces) / (4 * workers))
    part: list[Piece] = []
    size = 0
    for piece in pieces:
        part.append(piece)
        size += piece.size
        if size >= target or len(part) >= 4096:
            yield part
            part, size = [], 0
    if part:
        yield part


def _finished_receipts(destination: str, files: dict[str, Any], wanted: set[str]) -> list[dict[str, Any]]:
    """Receipts of earlier runs that are still right. Their pieces leave `wanted`."""
    kept = []
    with ThreadPoolExecutor(16) as threads:
        for receipt in threads.map(
            storage.read_json,
            [url for url in files if url.startswith(f"{destination}/receipts/") and _OURS.search(url)],
        ):
            whole = all(
                files.get(f"{destination}/{s['name']}", {}).get("size") == s["bytes"] for s in receipt["shards"]
            )
            if whole and wanted.issuperset(receipt["pieces"]):
                wanted.difference_update(receipt["pieces"])
                kept.append(receipt)
    return kept


def write_shards(
    source: Source,
    location: storage.Location,
    *,
    workers: int | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    advance: Advance | None = None,
) -> Manifest:
    destination, workers = storage.absolute(location), workers or os.cpu_count() or 1
    if not 16 <= source.size <= MAX_CHIP:
        raise InputError(f"--size runs from 16 to {MAX_CHIP} pixels, not {source.size}")
    storage.check_bucket(destination)
    expected, existing = _expected(source), storage.list_files(destination)
    failures: dict[str, str] = {}
    with ProcessPoolExecutor(workers) as pool:
        pieces = _plan(source, pool, workers, failures)
        inputs = storage.digest(sorted(piece.fingerprint for piece in pieces))
        if f"{destination}/{MANIFEST}" in existing and not overwrite:
            earlier = storage.read_json(f"{destination}/{MANIFEST}").get("preparation", {}).get("inputs")
            if earlier != inputs:
                raise InputError(
                    f"{destination} already holds shards of other files or settings. Give --overwrite to replace them"
                )
        wanted = {piece.fingerprint for piece in pieces}
        receipts = _finished_receipts(destination, existing, wanted)
        write: Callable[..., Any] = partial(
            write_part, replace(source, items=[]), expected=expected, destination=destination
        )
        running = {
            pool.submit(write, part): len(part)
            for part in _parts([p for p in pieces if p.fingerprint in wanted], workers)
        }
        done = len(pieces) - len(wanted)
        try:
            for future in as_completed(running):
                receipt, failed = future.result()
                receipts += [receipt] if receipt else []
                failures |= failed
                done += running[future]
                if advance:
                    advance(done, len(pieces))
        finally:
            pool.shutdown(cancel_futures=True)
    if failures and not skip_bad:
        causes = "\n  ".join(list(dict.fromkeys(failures.values()))[:10])
        raise InputError(
            f"{len(failures)} of {len(source.items)} files could not be sharded:\n  {causes}\n"
            "The finished shards are kept. Mend or remove those files and run the same command, or add --skip-bad"
        )
    manifest = _write_manifest(source, destination, receipts, expected, {"inputs": inputs, "skipped": failures})
    current = {manifest.index, *(s.name for s in manifest.shards), *(f"receipts/{r['name']}.json" for r in receipts)}
    for name in (url.removeprefix(f"{destination}/") for url in existing):
        if _OURS.fullmatch(name) and name not in current:
            storage.remove(f"{destination}/{name}")
    return manifest


def _write_manifest(
    source: Source, destination: str, receipts: list[dict[str, Any]], expected: tuple[Any, ...], notes: dict[str, Any]
) -> Manifest:
    shards = sorted((shard for receipt in receipts for shard in receipt["shards"]), key=lambda shard: shard["name"])
    if not shards:
        cause = (
            "no chip has both data and labels. Do the labels lie on the imagery?"
            if source.coding
            else "every chip is nodata"
        )
        raise InputError(f"nothing to shard: {cause}")
    # By key, so that the order of samples depends neither on how the work was shared out nor on reruns.
    records = sorted((key, number, *place) for number, shard in enumerate(shards) for key, *place in shard["records"])
    index = io.BytesIO()
    np.save(index, np.array([record[1:] for record in records], INDEX_ROW))
    index_sha256 = hashlib.sha256(index.getvalue()).hexdigest()
    tally = Tally()
    for receipt in receipts:
        tally.add(Tally.from_json(receipt["tally"]))
    mean, square = np.asarray(tally.sums["bands"]) / max(1, tally.sums["pixels"])
    known = sorted(filter(None, tally.resolutions))
    agree = known and None not in tally.resolutions and known[-1] <= 1.5 * known[0]
    splits = {split: count for split in SPLITS if (count := sum(s["count"] for s in shards if s["split"] == split))}
    reading = {
        key: value
        for key, value in asdict(source.reading).items()
        if value not in (None, False) or (key == "offset" and value == 0)
    }
    manifest = Manifest(
        bands=expected[0],
        units=expected[1],
        shape=(max(shape[0] for shape in tally.shapes), max(shape[1] for shape in tally.shapes)),
        resolution=float(f"{np.median(known):.3g}") if agree else None,
        splits=splits,
        shards=[ShardEntry(**{key: value for key, value in shard.items() if key != "records"}) for shard in shards],
        index=f"index-{index_sha256[:12]}.npy",
        index_sha256=index_sha256,
        statistics={"mean": mean.round(3).tolist(), "std": np.sqrt((square - mean**2).clip(min=0)).round(3).tolist()},
        task=source.task,
        classes=source.classes,
        class_ids=source.coding.class_ids
        if isinstance(source.coding, MaskCoding)
        else tuple(range(len(source.classes))),
        class_counts={
            s: np.asarray(tally.sums[f"classes/{s}"])[: len(source.classes)].tolist() for s in splits if source.task
        },
        multilabel=source.multilabel,
        background=source.background,
        dataset=source.dataset,
        preparation=notes
        | {"reading": reading, "chip": source.size, "resize": source.resize, "empty_chips": int(tally.sums["empty"])},
    )
    storage.write_bytes(f"{destination}/{manifest.index}", index.getvalue())
    storage.write_json(f"{destination}/{MANIFEST}", asdict(manifest))
    return manifest
