"""Reading JSON schemas: following references, listing alternatives and rewriting subschemas."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

from dflash2.errors import DFlash2Error

Schema = Mapping[str, Any]

TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

_MAX_STEPS = 4096
_NOT_MERGED = {"type", "$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions", "$id", "$schema", "nullable"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
_DATA = {"const", "enum", "default", "examples", "required"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


class TooManyAlternativesError(DFlash2Error):
    pass


def resolve(reference: object, root: Schema) -> object:
    """What a `$ref` points to inside `root`, or None."""
    found: object = {"#": root}
    for step in unquote(str(reference)).split("/"):
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def step_allowance(steps: int = _MAX_STEPS) -> Iterator[int]:
    """Calls of `alternatives` that share one are bounded together."""
    return iter(range(steps))


def alternatives(schema: object, root: Schema, steps_left: Iterator[int]) -> list[Schema]:
    """The schema as a union of schemas that have one `type` or none, and no `$ref`, `allOf`, `anyOf` or `oneOf`."""
    found: list[Schema] = []
    # Each entry has the keywords gathered so far, the schemas that also apply, and the references that were followed.
    pending: list[tuple[Schema, list[object], set[str]]] = [({}, [schema], set())]
    for _ in islice(steps_left, _MAX_STEPS):
        gathered, rest, followed = pending.pop()
        if not rest:
            found += _split_by_type(gathered)
        elif isinstance(first := rest[0], _Union):
            pending += [(gathered, [member, *rest[1:]], followed) for member in reversed(first)]
        elif isinstance(first, Mapping):
            parts = [*listed(first, "allOf"), *(_Union(listed(first, key)) for key in ("anyOf", "oneOf"))]
            if "$ref" in first and (reference := str(first["$ref"])) not in followed:
                parts.append(resolve(reference, root))
                followed = followed | {reference}
            pending.append((_merged(gathered, first), [*filter(None, parts), *rest[1:]], followed))
        else:
            pending.append((gathered, rest[1:], followed))
        if not pending:
            return found or [{}]
    raise TooManyAlternativesError("A tool's schema has too many alternatives to enforce. Simplify its unions.")


def admits(types: Collection[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def properties(schema: Schema) -> Schema:
    return value if isinstance(value := schema.get("properties"), Mapping) else {}


def rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], Schema]) -> Any:
    """Apply `rewrite` to every subschema. A property that is named like a keyword is not mistaken for one."""
    if isinstance(schema, list):
        return [rewritten(each, rewrite) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            result[keyword] = {name: rewritten(each, rewrite) for name, each in value.items()}
        else:
            result[keyword] = value if keyword in _DATA else rewritten(value, rewrite)
    return rewrite(result)


def self_contained(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with all that it refers to moved into its own `$defs`."""
    references: list[str] = []

    def redirect(part: dict[str, Any]) -> Schema:
        part = {key: value for key, value in part.items() if key not in ("$defs", "definitions", "$id")}
        if resolve(reference := part.get("$ref"), root) is None:
            return part
        if reference not in references:
            references.append(str(reference))
        return part | {"$ref": f"#/$defs/part{references.index(str(reference))}"}

    result = rewritten(schema, redirect)
    # `references` grows while its entries are rewritten.
    parts = {f"part{number}": rewritten(resolve(each, root), redirect) for number, each in enumerate(references)}
    return {**result, "$defs": parts} if parts else result


class _Union(list[object]):
    """Schemas of which one applies."""


def _merged(gathered: Schema, schema: Schema) -> Schema:
    result = {**gathered, **{key: value for key, value in schema.items() if key not in _NOT_MERGED}}
    if "const" in schema:
        result["enum"] = [result.pop("const")]
    if "properties" in gathered:
        earlier = properties(gathered)
        later = properties(schema)
        both = {name: {"allOf": [earlier[name], later[name]]} for name in earlier.keys() & later.keys()}
        result["properties"] = {**earlier, **later, **both}
    if "required" in gathered:
        result["required"] = listed(gathered, "required") + listed(schema, "required")
    if declared := [kind for kind in listed(schema, "type") or [schema.get("type")] if kind in TYPES.values()]:
        declared += ["null"] * (schema.get("nullable") is True)
        earlier_types = gathered.get("type", declared)
        named = dict.fromkeys(declared + earlier_types)
        result["type"] = [kind for kind in named if admits(declared, kind) and admits(earlier_types, kind)]
    return result


def _split_by_type(schema: Schema) -> list[Schema]:
    if values := listed(schema, "enum"):
        kinds = dict.fromkeys(TYPES.get(type(value), "string") for value in values)
        return [
            {**schema, "type": kind, "enum": [value for value in values if TYPES.get(type(value), "string") == kind]}
            for kind in kinds
            if admits(schema.get("type", [kind]), kind)
        ]
    implied = [kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in schema]
    if "type" not in schema and not implied:
        return [schema]
    return [{**schema, "type": kind} for kind in schema.get("type", implied)]
