"""What an entry must declare before a check has something to do. Each says what is lacking, or returns None."""

from __future__ import annotations

from gradspec._spec.entry import ModuleInfo


def lacks_batch_dim(entry: ModuleInfo) -> str | None:
    return "the entry declares no batch_dim" if entry.batch_dim is None else None
