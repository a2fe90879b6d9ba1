"""Scenes to shards, in parallel. A rerun keeps what an earlier run finished."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from deo_ray import storage
from deo_ray.console import Advance
from deo_ray.data.manifest import INDEX_ROW, MANIFEST, SPLITS, Manifest, ShardEntry
from deo_ray.data.parts import Expected, Piece, Tally, write_part
from deo_ray.data.planning import expected_kind, plan_pieces
from deo_ray.data.processes import process_pool
from deo_ray.data.source import Source
from deo_ray.errors import InputError

SHARD_BYTES = 256 * 2**20
MAX_CHIP = 4096
_OURS = re.compile(r"(train|val|test)-[0-9a-f]{12}\.tar|(index-|receipts/)[0-9a-f]{12}\.(npy|json)")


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
    existing = storage.list_files(destination)
    with process_pool(workers) as pool:
        pieces, failures = plan_pieces(source, pool, workers)
        expected = expected_kind(source, pieces)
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
    source: Source, destination: str, receipts: list[dict[str, Any]], expected: Expected, notes: dict[str, Any]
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
        bands=expected.bands,
        units=expected.units,
        shape=(max(shape[0] for shape in tally.shapes), max(shape[1] for shape in tally.shapes)),
        resolution=float(f"{np.median(known):.3g}") if agree else None,
        splits=splits,
        shards=[ShardEntry(**{key: value for key, value in shard.items() if key != "records"}) for shard in shards],
        index=f"index-{index_sha256[:12]}.npy",
        index_sha256=index_sha256,
        statistics={"mean": mean.round(3).tolist(), "std": np.sqrt((square - mean**2).clip(min=0)).round(3).tolist()},
        task=source.task,
        classes=source.classes,
        class_ids=source.coding.class_ids if source.coding else tuple(range(len(source.classes))),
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
