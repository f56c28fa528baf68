"""Prints docs/faults.md from the database's rules: python docs/make_faults_page.py > docs/faults.md"""

from modules_db.faults import KNOWN_FAULTS

HEAD = """# Faults that the database exposes

Each row is a strict expected failure in `modules_db/faults.py`, or a skip where the fault is a crash. The rules were
run on torch 2.9 with torch_xla 2.9.0, on 2.13 and on 2.16, on an x86-64 CPU. A release between them may have fixed a
fault already; its rule then fails as an unexpected pass. `make_faults_page.py` writes this page.
"""


def row(rules):
    first = rules[0]
    entries = dict.fromkeys(name.removeprefix("nn_") for rule in rules for name in rule.entry)
    checks = dict.fromkeys(name for rule in rules for name in rule.checks) or ["all"]
    releases = max((str(rule.torch) for rule in rules), key=lambda text: text == ">=2.9")
    words = [f"{first.entry[0]}_", *first.sample[:1], *([f"{first.mode}_mode"] if first.mode else [])]
    selection = f"--check {(first.checks or ['forward'])[0]} --device {(first.device or ['cpu'])[0]}"
    command = f"gradspec run --no-rules {selection} -k '{' and '.join(words)}'"
    return f"| {first.reason} | {', '.join(entries)} | {', '.join(checks)} | `{releases}` | `{command}` |"


def table(title, rules):
    by_reason = {}
    for rule in rules:
        by_reason.setdefault(rule.reason, []).append(rule)
    head = [f"## {title}", "", "| Fault | Entries | Checks | torch | To see it |", "|---|---|---|---|---|"]
    return "\n".join([*head, *map(row, by_reason.values())])


if __name__ == "__main__":
    print(HEAD)
    print(table("torch", [rule for rule in KNOWN_FAULTS if rule.device != ("xla",)]), end="\n\n")
    print(table("torch_xla", [rule for rule in KNOWN_FAULTS if rule.device == ("xla",)]))
