from deo_ray.cli import main

main()
