# kubectl create secret generic deo-ray --from-literal=token=...
# kubectl apply -f cluster/network-policy.yaml -f cluster/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: deo-serve
spec:
  upgradeStrategy: {type: None}  # two clusters side by side would both run the jobs
  serveConfigV2: |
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
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Ray does not start without one; KubeRay 1.6 or later makes it
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata: &labelled
          labels: {app: deo-ray}
        spec:
          serviceAccountName: deo-ray
          containers:
            - &container
              name: ray
              image: CHANGE-ME/deo-ray:0.2.0
              env:
                - name: DEO_RAY_TOKEN
                  valueFrom:
                    secretKeyRef: {name: deo-ray, key: token}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *labelled
          spec:
            serviceAccountName: deo-ray
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "10", memory: 40Gi, nvidia.com/gpu: "1"}
