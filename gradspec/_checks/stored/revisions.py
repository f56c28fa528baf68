"""Exports a git revision to a temporary folder, without touching the checkout, its index or its history."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import attrs

from gradspec._checks.stored.snapshot_files import MANIFEST
from gradspec._core.errors import UsageError
from gradspec._core.user_code import is_own_file
from gradspec._spec.validation import as_tuple

#: A line of a commit message that starts with this accepts the changes of the classes or entries that it names.
ACCEPT_TRAILER = "Gradspec-Accept"
_RECORD = "revision.json"
_TREE = "tree"
_SUBMODULE_MODE = "160000"
# With a split index, git would write into the repository. With a sparse checkout, it would leave files out.
_PLAIN_INDEX = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "-c", "core.fsmonitor=false")
#: The folder of each revision that this process has exported.
_EXPORTED: dict[Revision, str] = {}


@attrs.frozen
class Revision:
    """A commit of the repository that holds the working folder."""

    #: As the user wrote it, such as "origin/main".
    name: str
    commit: str
    #: The top folder of the user's working tree.
    checkout: str
    #: The names in the `ACCEPT_TRAILER` lines of the commits that came after it.
    accepted: tuple[str, ...] = attrs.field(converter=as_tuple)
    #: The folder that holds the commit's files, once they are exported.
    tree: str = ""

    def holds(self, path: str) -> bool:
        """Return whether a path is part of the checkout. A virtual environment inside the checkout is not."""
        real = os.path.realpath(path)
        return Path(real).is_relative_to(self.checkout) and is_own_file(real) and not self.is_exported(path)

    def is_exported(self, path: str) -> bool:
        """Return whether a path lies among the exported files."""
        return Path(path).is_relative_to(self.tree)

    def has_version_of(self, file: str) -> bool:
        """Return whether the commit itself has a file of the checkout. A link to an ignored file does not count."""
        if not self.holds(file):
            return False
        old_file = os.path.realpath(self.old_path(file))
        return os.path.isfile(old_file) and self.is_exported(old_file)

    def old_path(self, path: str) -> str:
        """Return where the revision has a path of the checkout, whether or not it exists there."""
        return str(Path(self.tree, Path(path).resolve().relative_to(self.checkout)))


def _git(folder: str, *words: str, variables: Mapping[str, str] | None = None) -> str:
    """Run git in a folder and return its output. Raise UsageError with git's own message if it fails."""
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **(variables or {})}
    try:
        done = subprocess.run(["git", *words], cwd=folder, env=environment, capture_output=True, check=False)
    except OSError as error:
        raise UsageError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"git says: {message}")
    return os.fsdecode(done.stdout)


def _accepted_names(checkout: str, commit: str) -> list[str]:
    """Read the trailers of the commits after `commit`. So an acceptance ends by itself once its branch is merged."""
    try:
        messages = _git(checkout, "log", "--format=%B", f"{commit}..HEAD", "--")
    except UsageError:  # A new branch may have no commit yet.
        return []
    lines = re.findall(rf"^\s*{ACCEPT_TRAILER}:(.*)$", messages, re.MULTILINE | re.IGNORECASE)
    return sorted(set(" ".join(lines).replace(",", " ").split()))


def _find_revision(name: str) -> Revision:
    """Look a revision up in the repository of the working folder."""
    problem = f"cannot compare against {name!r}: it is neither a folder with a {MANIFEST} nor a git revision"
    try:
        checkout = os.path.realpath(_git(".", "rev-parse", "--show-toplevel").removesuffix("\n"))
    except UsageError as error:
        raise UsageError(f"{problem} ({error})") from None
    try:
        commit = _git(checkout, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except UsageError:
        if _git(checkout, "rev-parse", "--is-shallow-repository").strip() == "true":
            problem += "; this clone is shallow, so fetch the revision first (on GitHub Actions: `fetch-depth: 0`)"
        raise UsageError(problem) from None
    return Revision(name, commit, checkout, _accepted_names(checkout, commit))


def _write_files(repository: str, commit: str, tree: Path) -> None:
    """Write the files of a commit and of its submodules. Unlike `git archive`, this ignores `export-ignore`."""
    tree.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        own_index = {"GIT_INDEX_FILE": os.path.join(scratch, "index")}
        _git(repository, *_PLAIN_INDEX, "read-tree", commit, variables=own_index)
        _git(repository, *_PLAIN_INDEX, "checkout-index", "--all", f"--prefix={tree}{os.sep}", variables=own_index)
    for line in _git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        facts, _, path = line.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and Path(repository, path, ".git").exists():
            # If the submodule lacks that commit, its folder stays empty, and importing from it is an error.
            with contextlib.suppress(UsageError):
                _write_files(os.path.join(repository, path), facts.split()[2], tree / path)


def _link_untracked_files(checkout: str, tree: Path) -> None:
    """Link what no commit holds but the old code may need: generated files, compiled extensions and data.

    Python files that are untracked and not ignored are new code, and stay out.
    """
    listing = ("ls-files", "-z", "--others", "--exclude-standard")
    ignored = _git(checkout, *listing, "--ignored", "--directory").split("\0")
    data_files = [path for path in _git(checkout, *listing).split("\0") if not path.endswith(".py")]
    for path in filter(None, [*ignored, *data_files]):
        link = tree / path
        is_bytecode = link.name == "__pycache__" or link.suffix == ".pyc"
        # The parent may itself be a link into the checkout, where nothing must be created.
        has_parent = link.parent.is_dir() and link.parent.resolve().is_relative_to(tree)
        if has_parent and not is_bytecode and not os.path.lexists(link):
            with contextlib.suppress(OSError):  # Windows may not allow links.
                link.symlink_to(Path(checkout, path))


def _remove_at_exit(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _export(revision: Revision) -> str:
    """Write the revision to a new temporary folder that lasts as long as this process, and return that folder."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="gradspec-revision-"))
    atexit.register(_remove_at_exit, folder, os.getpid())
    tree = Path(folder, _TREE)
    try:
        _write_files(revision.checkout, revision.commit, tree)
        _link_untracked_files(revision.checkout, tree)
    except UsageError as error:
        raise UsageError(f"cannot read the files of {revision.name}: {error}") from None
    Path(folder, _RECORD).write_text(json.dumps(attrs.asdict(attrs.evolve(revision, tree=str(tree)))))
    return folder


def baseline_folder(against: str | os.PathLike[str]) -> str:
    """Return the absolute folder that `--against` stands for: the user's snapshots, or an exported revision."""
    name = os.fspath(against)
    if Path(name, MANIFEST).exists():
        return os.path.abspath(name)
    revision = _find_revision(name)
    if revision not in _EXPORTED:
        _EXPORTED[revision] = _export(revision)
    return _EXPORTED[revision]


def revision_in(folder: str) -> Revision | None:
    """Return the revision in a folder from `baseline_folder`, or None if the folder holds snapshots."""
    if Path(folder, MANIFEST).exists() or not Path(folder, _RECORD).exists():
        return None
    return Revision(**json.loads(Path(folder, _RECORD).read_text()))
