"""Train a head: ray job submit -- python jobs/finetune.py key=value..."""

import sys

from deo_ray.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
