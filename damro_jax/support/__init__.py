"""Errors, files, paths and progress: what every other part needs."""
