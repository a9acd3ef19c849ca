"""Reads suites, groups and overrides. The one home of Hydra and OmegaConf."""
