"""Offline jobs: rows in, records out."""
