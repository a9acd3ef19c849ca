"""Writes junit.xml."""
