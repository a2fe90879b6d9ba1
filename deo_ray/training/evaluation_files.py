"""An evaluation's files: its JSON, its confusion matrix, and sample predictions."""

import numpy as np
from PIL import Image

from deo_ray import storage
from deo_ray.imagery import pictures
from deo_ray.imagery.scene import Pixels
from deo_ray.training.evaluation import Evaluation


def _samples(outcome: Evaluation, classes: list[str]) -> Image.Image:
    batch, colours, columns = outcome.examples, pictures.class_colours(classes), []
    assert batch is not None and batch.target is not None and outcome.predicted is not None
    for row, key in enumerate(batch.keys):
        dates = [(storage.name(key)[-22:], batch.image)] + ([] if batch.after is None else [("after", batch.after)])
        panels = [
            (title, pictures.true_colour(Pixels(x[row].numpy(), batch.valid[row].numpy(), batch.bands, batch.units)))
            for title, x in dates
        ]
        for title, labels in (("true", batch.target[row].numpy()), ("predicted", outcome.predicted[row].numpy())):
            if labels.ndim < 2:
                labels = np.flatnonzero(labels) if labels.ndim else labels[None]
                title, labels = (
                    f"{title}: {', '.join(classes[k] for k in labels)}",
                    np.array([labels if labels.size else [len(classes)]]),
                )
            panels.append((title, pictures.class_picture(labels, colours)))
        columns.append([(title, panel.resize((192, 192), Image.Resampling.NEAREST)) for title, panel in panels])
    return pictures.sheet(list(zip(*columns, strict=True)), list(zip(classes, colours, strict=True)), least=192)


def write_evaluation(outcome: Evaluation, location: storage.Location) -> list[str]:
    folder, drawn = storage.absolute(location), {}
    storage.write_json(f"{folder}/evaluation.json", outcome.result)
    if outcome.examples is not None:
        classes, counts = outcome.result["protocol"]["classes"], np.array(outcome.result["confusion"])
        drawn["samples.png"] = _samples(outcome, classes)
        if counts.ndim == 2:
            drawn["confusion.png"] = pictures.confusion_picture(counts, classes)
    for name, picture in drawn.items():
        pictures.save_picture(picture, f"{folder}/{name}")
    return [f"{folder}/{name}" for name in ("evaluation.json", *drawn)]
