# For planning without the hardware: one node with four L4.
device: cuda
nodes: 1
gpus: 4
gpu_types: [L4]
gpu_memory: 22GiB
cpus: 48
memory: 192GiB
