# For planning without the hardware: one node with eight H100.
device: cuda
nodes: 1
gpus: 8
gpu_types: [H100]
gpu_memory: 79GiB
cpus: 96
memory: 1TiB
