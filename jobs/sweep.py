"""Run a sweep: ray job submit -- python jobs/sweep.py key=value..."""

import sys

from deo_ray.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
