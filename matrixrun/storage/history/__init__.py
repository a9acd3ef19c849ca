"""history.json: the durations, memory use and results of cells in earlier runs."""
