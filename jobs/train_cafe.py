"""Train CAFe-DINO: ray job submit -- python jobs/train_cafe.py key=value..."""

import sys

from deo_ray.cli import main

if __name__ == "__main__":
    main(["train-cafe", *sys.argv[1:]])
