"""The value types that all other packages share, with their parsing and masking."""
