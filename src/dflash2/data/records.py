"""The records in a JSON, JSONL, CSV, Parquet or text file, however it was saved."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from dflash2.errors import DFlash2Error, first_line, notices

MAX_FILE_BYTES = 256 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")

_HEADER_WITHIN = 20  # rows; titles and notes may come first
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a table of one column, where a comma is part of the text
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_JSON = json.JSONDecoder(strict=False)
_JSON_WINDOW = 8192  # characters


class Record(NamedTuple):
    where: str  # the file and the line, for messages
    value: Any  # for a row that cannot be read, the DFlash2Error that says why


def key_of(name: str) -> str:
    """A column's name without the differences in case and spacing that people type."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_records(path: Path, columns: Collection[str]) -> list[Record]:
    """A table's header is the first row that names one of `columns`, which are given as `key_of` spells them."""
    suffix = path.suffix.lower()
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DFlash2Error(
                f"{path} has {size >> 20} MB, and the limit is {MAX_FILE_BYTES >> 20} MB. Take a sample."
            )
        if suffix == ".parquet":
            return _parquet_records(path)
        text = _read_text(path)
    except OSError as error:
        raise DFlash2Error(f"{path} cannot be read ({error.strerror or first_line(error)}). Check the file.") from None
    if suffix in (".csv", ".tsv"):
        return _table_records(text, path, columns)
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_records(text, path, columns)
    if suffix not in (".txt", ""):
        notices.warning("%s is not of a known type, so each line is read as one prompt.", path)
    return _lines(text, path)


def _read_text(path: Path) -> str:
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False
    )
    # The library's own ranking puts Windows-1252 above valid UTF-8 that has symbols such as € or Ω.
    reading = max(readings, key=lambda each: each.encoding == "utf_8", default=None)
    if reading is None or "\0" in str(reading):
        raise DFlash2Error(f"{path} is not text. Save it as UTF-8 JSONL, CSV or text.")
    if reading.encoding != "utf_8" and not reading.bom:
        notices.warning("%s is not UTF-8, so it is read as %s.", path, reading.encoding)
    # Files that were concatenated keep their byte order marks.
    return re.sub(r"(\r+\n|\r)\ufeff?|\n\ufeff", "\n", str(reading)).rstrip("\x1a")


def _lines(text: str, path: Path) -> list[Record]:
    lines = enumerate(text.split("\n"), 1)
    return [Record(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def _json_values(text: str, path: Path) -> Iterator[Record]:
    """Values one after another, each on a line or spread over several."""
    position = 0
    line = 1
    while (gap := _BETWEEN_VALUES.match(text, position)) and (start := gap.end()) < len(text):
        line += gap[0].count("\n")
        try:
            value, position = _json_value_at(text, start)
        except (ValueError, RecursionError) as error:
            found = "too large"
            if isinstance(error, json.JSONDecodeError):
                found = f"{error.msg} at line {line + error.lineno - 1}"
            value = DFlash2Error(f"{path}: the JSON that begins on line {line} is broken ({found}). Repair it there.")
            # The next record starts in the first column or in this one's. A deeper line may be a part of this one.
            indent = re.search(r"[ \t]*\Z", gap[0][-80:])
            openers = '[{["]' if text[start] == '"' else "[{[]"
            following = re.compile(f"\n({indent and indent[0]})?{openers}").search(text, start)
            position = following.start() if following else len(text)
        yield Record(f"{path}, line {line}", value)
        line += text.count("\n", start, position)


def _json_value_at(text: str, start: int) -> tuple[Any, int]:
    """The value and its end. It is parsed in a window, because an error counts all the lines before it."""
    size = _JSON_WINDOW
    while True:
        try:
            value, length = _JSON.raw_decode(text[start : start + size])
            return value, start + length
        except json.JSONDecodeError as error:
            cut_by_window = error.msg.startswith("Unterminated") or error.pos > size - 16
            if not cut_by_window or start + size >= len(text):
                raise
        size *= 16


def _json_records(text: str, path: Path, columns: Collection[str]) -> list[Record]:
    records = list(_json_values(text, path))
    if len(records) != 1:
        return records
    items = records[0].value
    if isinstance(items, dict):
        items = _rows_in(items, columns)
    if not isinstance(items, list) or (items and isinstance(items[0], dict) and "role" in items[0]):
        return records
    return [Record(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]


def _rows_in(document: dict[str, Any], columns: Collection[str]) -> list[Any] | None:
    """The rows of an object that wraps a list, or holds a table as pandas saves it. None if it is one record."""
    values = list(document.values())
    nested = bool(values) and all(isinstance(value, dict) for value in values)
    if any(key_of(key) in columns for key in document):
        if nested and all(index.isdecimal() for index in values[0]):
            return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
        return None
    if nested and all(index.isdecimal() for index in document):
        return values
    names = document.get("columns")
    if isinstance(names, list) and isinstance(rows := document.get("data"), list):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows]
    lists = [value for value in values if isinstance(value, list)]
    return lists[0] if len(lists) == 1 else None


def _parquet_records(path: Path) -> list[Record]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise DFlash2Error(f"{path} is not a whole Parquet file ({first_line(error)}). Fetch it again.") from None
    return [Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)]


def _table_records(text: str, path: Path, columns: Collection[str]) -> list[Record]:
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    headers = [
        (number, delimiter, names)
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if set(names := [key_of(name) for name in _cells(line, delimiter)]) & set(columns)
    ]
    if not headers:
        found = f"{path} starts with {lines[0][:80]!r}, and has no header that names"
        if len(columns) == 1:
            raise DFlash2Error(f"{found} the column `{min(columns)}`. Check --field against the header row.")
        raise DFlash2Error(
            f"{found} a column of prompts. Add a header row with `prompt`, or name the column with --field."
        )
    number, delimiter, names = min(headers, key=lambda header: (header[0], -len(header[2])))
    if len(names) == 1:
        delimiter = _NO_DELIMITER
    records = []
    for line, cells in _table_rows(io.StringIO(text).readlines(), number, delimiter):
        where = f"{path}, line {line}"
        if isinstance(cells, csv.Error):
            problem = f"{where}: the quotes do not pair up ({cells})"
            records.append(Record(where, DFlash2Error(f"{problem}. Repair that row.")))
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{where} has {len(cells)} cells under {len(names)} columns"
            records.append(Record(where, DFlash2Error(f"{problem}. Put text with {delimiter!r} in double quotes.")))
        elif any(cell.strip() for cell in cells) and [key_of(cell) for cell in cells] != names:
            row = dict.fromkeys(names, "") | dict(zip(names, map(str.strip, cells), strict=False))
            records.append(Record(where, row))
    return records


def _table_rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row with the number of its first line. After a broken row, parsing resumes on the next line."""
    swallowed = 0  # the lines before this were inside a broken row's quotes, and are not scanned to its end again
    while start < len(lines):
        ahead = (lines[at] for at in range(start, start + 1 if start < swallowed else len(lines)))
        reader = csv.reader(ahead, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield start + 1, next(reader)
            start += reader.line_num
        except csv.Error as error:
            # Text may begin with a quotation. Programs that write TSV seldom escape it, and people never do.
            literal = delimiter == "\t" or lines[start].count('"') % 2 == 0
            yield start + 1, lines[start].split(delimiter) if literal else error
            swallowed = max(swallowed, start + reader.line_num - 1)
            start += 1


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
