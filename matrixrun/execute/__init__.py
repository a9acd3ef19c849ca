"""Runs a schedule. The one home of Ray and tenacity."""
