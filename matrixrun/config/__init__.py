"""Reads suites, config groups and overrides. Only this package imports Hydra and OmegaConf."""
