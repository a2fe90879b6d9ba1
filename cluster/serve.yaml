# serve deploy cluster/serve.yaml. The cluster's nodes need DEO_RAY_TOKEN in their environment.
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: deo-ray
    import_path: deo_ray.distributed.serve.app:build
    route_prefix: /
    args:
      models: {landcover: s3://CHANGE-ME/runs/segment/model}
      roots: [s3://CHANGE-ME/scenes, s3://CHANGE-ME/maps]
      state: s3://CHANGE-ME/jobs
      gpus: 0.5
      max_replicas: 8
