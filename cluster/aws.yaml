# ray up cluster/aws.yaml. Replace each CHANGE-ME first: the subnet is a private one, and the rest are outputs of
# infra/. Nodes get no public address, so run `ray up` and `ray dashboard` from inside the network.
cluster_name: deo-ray
max_workers: 16
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: CHANGE-ME/deo-ray:0.2.0
  container_name: deo-ray
  run_options: [--ulimit nofile=65536:65536, --env DEO_RAY_GPU_NODES=16x4]  # gpu_spot's max_workers and GPUs

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it only drives
    node_config: &node
      InstanceType: m7i.2xlarge
      IamInstanceProfile: {Name: deo-ray-head}
      SubnetIds: [CHANGE-ME]
      SecurityGroupIds: [CHANGE-ME]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu_spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *node
      InstanceType: g6e.12xlarge
      IamInstanceProfile: {Name: deo-ray-worker}
      InstanceMarketOptions: {MarketType: spot}

# The image has everything.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
