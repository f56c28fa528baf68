"""Entries without writing them: recording a model, coverage, and the search for failing inputs."""
