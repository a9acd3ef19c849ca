# The engine's own defaults, for use as one value of an axis.
