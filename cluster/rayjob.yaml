# kubectl apply -f cluster/network-policy.yaml -f cluster/rayjob.yaml
# The service account deo-ray gives access to the bucket. Deleted and applied again, the job resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: deo-pretrain
spec:
  entrypoint: >-
    deo-ray pretrain preset=paper data.url=s3://CHANGE-ME/shards/fmow run.storage=s3://CHANGE-ME/runs
    teacher.weights=s3://CHANGE-ME/weights/dinov3-vitl16 train.use_gpu=true train.workers=16 train.min_workers=8
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
                - {name: DEO_RAY_GPU_NODES, value: 4x4}  # the gpu group's maxReplicas and GPUs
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
                  limits: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4"}
