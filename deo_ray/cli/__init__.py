"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer

from deo_ray.cli import data, maps, models, serving, training
from deo_ray.errors import DeoRayError, InputError
from deo_ray.startup import spare_full_collections

app = typer.Typer(
    help="Earth observation from imagery in a bucket to delivered maps. Every path may be an s3:// URL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.demo,
    "inspect": data.inspect,
    "shard": data.shard,
    "pretrain": training.pretrain,
    "finetune": training.finetune,
    "train-cafe": training.train_cafe,
    "sweep": training.sweep,
    "evaluate": models.evaluate,
    "compare": models.compare,
    "analyse": models.analyse,
    "import": models.import_,
    "export": models.export,
    "map": maps.map_,
    "map-batch": maps.map_batch,
    "embed": maps.embed,
    "serve": serving.serve,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    spare_full_collections()
    warnings.filterwarnings("ignore", "'crs' was not provided")
    try:
        app(None if arguments is None else list(arguments), prog_name="deo-ray")
    except DeoRayError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    sys.exit(0)
