"""Map every scene under a prefix: ray job submit -- python jobs/map.py MODEL SRC... DEST"""

import sys

from deo_ray.cli import main
from deo_ray.cli.maps import job_arguments

if __name__ == "__main__":
    main(job_arguments(sys.argv[1:]))
