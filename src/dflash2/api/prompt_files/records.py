"""The records in a JSON, JSONL, CSV, Parquet, Arrow or text file, and the files in a folder that hold some."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dflash2.errors import DFlash2Error, first_line, notices
from dflash2.util.files import decode_text

MAX_FILE_BYTES = 256 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt")

# Files that describe a data set, and the caches that the `datasets` library leaves beside it.
_NOT_DATA = re.compile(r"(dataset_(infos?|dict)|state|manifest)\.json|cache-.*\.arrow|(README|LICEN[CS]E).*|\..*")
_HEADER_WITHIN = 20  # rows; titles and notes may come first
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_JSON = json.JSONDecoder(strict=False)


class Record(NamedTuple):
    where: str  # the file and the line, for messages
    value: Any  # for a row that cannot be read, the DFlash2Error that says why


def key_of(name: str) -> str:
    """A column's name without the differences in case and spacing that people type."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if suffix_of(path) in SUFFIXES and path.is_file())
    return sorted(path for path in files if not any(map(_NOT_DATA.fullmatch, path.relative_to(folder).parts)))


def read_records(path: Path, columns: Collection[str]) -> list[Record]:
    """A table's header must name one of `columns`, which are given as `key_of` spells them."""
    suffix = suffix_of(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if path.stat().st_size > MAX_FILE_BYTES or len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise DFlash2Error(f"{path} is too large: the limit is {MAX_FILE_BYTES >> 20} MB. Take a sample.")
    except (OSError, EOFError, zlib.error) as error:
        raise DFlash2Error(f"{path} cannot be read ({first_line(error)}). Check the file.") from None
    if suffix in (".parquet", ".arrow"):
        return _arrow_records(data, path)
    # Files that were concatenated keep their byte order marks.
    text = re.sub(r"(\r+\n|\r)\ufeff?|\n\ufeff", "\n", decode_text(data, path))
    if "\0" in text:
        raise DFlash2Error(f"{path} is not text. Save it as UTF-8 JSONL, CSV or text.")
    if suffix in (".csv", ".tsv"):
        return _table_records(text, path, columns)
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_records(text, path, columns)
    if suffix not in (".txt", ""):
        notices.warning("%s is not of a known type, so each line is read as one prompt.", path)
    return [Record(f"{path}, line {at}", line.strip()) for at, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_values(text: str, path: Path, line: int = 1) -> Iterator[Record]:
    """Values one after another, each on a line or spread over several. The first broken one ends them."""
    position = 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and (start := gap.end()) < len(text):
        line += gap[0].count("\n")
        try:
            value, position = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {line + text.count(chr(10), start, getattr(error, 'pos', start))}"
            problem = getattr(error, "msg", "too large").removesuffix(" at")
            yield Record(where, DFlash2Error(f"{where}: the JSON is broken ({problem}). Repair it there."))
            return
        yield Record(f"{path}, line {line}", value)
        line += text.count("\n", start, position)


def _json_records(text: str, path: Path, columns: Collection[str]) -> list[Record]:
    records = list(_json_values(text, path))
    if records and isinstance(records[-1].value, DFlash2Error):
        if re.match(r"\s*.*[\[{]\s*\n", text):  # indented JSON, whose lines are no records
            raise records[-1].value
        return [each for at, line in enumerate(text.split("\n"), 1) for each in _json_values(line, path, at)]
    items = records[0].value if len(records) == 1 else None
    items = _rows_in(items, columns) if isinstance(items, dict) else items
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


def _arrow_records(data: bytes, path: Path) -> list[Record]:
    import pyarrow.parquet

    kind = suffix_of(path)[1:].title()
    open_arrow = pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
    try:
        table = (
            open_arrow(data).read_all() if kind == "Arrow" else pyarrow.parquet.read_table(pyarrow.BufferReader(data))
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise DFlash2Error(f"{path} is not a whole {kind} file ({first_line(error)}). Fetch it again.") from None
    return [Record(f"{path}, row {number}", row) for number, row in enumerate(table.to_pylist(), 1)]


def _table_records(text: str, path: Path, columns: Collection[str]) -> list[Record]:
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = io.StringIO(text).readlines()
    headers = [found for delimiter in ",;\t|" if (found := _header(lines[:_HEADER_WITHIN], delimiter, columns))]
    if not headers:
        wanted = f"the column `{min(columns)}`" if len(columns) == 1 else "a column of prompts"
        raise DFlash2Error(
            f"{path} starts with {''.join(lines[:1]).strip()[:80]!r}, and has no header that names {wanted}. "
            "Name a column of its header with --field, or add a header row with `prompt`."
        )
    number, delimiter, names = min(headers, key=lambda header: (header[0], -len(header[2])))
    if twice := next((name for name in columns if names.count(name) > 1), None):
        raise DFlash2Error(f"{path} has two columns called `{twice}`. Rename one.")
    records = []
    for line, cells in _table_rows(lines, number + 1, delimiter if names[1:] else "\0"):  # one column has no delimiter
        where = f"{path}, line {line}"
        if isinstance(cells, csv.Error):
            records.append(Record(where, DFlash2Error(f"{where}: the quotes do not pair up ({cells}). Repair them.")))
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{where} has {len(cells)} cells under {len(names)} columns"
            records.append(Record(where, DFlash2Error(f"{problem}. Put text with {delimiter!r} in double quotes.")))
        elif any(cell.strip() for cell in cells) and [key_of(cell) for cell in cells] != names:
            records.append(
                Record(where, dict.fromkeys(names, "") | dict(zip(names, map(str.strip, cells), strict=False)))
            )
    return records


def _header(lines: list[str], delimiter: str, columns: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Its index, the delimiter and its names. Only titles may come before it, or else it is a row of data."""
    rows = [
        [key_of(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        for line in lines
    ]
    for number, names in enumerate(rows):
        if set(names) & set(columns):
            if len(names) == 1:  # a title looks like a row of one column, unless an empty line follows it
                titled = number == 0 or not any(rows[number - 1]) or lines[number - 1].startswith("sep=")
            else:
                titled = all(len(row) < len(names) or not any(row[1:]) for row in rows[:number])
            return (number, delimiter, names) if titled else None
    return None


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
