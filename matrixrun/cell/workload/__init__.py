"""Builds a workload's rows, from the config, a file or a generator."""
