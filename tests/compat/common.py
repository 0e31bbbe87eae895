"""Where the stored files are, and how JSON files are compared with them."""

import json
from pathlib import Path

RELEASES = Path(__file__).parent
# Two tiny models with trained drafters, which other tests use too.
RECORDINGS = RELEASES / "21d8ff3"


def recorded(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text("utf-8"))


def outline(value, path="$"):
    """The path and type of everything in a JSON value, such as "$.choices[].index: number".

    A null has no type, since a later release may fill it in.
    """
    if isinstance(value, dict):
        return {path}.union(*(outline(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(outline(item, f"{path}[]") for item in value))
    if value is None:
        return {path}
    kind = "boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"
    return {path, f"{path}: {kind}"}


def missing(released, current):
    return sorted(set(released) - set(current))
