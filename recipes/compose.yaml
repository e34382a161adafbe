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
  # torchrun reads each of its flags from a PET_ variable too.
  environment: &torchrun
    PET_NNODES: "2"
    PET_NPROC_PER_NODE: "1"
    PET_MASTER_ADDR: node0
    PET_MAX_RESTARTS: "3"
    GLOO_SOCKET_IFNAME: eth0
    OMP_NUM_THREADS: "1"  # Each node would take all of this host's cores.
  command: torchrun -m pipetrain train --config demo --pipeline-devices 0,1
  volumes:
    - workspace:/workspace
  shm_size: 1g  # NCCL needs more than a container's 64 MB.
  # torchrun ends when it loses node0. It then starts again, and waits for node0 to come back.
  restart: on-failure:3
  stop_grace_period: 10m  # Time to save. The image tells torchrun to wait as long.

services:
  node0:
    <<: *node
    environment:
      <<: *torchrun
      PET_NODE_RANK: "0"
  node1:
    <<: *node
    environment:
      <<: *torchrun
      PET_NODE_RANK: "1"

volumes:
  workspace:
