# Two nodes on one Docker host train the demo, a lane on each, and keep it in a shared volume.
#
#     docker compose -f recipes/compose.yaml up --build
#
# For GPUs, remove TORCH_INDEX and give each node a device of its own; see docs/clusters.md.
x-node: &node
  build:
    context: ..
    args:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
  environment: &ranks
    WORLD_SIZE: "2"
    MASTER_ADDR: node0
    MASTER_PORT: "29500"
    GLOO_SOCKET_IFNAME: eth0
    OMP_NUM_THREADS: "1"  # Each node would take all of this host's cores.
  command: pipetrain train --config demo --pipeline-devices 0,1
  volumes:
    - workspace:/workspace
  shm_size: 1g  # NCCL needs more than a container's 64 MB.
  # When one node stops or fails, so does the other. That starts again, and waits for it.
  restart: on-failure:5
  stop_grace_period: 10m  # Time to save.

services:
  node0:
    <<: *node
    environment:
      <<: *ranks
      RANK: "0"
  node1:
    <<: *node
    environment:
      <<: *ranks
      RANK: "1"

volumes:
  workspace:
