"""What earlier runs taught: durations, memory and verdicts."""
