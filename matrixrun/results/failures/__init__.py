"""Groups failures by cause, finds the axes that explain them, and drafts rules."""
