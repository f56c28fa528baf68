"""Blocks that today's models are made of, each with a plain twin and the laws that it keeps."""

from gradspec import ModuleInfo
from modules_db.blocks import attention, feed_forward, graphs, language, mixers, vision

block_db: list[ModuleInfo] = [
    entry for family in (attention, mixers, feed_forward, vision, graphs, language) for entry in family.entries
]

__all__ = ["block_db"]
