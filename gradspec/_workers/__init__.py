"""The one way to run work in another process, and to survive its crash. Nothing here imports torch."""
