"""A private, copy-on-write view of the file system, in which writes to relative paths can do no harm."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from pathlib import Path

# Making a link takes microseconds, but a folder of training data may hold millions of files.
_MOST_LINKS_IN_A_FOLDER = 2000


def _fill_with_links(folder: Path, original: Path) -> None:
    with contextlib.suppress(OSError), os.scandir(original) as entries:
        for entry in itertools.islice(entries, _MOST_LINKS_IN_A_FOLDER):
            (folder / entry.name).symlink_to(entry.path)


class ShadowTree:
    """A folder that mirrors the file system with symbolic links, which are replaced by copies before a write."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def enter(self) -> None:
        """Change the working folder to its mirror image. Relative paths then read the same files as before."""
        real = Path.cwd()
        if real.is_relative_to(self._root):
            return
        mirror = self._root
        original = Path(real.anchor)
        for name in real.parts[1:]:
            mirror /= name
            original /= name
            if mirror.is_symlink():
                mirror.unlink()
            if not mirror.exists():
                mirror.mkdir(parents=True)
                _fill_with_links(mirror, original)
        mirror.mkdir(exist_ok=True)
        os.chdir(mirror)

    def detach(self, path: Path, keeps_content: bool = True) -> None:
        """Replace each link along the absolute path by a copy, so that a write to the path stays in this tree."""
        if not path.is_relative_to(self._root):
            return
        current = self._root
        for name in path.relative_to(self._root).parts:
            current /= name
            if not current.is_symlink():
                continue
            original = current.resolve()
            if original.is_relative_to(self._root):
                continue
            current.unlink()
            if original.is_dir():
                current.mkdir()
                _fill_with_links(current, original)
            elif original.is_file() and keeps_content:
                shutil.copyfile(original, current)
            elif original.is_file():
                current.touch()
