# No compilation and no CUDA graphs: the quickest start.
enforce_eager: true
