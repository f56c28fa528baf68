from gradspec import Rule

KNOWN_FAULTS: list[Rule] = []
