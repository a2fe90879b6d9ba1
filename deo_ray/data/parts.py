"""One process's share of sharding: pieces of scenes in, a tar for each split and a receipt out."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deo_ray import storage
from deo_ray.bands import Units
from deo_ray.classes import UNLABELLED
from deo_ray.data.source import Item, Sample, Source, read_samples
from deo_ray.data.tars import TarWriter
from deo_ray.errors import DeoRayError, InputError
from deo_ray.imagery.raster import gdal_environment


class Expected(NamedTuple):
    bands: tuple[str, ...]
    units: Units
    example: str  # the file that has them


@dataclass(frozen=True)
class Piece:
    item: Item
    chips: range | None  # None: the whole item
    size: int  # bytes, roughly
    fingerprint: str  # of its files and of every setting that shapes its samples


@dataclass
class Tally:
    """Sums that add up over pieces."""

    sums: defaultdict[str, Any] = field(default_factory=lambda: defaultdict(int))
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    resolutions: set[float | None] = field(default_factory=set)

    def add_sample(self, sample: Sample) -> None:
        pixels, sums = sample.pixels, self.sums
        rows, valid = pixels.values[:, ::4], pixels.valid[::4]
        values = (rows if valid.all() else rows * valid).astype(np.float64).reshape(len(rows), -1)
        sums["pixels"] += int(np.count_nonzero(valid))
        # Not a BLAS call, whose threads would fight the other processes for the cores.
        sums["bands"] += np.stack([values.sum(1), np.einsum("bp,bp->b", values, values)])
        self.shapes.add(pixels.valid.shape)
        self.resolutions.add(sample.resolution)
        if sample.mask is not None or sample.label is not None:
            labels = sample.mask.ravel() if sample.mask is not None else np.array(sample.label, int, ndmin=1)
            sums[f"classes/{sample.split}"] += np.bincount(labels, minlength=UNLABELLED + 1)

    def add(self, other: "Tally") -> None:
        for key, value in other.sums.items():
            self.sums[key] = self.sums[key] + value
        self.shapes |= other.shapes
        self.resolutions |= other.resolutions

    def as_json(self) -> dict[str, Any]:
        sums = {key: np.asarray(value).tolist() for key, value in self.sums.items()}
        return {"sums": sums, "shapes": list(self.shapes), "resolutions": list(self.resolutions)}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Tally":
        sums = defaultdict[str, Any](int, {key: np.array(value) for key, value in content["sums"].items()})
        return Tally(sums, set(map(tuple, content["shapes"])), set(content["resolutions"]))


def write_part(
    source: Source, pieces: list[Piece], expected: Expected, destination: str
) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """Gives the receipt, and the cause of failure of each bad file."""
    writers: dict[str, TarWriter] = {}
    done, failures, tally = [], {}, Tally()
    with gdal_environment(), storage.scratch_folder(f"{destination}/part") as folder:
        for piece in pieces:
            own, splits = Tally(), piece.item.chip_splits or ()
            own.sums["empty"] = sum(splits[chip] is None for chip in piece.chips or ()) if splits else 0
            try:
                for sample in read_samples(source, piece.item, piece.chips):
                    if sample is None:
                        own.sums["empty"] += 1
                        continue
                    if (sample.pixels.bands, sample.pixels.units) != (expected.bands, expected.units):
                        raise InputError(
                            f"{piece.item.image} has {', '.join(sample.pixels.bands)} in {sample.pixels.units}, but "
                            f"{expected.example} has {', '.join(expected.bands)} in {expected.units}. "
                            "Shard them separately"
                        )
                    if sample.split not in writers:
                        writers[sample.split] = TarWriter(folder / sample.split)
                    writers[sample.split].write(sample)
                    own.add_sample(sample)
            except DeoRayError as error:
                failures[piece.item.image] = str(error)
                for writer in writers.values():
                    writer.take_back()
            else:
                done.append(piece.fingerprint)
                tally.add(own)
                for writer in writers.values():
                    writer.keep()
        name, shards = storage.digest(done)[:12], []
        for split, writer in writers.items():
            sha256 = writer.close()
            if writer.records:
                shard = {"name": f"{split}-{sha256[:12]}.tar", "split": split, "count": len(writer.records)}
                shards.append(
                    shard | {"bytes": writer.path.stat().st_size, "sha256": sha256, "records": writer.records}
                )
                storage.publish(writer.path, f"{destination}/{shard['name']}")
    if not done:
        return None, failures
    receipt = {"name": name, "pieces": done, "shards": shards, "tally": tally.as_json()}
    storage.write_json(f"{destination}/receipts/{name}.json", receipt, indent=None)
    return receipt, failures
