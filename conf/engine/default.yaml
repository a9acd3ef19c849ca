# The engine's own defaults, as a value to put beside the others on an axis.
