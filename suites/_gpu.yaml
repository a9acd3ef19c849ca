# Cells on GPUs share a card, each within a budget that follows from its model and its engine's limits.
# A suite includes it with `defaults: [_gpu, _self_]`.
adjust:
  - when: {device: "!=cpu"}
    set: {resources.gpu_memory: auto}
