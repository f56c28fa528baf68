"""What a command has found, read from its report."""

from collections import Counter

from gradspec import Report


def counts(path="report.json"):
    return dict(Counter(str(result.status) for result in Report.load(path).results))


def ending(command, *words):
    """The exit status, and how many cases have each status."""
    status, _ = command(*words, "--json", "report.json")
    return status, counts()
