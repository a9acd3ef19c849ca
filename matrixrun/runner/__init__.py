"""Takes a run from the selection of its cells to its last event."""
