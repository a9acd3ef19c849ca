"""Keeps rules honest: audits, checks and lists them, and shrinks the failures behind them."""
