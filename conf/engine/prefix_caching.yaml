enable_prefix_caching: true
