"""The records in a JSON, JSONL, CSV, Parquet or text file, however it was saved."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dflash2.errors import DFlash2Error, first_line, notices

MAX_FILE_BYTES = 256 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")

_HEADER_WITHIN = 20  # rows; titles and notes may come first
_DELIMITERS = ",;\t|"
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as surrogateescape keeps it
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
        text = _decode(path.read_bytes(), path)
    except OSError as error:
        raise DFlash2Error(f"{path} cannot be read ({error.strerror or first_line(error)}). Check the file.") from None
    if suffix in (".csv", ".tsv"):
        records = _table_records(text, path, columns)
    elif suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        records = _json_records(text, path, columns)
    else:
        if suffix not in (".txt", ""):
            notices.warning("%s is not of a known type, so each line is read as one prompt.", path)
        records = _lines(text, path)
    return list(map(_refused_if_damaged, records)) if _STRAY_BYTE.search(text) else records


def _refused_if_damaged(record: Record) -> Record:
    if _STRAY_BYTE.search(json.dumps(record.value, ensure_ascii=False, default=str)):
        return Record(record.where, DFlash2Error(f"{record.where} has bytes that are not UTF-8. Repair that row."))
    return record


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1:  # UTF-16 without a byte order mark
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig" or b"\0" in data:
            line = data.count(b"\n", 0, error.start) + 1
            raise DFlash2Error(f"{path}, line {line}: this is not text. Save it as UTF-8 JSONL, CSV or text.") from None
        text = data.decode("cp1252", "replace")
        # A file with some valid non-ASCII UTF-8 is damaged UTF-8, not Windows-1252.
        if data.decode("utf-8", "ignore").isascii() and "\N{REPLACEMENT CHARACTER}" not in text:
            notices.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
        else:
            text = data.decode(encoding, "surrogateescape")
    if "\0" in text:
        raise DFlash2Error(f"{path} is not text. Save it as UTF-8 JSONL, CSV or text.")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _lines(text: str, path: Path) -> list[Record]:
    lines = enumerate(text.split("\n"), 1)
    return [Record(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def _json_values(text: str, path: Path) -> Iterator[Record]:
    """Values one after another, each on a line or spread over several."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    line = 1
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            found = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too large"
            value = DFlash2Error(f"{path}: the JSON that begins on line {line} is broken ({found}). Repair it there.")
            following = text.find("\n{", gap.end())  # only a brace in the first column surely starts a new record
            position = following if following >= 0 else len(text)
        yield Record(f"{path}, line {line}", value)
        line += text.count("\n", gap.end(), position)


def _json_records(text: str, path: Path, columns: Collection[str]) -> list[Record]:
    records = list(_json_values(text, path))
    if len(records) != 1:
        return records
    # A lone value is a list of records, an object that wraps such a list, or one record.
    items = records[0].value
    if isinstance(items, dict) and not any(key_of(key) in columns for key in items):
        lists = [value for value in items.values() if isinstance(value, list)]
        items = lists[0] if len(lists) == 1 else items
    if not isinstance(items, list) or (items and isinstance(items[0], dict) and "role" in items[0]):
        return records
    return [Record(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]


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
    number, delimiter, names = max(headers, key=lambda header: (len(header[2]) > 1, -header[0], len(header[2])))
    records = []
    for line, cells in _table_rows(io.StringIO(text).readlines(), number, delimiter):
        where = f"{path}, line {line}"
        if isinstance(cells, csv.Error):
            problem = f"{where}: the quotes do not pair up ({cells})"
            records.append(Record(where, DFlash2Error(f"{problem}. Repair that row.")))
            continue
        if len(names) == 1:
            cells = [delimiter.join(cells)]  # with one column, a delimiter is part of the text
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{where} has {len(cells)} cells under {len(names)} columns"
            records.append(Record(where, DFlash2Error(f"{problem}. Put text with {delimiter!r} in double quotes.")))
        elif any(cell.strip() for cell in cells) and [key_of(cell) for cell in cells] != names:
            row = dict.fromkeys(names, "") | dict(zip(names, map(str.strip, cells), strict=False))
            records.append(Record(where, row))
    return records


def _table_rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row with the number of its first line. After a broken row, parsing resumes on the next line."""
    while start < len(lines):
        reader = csv.reader((lines[at] for at in range(start, len(lines))), delimiter=delimiter, strict=True)
        try:
            yield start + 1, next(reader)
            start += reader.line_num
        except csv.Error as error:
            yield start + 1, error
            start += 1


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
