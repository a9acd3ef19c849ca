"""The terminal's output: live progress and the final summary."""
