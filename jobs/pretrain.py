"""Pretrain DEO: ray job submit -- python jobs/pretrain.py key=value..."""

import sys

from deo_ray.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
