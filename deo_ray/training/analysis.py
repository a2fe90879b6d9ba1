"""The supplement's analyses: a backbone's likeness to its teacher (D.1), and what it costs to run (Table 9)."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from deo_ray import storage
from deo_ray.data.shards import Shards
from deo_ray.errors import InputError
from deo_ray.models.bundle import best_device, open_bundle
from deo_ray.models.card import PHOTOGRAPH
from deo_ray.recipes.probes import linear_cka
from deo_ray.training import probing
from deo_ray.training.pretrain import TeacherConfig

SIDE, SECONDS = 224, 3


def _peak_megabytes(model: nn.Module, x: Tensor) -> float:
    """Weights and the most activations held at once."""
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        model(x)
        return torch.cuda.max_memory_allocated() / 1e6
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(x)
    changes = [
        event.self_cpu_memory_usage for event in sorted(profile.events(), key=lambda event: event.time_range.start)
    ]
    return (sum(p.nbytes for p in model.parameters()) + int(torch.tensor(changes).cumsum(0).max())) / 1e6


@torch.no_grad()
def running_cost(model: nn.Module, x: Tensor, country: str) -> dict[str, float]:
    from codecarbon import OfflineEmissionsTracker

    # Neither fused attention on a CPU nor oneDNN's products are counted.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), without_onednn, FlopCounterMode(display=False) as counter:
        model(x[:1])
    memory, images = _peak_megabytes(model, x), 0
    tracker = OfflineEmissionsTracker(
        country_iso_code=country.upper(), output_methods=[], log_level="critical", allow_multiple_runs=True
    )
    tracker.start()
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        images += len(model(x).cpu())
    carbon = tracker.stop()
    if carbon is None:
        raise InputError(f"energy could not be estimated. Is {country!r} a three-letter ISO country code?")
    return {
        "images_per_second": images / seconds,
        "gflop_per_image": counter.get_total_flops() / 1e9,
        "peak_memory_mb": memory,
        "kwh_per_million_images": 1e6 * tracker.final_emissions_data.energy_consumed / images,
        "kg_co2_per_million_images": 1e6 * carbon / images,
    }


def analyse_backbone(
    model: storage.Location, location: storage.Location, teacher: str | None, weights: str | None, country: str
) -> dict[str, Any]:
    device, shards = best_device(), Shards(location)
    bundle, manifest = open_bundle(model, device), shards.manifest
    if bundle.card.kind != "backbone":
        raise InputError(f"{model} is a {bundle.card.kind} model, and this takes a bare backbone")
    bundle.card.input_for(manifest.bands, manifest.units, shards.url)
    settings = bundle.card.provenance.get("settings", {})
    config = TeacherConfig(
        teacher or settings.get("teacher.name", TeacherConfig.name), weights, size=settings.get("teacher.size")
    )
    frozen, rows, side = config.load().to(device), probing.some_of(shards.rows(["all"])), bundle.card.tile
    theirs = probing.vectors(lambda rgb: frozen(rgb).vector, PHOTOGRAPH, shards, rows, device, side)[0]
    frozen.cpu()  # it must not count towards the backbone's memory
    cka = {
        "rgb" if len(profile.bands) == 3 else "ten_bands": linear_cka(
            probing.vectors(bundle.model, profile, shards, rows, device, side)[0], theirs
        )
        for profile in reversed(bundle.card.inputs)
        if not profile.mismatch(manifest.bands, manifest.units)
    }
    x = torch.randn(64 if device.type == "cuda" else 4, len(bundle.card.inputs[0].bands), SIDE, SIDE, device=device)
    cost = {"device": str(device), "input": list(x.shape)} | running_cost(bundle.model, x, country)
    return {"teacher": config.name, "samples": len(rows), "linear_cka": cka, "inference": cost}
