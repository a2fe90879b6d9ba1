"""Many scenes: what is to be mapped where, and a result file for each that lets a rerun skip it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from deo_ray import storage
from deo_ray.classes import fold
from deo_ray.errors import InputError, StorageError
from deo_ray.imagery.catalogue import find_all_scenes
from deo_ray.mapping.options import Extras, MapOptions

FORMAT_VERSION = 1
ENDINGS = {"confidence": ".confidence.tif", "vectors": ".gpkg", "stac": ".stac.json", "preview": ".preview.png"}


@dataclass(frozen=True)
class SceneTask:
    key: str
    source: str
    after: str | None
    output: str  # the start of every output's name
    extras: tuple[str, ...]
    fingerprint: str  # of the model, the files and every setting that shapes the outputs

    @property
    def map_url(self) -> str:
        return f"{self.output}.tif"

    @property
    def result_url(self) -> str:
        return f"{self.output}.result.json"

    @property
    def extra_files(self) -> Extras:
        return Extras(**{kind: self.output + ENDINGS[kind] for kind in self.extras})

    @property
    def files(self) -> list[str]:
        return [self.map_url, *(self.output + ENDINGS[kind] for kind in self.extras)]

    def result(self) -> dict[str, Any] | None:
        return storage.read_json(self.result_url) if storage.exists(self.result_url) else None

    def is_done(self) -> bool:
        result = self.result() or {}
        return (
            result.get("status") == "done"
            and result["fingerprint"] == self.fingerprint
            and all(map(storage.exists, self.files))
        )

    def owned_files(self) -> list[str]:
        """What earlier runs on this same scene made, or began. Nothing else is replaced unasked."""
        result = self.result() or {}
        return result.get("owned", []) if result.get("source") == self.source else []

    def record(self, status: str, owned: Sequence[str], **details: Any) -> dict[str, Any]:
        result = {"format_version": FORMAT_VERSION, "source": self.source, "status": status, "owned": sorted(owned)}
        storage.write_json(self.result_url, result := result | {"fingerprint": self.fingerprint} | details)
        return result


def plan_tasks(
    model_sha256: str,
    sources: Sequence[storage.Location],
    destination: storage.Location,
    options: MapOptions,
    extras: Sequence[str] = (),
    after: storage.Location | None = None,
) -> list[SceneTask]:
    """Outputs mirror the scenes' paths. Later scenes pair with earlier ones by path."""
    if unknown := [kind for kind in extras if kind not in ENDINGS]:
        raise InputError(f"{unknown[0]!r} is not an output. Choose from {', '.join(ENDINGS)}")
    output, later_root = storage.absolute(destination), after and storage.absolute(after)
    storage.check_bucket(output)
    if any(f"{storage.absolute(source)}/".startswith(f"{output}/") for source in sources):
        raise InputError(f"the maps would go among their scenes in {output}. Give them a folder of their own")
    elsewhere = tuple(f"{root}/" for root in (output, later_root) if root)
    scenes = [
        scene for scene in find_all_scenes(sources, options.reading.roots) if not f"{scene.url}/".startswith(elsewhere)
    ]
    later = (
        {fold(scene.key): scene for scene in find_all_scenes([later_root], options.reading.roots)} if later_root else {}
    )
    settings = replace(options, block=1, max_pixels=None, reading=replace(options.reading, roots=None))
    tasks = []
    for scene in scenes:
        partner = next(iter(later.values())) if len(later) == len(scenes) == 1 else later.get(fold(scene.key))
        partner_url = partner.url if partner else later_root and f"{later_root}/{storage.name(scene.url)}"
        fingerprint = storage.digest(model_sha256, settings, sorted(extras), scene, partner)
        tasks.append(
            SceneTask(scene.key, scene.url, partner_url or None, f"{output}/{scene.key}", tuple(extras), fingerprint)
        )
    return tasks


def run_task(task: SceneTask, bundle: Any, options: MapOptions, overwrite: bool, **engine: Any) -> dict[str, Any]:
    """Map one scene unless that is done. A bad scene becomes a result, not an exception."""
    from deo_ray.mapping.maps import map_scene  # the server's front end plans tasks without importing torch

    for url in (task.result_url, *task.files):
        storage.check_inside(url, options.reading.roots)
    if not overwrite and task.is_done():
        return (task.result() or {}) | {"status": "skipped"}
    owned = task.owned_files()
    if not overwrite and (taken := [url for url in task.files if url not in owned and storage.exists(url)]):
        return {"status": "failed", "error": f"{taken[0]} exists, and was not made from {task.source}"}
    task.record("started", owned := list({*owned, *task.files}))
    try:
        result = map_scene(
            bundle,
            task.source,
            task.map_url,
            options,
            after=task.after,
            extras=task.extra_files,
            overwrite=True,
            **engine,
        )
    except (InputError, StorageError) as error:
        return task.record("failed", owned, error=str(error))
    return task.record("done", owned, files=result.files, **result.summary())
