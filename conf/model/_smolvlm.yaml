# What smolvlm and smolvlm_shrunk have in common.
id: HuggingFaceTB/SmolVLM-256M-Instruct
engine:
  # One tile for each image, where the default makes 17.
  mm_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
known_issues:
  smolvlm_single_tile:
    issue: docs/faults/vllm-smolvlm-single-tile.md
    reason: Older vLLM gives SmolVLM's encoder no pixels for an image of one tile, so images are split into five.
    versions: {vllm: "<0.32"}
    action: workaround
    set:
      engine.mm_processor_kwargs.do_image_splitting: true
      engine.mm_processor_kwargs.size.longest_edge: 1024
    error: cannot reshape tensor of 0 elements
