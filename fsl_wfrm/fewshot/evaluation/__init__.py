"""Scoring methods on episodes."""
