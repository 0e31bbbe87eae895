"""Users' prompt files, as people really save them."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from dflash2 import DFlash2Error
from dflash2.api.prompt_files import records
from dflash2.api.prompt_files.prompts import read_prompts
from dflash2.measure.datasets import load_datasets
from dflash2.train.prompts.data import read_data

A = "Café, or tea?"
B = "Sort a list"
FILES = {
    "plain.jsonl": f'{{"prompt": "{A}"}}\n\n{{"id": 2, "prompt": "{B}"}}',
    "strings.jsonl": f'"{A}"\n"{B}"\n',
    "commas.jsonl": f'{{"Question ": "{A}"}},\n{{"question": "{B}"}},\n',
    "array.jsonl": json.dumps([{"text": A}, {"text": B}], indent=2),
    "lines.json": json.dumps({"problem": A}, indent=2) + json.dumps({"problem": B}),
    "wrapped.json": json.dumps({"version": 1, "prompts": [A, B]}),
    "openai.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in (A, B)),
    "parts.json": json.dumps([[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in (A, B)]),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]} for text in (A, B)]
    ),
    "json.txt": f'{{"prompt": "{A}"}}\n{{"prompt": "{B}"}}\n',
    "lines.txt": f"{A}  \n\n{B}\n",
    "commas.csv": f'id,prompt\n1,"{A}"\n2,{B}\n',
    "semicolons.CSV": f"sep=;\nID; Prompt ;Note\n1;{A};\n;;\n2;{B}\n",
    "titled.csv": f'My prompts,\n,\nid,"Question"\n1,"{A}"\nid,Question\n2,{B},\n3,\n',
    "one-column.csv": f"prompt\n{A}\n{B}\n",
    "tabs.tsv": f"prompt\tid\n{A}\t1\n{B}\t2\n",
    "spaced.csv": f'id, prompt\n1, "{A}"\n2, {B}\n',
    "counts.csv": f'turns,prompt\n1,"{A}"\n2,{B}\n',
    "names.csv": f'user,message\nann,"{A}"\nbob,{B}\n',
    "ids.jsonl": "\n".join(json.dumps({"conversation": "c-7", "question": 3, "text": text}) for text in (A, B)),
    "cells.csv": f'messages\n"[{{""role"": ""user"", ""content"": ""{A}""}}]"\n"{[{"role": "user", "content": B}]}"',
    "columns.json": json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": A, "1": B}}),
    "index.json": json.dumps({"0": {"prompt": A}, "1": {"prompt": B}}),
    "split.json": json.dumps({"columns": ["id", "prompt"], "index": [0, 1], "data": [[1, A], [2, B]]}),
}


def read(tmp_path, name, content, field=None):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(path, field)


def texts(conversations):
    return [conversation.messages[-1]["content"] for conversation in conversations]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-32", "\r")],
)
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(tmp_path, name, encoding, newline):
    assert texts(read(tmp_path, name, FILES[name].replace("\n", newline).encode(encoding))) == [A, B]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [[A, B]]}), tmp_path / "set.parquet")
    assert read_prompts(tmp_path / "set.parquet") == [([{"role": "user", "content": A}], (B,), None, None, None)]


def test_history_system_text_and_context_are_kept(tmp_path):
    history = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    rows = [
        {"messages": [*history, {"role": "assistant", "content": "old"}]},
        {"system": "S", "instruction": A, "input": B},
    ]
    first, second = read(tmp_path, "rows.json", json.dumps(rows))
    assert first.messages == history
    assert second.messages == [{"role": "system", "content": "S"}, {"role": "user", "content": f"{A}\n\n{B}"}]


def test_bare_functions_count_as_tools(tmp_path):
    tools = [{"name": "f"}, {"type": "function", "function": {"name": "g"}}]
    (conversation,) = read(tmp_path, "rows.jsonl", json.dumps({"prompt": A, "tools": json.dumps(tools)}))
    assert [tool["function"]["name"] for tool in conversation.tools] == ["f", "g"]


def test_quoted_cells_and_a_named_column(tmp_path):
    table = 'prompt,My Task\nx,"Say ""hi"",\r\nthen stop"\n'
    assert texts(read(tmp_path, "table.csv", table, "my task")) == ['Say "hi",\nthen stop']


def test_empty_prompts_are_counted(tmp_path, caplog):
    rows = [{"prompt": text} for text in ("a", " ", None)]
    rows += [{"messages": [{"role": "user", "content": text}]} for text in ("", None)]
    assert texts(read(tmp_path, "rows.jsonl", "\n".join(map(json.dumps, rows)))) == ["a"]
    assert "skipped: 4" in caplog.text
    assert "line 2" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("table.csv", 'prompt\n"As JSON:\nid,user\n1,bob"\nNext', ["As JSON:\nid,user\n1,bob", "Next"]),
        ("quote.tsv", 'id\tprompt\n1\t"To be" is from?\n2\t"Open\n3\tHi', ['"To be" is from?', '"Open', "Hi"]),
        ("quote.csv", 'prompt\n"To be", is from?\nHi', ['"To be", is from?', "Hi"]),
        ("joined.csv", "\ufeffprompt\nHi\n\ufeffprompt\nYo\n", ["Hi", "Yo"]),
        ("symbols.txt", "Simplify (p↔q)∧(r↔q)", ["Simplify (p↔q)∧(r↔q)"]),
        ("short.csv", "prompt,text\nHi,A longer text.\nYo,And another.", ["Hi", "Yo"]),
        ("asks.txt", "What does <|im_start|>user mean?", ["What does <|im_start|>user mean?"]),
    ],
)
def test_text_that_looks_like_structure_stays_text(tmp_path, name, content, expected):
    assert texts(read(tmp_path, name, content)) == expected


def test_two_columns_of_text_are_never_settled_by_skipping_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("question,text\n42,A note.\nWhy?,Another note.")
    with pytest.raises(DFlash2Error, match="--field"):
        read_prompts(tmp_path / "rows.csv", skip_bad=True)
    assert texts(read_prompts(tmp_path / "rows.csv", "question")) == ["42", "Why?"]


def test_alpacas_history_and_system_prompt(tmp_path):
    row = {"instruction": A, "input": "", "output": B, "text": "All of it.", "history": [["Q", "R"]]}
    (conversation,) = read(tmp_path, "rows.json", json.dumps([row | {"system_prompt": "S"}]))
    said = [(each["role"], each["content"]) for each in (*conversation.messages, conversation.reply)]
    assert said == [("system", "S"), ("user", "Q"), ("assistant", "R"), ("user", A), ("assistant", B)]


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n{}<end_of_turn>",
        "<|user|>\n{}</s>\n<|assistant|>\n{}</s>",
        "<s>[INST] {} [/INST] {} </s>",
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n{} [/INST] {} </s>",
        "### Human: {}### Assistant: {}",
    ],
)
def test_a_rendered_chat_is_split_into_its_messages(tmp_path, text):
    (conversation,) = read(tmp_path, "rows.jsonl", json.dumps({"text": text.format(A, B)}))
    assert (conversation.messages[-1], conversation.reply["content"]) == ({"role": "user", "content": A}, B)


def test_a_folder_is_read_without_its_manifests_and_caches(tmp_path):
    for name, text in [("data-00000-of-00001.arrow", A), ("cache-1f.arrow", "cached")]:
        table = pyarrow.table({"prompt": [text]})
        with pyarrow.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    (tmp_path / "more.jsonl.gz").write_bytes(gzip.compress(json.dumps({"prompt": B}).encode()))
    for name in ("dataset_info.json", "state.json", "LICENSE.txt"):
        (tmp_path / name).write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    assert texts(read_data([str(tmp_path)], None)) == [A, B]
    assert sorted(texts(load_datasets([str(tmp_path)], 9)[tmp_path.name])) == [A, B]


def test_the_limit_applies_to_what_a_compressed_file_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(DFlash2Error, match="limit is 1 MB"):
        read(tmp_path, "rows.txt.gz", gzip.compress(b"a\n" * (1 << 20)))


@pytest.mark.parametrize("field", ["log.body.messages", "Log.Body", "log.body.messages.0.content"])
def test_a_field_may_be_a_dotted_path(tmp_path, field):
    body = {"messages": [{"role": "user", "content": A}]}
    assert texts(read(tmp_path, "log.jsonl", json.dumps({"log": {"body": body}}), field)) == [A]
    with pytest.raises(DFlash2Error, match="line 1, in `log`, has no `other`, only body"):
        read(tmp_path, "log.jsonl", json.dumps({"log": {"body": body}}), "log.other")


@pytest.mark.parametrize("indent", ["", "  "])
@pytest.mark.parametrize("row", ['["%s"]', '[{"role": "user", "content": "%s"}]', '{"prompt": "%s"}'])
def test_a_broken_json_row_costs_only_itself(tmp_path, row, indent):
    long = "word " * 5000 + "end"
    rows = [row % "a", (row % "cut")[:-3], row % long, (row % "cut")[:-1], row % "c"]
    (tmp_path / "rows.jsonl").write_text("".join(f"{indent}{each}\n" for each in rows))
    assert texts(read_prompts(tmp_path / "rows.jsonl", skip_bad=True)) == ["a", long, "c"]


def test_broken_rows_are_not_scanned_again_and_again(tmp_path, monkeypatch):
    scanned = []
    reader = csv.reader
    monkeypatch.setattr(csv, "reader", lambda lines, **how: reader((scanned.append(x) or x for x in lines), **how))
    read(tmp_path, "rows.csv", "id,prompt\n" + 'a","b\n' * 500)
    assert len(scanned) < 1500


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", '{"prompt": "a"}\n\n{"prompt": "b', "line 3.*broken"),
        ("other.jsonl", '{"prompt": "a"}\n{"task": "b", "id": 1}', "line 2.*only task, id.*--field"),
        ("number.json", '["a", 7]', "item 2.*not 7"),
        ("role.jsonl", '{"messages": [{"content": "a"}]}', "line 1.*role"),
        ("headless.csv", "1,Sort a list\n2,Add\n", "no header.*--field"),
        ("unquoted.csv", f"id,prompt\n1,ok\n2,{A}\n", "line 3 has 3 cells under 2.*double quotes"),
        ("quotes.csv", 'id,prompt\n1,"open\n2,b\n', "line 2.*quotes"),
        ("stray.txt", "Hi\n你好\n".encode() + b"It\x92s", "line 3, is not valid UTF-8.*0x92"),
        ("marked.txt", b"\xef\xbb\xbfHi\n\x92", "line 2, is not valid UTF-8"),
        ("half.txt", "Hi\nYo\n".encode("utf-16") + b"\0\xd8a\0", "line 3, is not valid UTF-16"),
        ("late.csv", "id,said,type\n1,Why?,faq\n2,How?,question\n3,Sing,task", "no header.*--field"),
        ("index.csv", ",said\n0,question\n1,Sing", "no header.*--field"),
        ("single.csv", "said\nquestion\nSing", "no header.*--field"),
        ("two.csv", "question,text\nWhy?,Because of this.", "`question` and `text`.*--field"),
        ("indented.json", '[\n  "a",\n  "b"\n  "c"\n]', "line 4.*broken"),
        ("history.json", '[{"instruction": "a", "history": ["b"]}]', "`history` must list pairs"),
        ("cut.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-5], "cannot be read"),
        ("twice.csv", "prompt,Prompt\na,b", "two columns called `prompt`"),
        ("chat.txt", "<|im_start|>user\nHi<|im_end|>", "line 1 is a chat template's marker.*JSONL"),
        ("empty.txt", "\n", "no prompts"),
        ("sheet.xlsx", b"PK\x03\x04\x14\0\0\0", "not text"),
        ("cut.parquet", b"PAR1", "not a whole Parquet file"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_a_fix(tmp_path, name, content, message):
    with pytest.raises(DFlash2Error, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("after", ["b", '"b"'])
def test_an_unclosed_quote_costs_only_its_own_row(tmp_path, caplog, after):
    (tmp_path / "rows.csv").write_text(f'id,prompt\n1,"two\nlines"\n2,"open\n3,{after}\n4,"open')
    prompts = read_prompts(tmp_path / "rows.csv", skip_bad=True)
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["two\nlines", "b"]
    assert "line 4: the quotes" in caplog.text
    assert "line 6: the quotes" in caplog.text


def test_a_named_column_that_is_missing_is_named(tmp_path):
    (tmp_path / "rows.csv").write_text("id,prompt\n1,a")
    with pytest.raises(DFlash2Error, match=r"'id,prompt'.*the column `task`"):
        read_prompts(tmp_path / "rows.csv", "task")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(records.MAX_FILE_BYTES + 1)
    with pytest.raises(DFlash2Error, match="limit is 256 MB"):
        read_prompts(tmp_path / "huge.txt")


_SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
_FUNCTION = {"name": "run", "description": "", "parameters": _SCHEMA}
_CALL = {"name": "run", "arguments": '{"cmd": "ls"}'}


def _chat(*middle, **more):
    ends = [{"role": role, "content": text} for role, text in (("system", "S"), ("user", A), ("assistant", "Done"))]
    return {"messages": [*ends[:2], *middle, ends[2]], "tools": [{"type": "function", "function": _FUNCTION}]} | more


_RESULT = {"role": "tool", "content": "a.txt"}
TRACES = {
    "openai": _chat({"role": "assistant", "content": None, "tool_calls": [{"function": _CALL}]}, _RESULT),
    "calls as text": _chat({"role": "assistant", "tool_calls": json.dumps([{"function": _CALL}])}, _RESULT),
    "functions": _chat({"role": "assistant", "function_call": _CALL}, _RESULT | {"role": "function"}),
    "logged": {"id": 1, "body": _chat({"role": "tool_call", "content": json.dumps(_CALL)}, _RESULT)},
    "sharegpt": {
        "system": "S",
        "tools": json.dumps([_FUNCTION]),
        "conversations": [
            {"from": who, "value": text}
            for who, text in {
                "human": A,
                "function_call": json.dumps(_CALL),
                "observation": "a.txt",
                "gpt": "Done",
            }.items()
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "run", "input_schema": _SCHEMA}],
        "messages": [
            {"role": "user", "content": A},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "run", "input": {"cmd": "ls"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "a.txt"}]},
            {"role": "assistant", "content": "Done"},
        ],
    },
    "responses": {
        "instructions": "S",
        "tools": [{"type": "function"} | _FUNCTION],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": A}]},
            {"type": "function_call", "call_id": "c"} | _CALL,
            {"type": "function_call_output", "call_id": "c", "output": "a.txt"},
            {"role": "assistant", "content": "Done"},
        ],
    },
}


@pytest.mark.parametrize("shape", TRACES)
def test_an_agents_trace_reads_alike_in_every_shape(tmp_path, shape):
    (conversation,) = read(tmp_path, "log.jsonl", json.dumps(TRACES[shape]))
    spoken = [(each["role"], each["content"]) for each in [*conversation.messages, conversation.reply]]
    assert spoken == [("system", "S"), ("user", A), ("assistant", ""), ("tool", "a.txt"), ("assistant", "Done")]
    assert [call["function"] for call in conversation.messages[2]["tool_calls"]] == [
        _CALL | {"arguments": {"cmd": "ls"}}
    ]
    assert [tool["function"] for tool in conversation.tools] == [_FUNCTION]
