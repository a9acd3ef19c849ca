"""Audits, checks and lists known-issue rules, and shrinks failures to a minimal config."""
