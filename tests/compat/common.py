"""Where the recordings are, and how today's values are compared with them."""

import json
from pathlib import Path

RECORDINGS = Path(__file__).parent / "v0.1.0"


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
