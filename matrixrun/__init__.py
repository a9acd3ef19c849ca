"""A test runner for LLM inference stacks."""

__version__ = "0.1.0"
