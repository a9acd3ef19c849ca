"""The commands `audit`, `check` and `issues`, which examine known-issue rules."""
