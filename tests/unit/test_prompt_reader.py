"""A prompt file in any form gives a clean file's rows, or a message with the line and the cause."""

import csv
import datetime
import decimal
import io
import json
import sys

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowtick
from flowtick.batch import reader
from tests.support.checks import refused

BIG = 2**63 - 1
CLEAN = 'prompt,seed,noise_level,tag\n"a café, ""open""\nlate",9223372036854775807,0.5,x\n红色的圆 🎨,,1.25,y\n'
ROWS = [
    ({"prompt": 'a café, "open"\nlate', "seed": BIG, "noise_level": 0.5}, {"tag": "x"}),
    ({"prompt": "红色的圆 🎨", "noise_level": 1.25}, {"tag": "y"}),
]
OBJECTS = [parameters | metadata for parameters, metadata in ROWS]
LINES = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)


def table(delimiter=",", rows=None, **dialect):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **dialect).writerows(rows or csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(columns if isinstance(columns, pyarrow.Table) else pyarrow.table(columns), file)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@pytest.fixture(scope="module")
def read(folder):
    def read(name, content, **options):
        data = content.encode() if isinstance(content, str) else content
        with pytest.MonkeyPatch.context() as patch:
            if name == "-":
                patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            else:
                (name := folder / name).write_bytes(data)
            return [(row.parameters, row.metadata) for row in reader.read(str(name), **options)[0]]

    return read


def prompts(rows):
    return [parameters["prompt"] for parameters, _ in rows]


FORMS = {
    "clean": ("p.csv", CLEAN),
    "bom": ("p.csv", CLEAN.encode("utf-8-sig")),
    "utf-16": ("p.csv", CLEAN.encode("utf-16")),
    "utf-16 without a bom": ("p.csv", CLEAN.encode("utf-16-be")),
    "crlf": ("p.csv", CLEAN.replace("\n", "\r\n")),
    "cr": ("p.csv", CLEAN.replace("\n", "\r")),
    "blank lines": ("p.csv", "\n\n" + CLEAN.replace(",x\n", ",x\n\n , ,,\n") + "\n\n"),
    "no last line end": ("p.csv", CLEAN.rstrip()),
    "semicolons and decimal commas": ("p.csv", table(";").replace("0.5", "0,5").replace("1.25", "1,25")),
    "excel's sep line": ("p.csv", "sep=;\n" + table(";")),
    "titles": ("p.csv", '"My prompts, 5" wide,,,\nexported today\n\n' + CLEAN),
    "letter case": ("P.CSV", CLEAN.replace("prompt,seed,noise_level", "PROMPT,Seed,Noise Level")),
    "typed spaces": ("p.csv", CLEAN.replace("prompt,seed,", "prompt, seed, ").replace(",0.5,", ", 0.5 , ")),
    "all quoted": ("p.csv", table(quoting=csv.QUOTE_ALL)),
    "empty columns": ("p.csv", table(rows=[["", *row, "", ""] for row in csv.reader(io.StringIO(CLEAN))])),
    "joined files": ("p.csv", CLEAN.replace(",x\n", ",x\n\ufeffprompt,seed,noise_level,tag\n")),
    "tsv": ("p.tsv", table("\t")),
    "tabs in a csv": ("p.csv", table("\t").encode("utf-16")),
    "jsonl": ("p.jsonl", LINES),
    "jsonl from windows": ("p.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
    "jsonl with text for numbers": ("p.jsonl", LINES.replace(str(BIG), f'"{BIG}"').replace('"prompt"', '"Prompt"')),
    "jsonl with nan for unset": ("p.jsonl", LINES.replace('"noise_level": 1', '"seed": NaN, "noise_level": 1')),
    "jsonl named json": ("p.json", LINES),
    "json": ("p.json", json.dumps(OBJECTS, indent=2)),
    "json in an object": ("p.json", json.dumps({"data[]": OBJECTS})),
    "parquet": ("p.parquet", parquet(pyarrow.Table.from_pylist(OBJECTS))),
    "piped csv": ("-", CLEAN),
    "piped jsonl": ("-", LINES),
    "piped parquet": ("-", parquet(pyarrow.Table.from_pylist(OBJECTS))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_files_rows(read, form):
    assert read(*FORMS[form]) == ROWS


FAULTS = [
    ("p.csv", "prompt\nfine\ncafé\n".encode("cp1252"), "line 3: byte 0xe9 .*--encoding"),
    ("p.txt", b"\xef\xbb\xbffine\r\n\xe9", "line 2: byte 0xe9"),
    ("p.txt", "fine\na\x00b\n", "line 2: holds the control character"),
    ("p.txt", "My set\nprompt\tseed\na\t1\n", "line 2: looks like a table's header.*--format tsv"),
    ("p.txt", LINES, "line 1: looks like JSON.*--format"),
    ("-", "prompt\na cat\n", "standard input, line 1: looks like a table's header"),
    ("p.csv", "\ncaption;seed\na;1\n", r"line 2: has no 'prompt' column among \['caption', 'seed'\].*--column"),
    ("p.csv", 'prompt,tag\n"a\nb",x\na cat, sitting,x\n', "line 4: has 3 cell.*put quotes"),
    ("p.csv", "prompt,tag,,\na cat, sitting,x,\n", "line 2: has 4 cell"),
    ("p.csv", "prompt,tag\na,x\nTotal: 1\n", "line 3: has 1 cell"),
    ("p.csv", 'prompt,tag\na,x\n"b,y\nc,z\n', "line 3: a quote does not close"),
    ("p.tsv", 'prompt\ttag\n"a\tx\nb 5"\ty\n"c"\tz\n', "line 2: a quote does not close"),
    ("-", "caption,seed\na,1\n", "line 1: looks like a table's header.*--column"),
    ("-", "# my set\n" + LINES, "line 2: looks like JSON"),
    ("-", "{'prompt': 'a'}\n", "line 1: is not valid JSON"),
    ("p.csv", "Prompt\n\nprompt;seed\na;1\n", "line 3: looks like a header, and so does line 1"),
    ("p.csv", "prompt,seed\n,1\n", "line 2: the prompt is empty"),
    ("p.csv", "prompt,tag,tag\na,b,c\n", "line 1: has two columns named 'tag'"),
    ("p.csv", "prompt,Prompt\na,b\n", "line 2: has both 'prompt' and 'Prompt'"),
    ("p.csv", "prompt,seed,Seed\na,1,2\n", "line 2: 'seed' and 'Seed' both set seed"),
    ("p.csv", "prompt,seed\na,1.23457E+18\n", "line 2: seed: .* may have been rounded"),
    ("p.csv", f"prompt,seed\na,{2**53}.0\n", "line 2: seed: .* may have been rounded"),
    ("p.csv", f"prompt,seed\na,{2**63}\n", "line 2: seed: is out of range"),
    ("p.csv", "prompt,seed\na,1.000\n", "line 2: seed: takes whole numbers"),
    ("p.csv", "prompt;noise_level\na;1,250\n", "line 2: noise_level: 1,250 is ambiguous"),
    ("p.csv", "prompt,logprobs\na,maybe\n", "line 2: logprobs: must be True or False"),
    ("p.csv", "prompt,latents\na,absent.npy\n", "line 2: latents: .* is not a NumPy"),
    ("p.csv", b"PK\x03\x04", "is a workbook"),
    ("p.csv", "prompt,seed\n", "holds no prompts"),
    ("p.txt", " \n", "holds no prompts"),
    ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: is not valid JSON"),
    ("p.jsonl", '{"prompt": "a"}\n\n{"text": "b"}\n', "line 3: has no 'prompt' column"),
    ("p.jsonl", '{"text": "a", "tags": ["b", "c"]}', "line 1: has no 'prompt' column"),
    ("p.jsonl", '{"prompt": "a", "seed": 1e18}', "line 1: seed: .* may have been rounded"),
    ("p.jsonl", '{"prompt": "a", "seed": true}', "line 1: seed: takes whole numbers"),
    ("p.jsonl", '{"prompt": "\\ud800"}', "line 1: prompt: holds a lone surrogate"),
    ("p.json", '[\n"a",\n{"prompt": "b", "prompt": "c"}\n]', "line 3: 'prompt' is given 2 times"),
    ("p.json", '[\n"a",\n"b"\n"c"]', "line 4: is not valid JSON"),
    ("p.json", '["a", 7]', "line 1, item 2: 7 is not a prompt"),
    ("p.json", "[" * 5000, "line 1"),
    ("p.jsonl", f'"a"\n{{"prompt": "b", "notes": {"[" * 5000}{"]" * 5000}}}', "line 2: is nested over 100 levels"),
    ("p.jsonl", f'{{"prompt": "b", "notes": {"[" * 600}{"]" * 600}}}', "line 1: is nested over 100 levels"),
    ("p.csv", f"prompt,extra_args\na,{'[' * 5000}{']' * 5000}", "line 2: extra_args"),
    (
        "p.jsonl",
        json.dumps({"n": 1, "prompt": [{"role": "user", "content": "a"}] * 2}),
        "line 1: prompt: .* one user turn",
    ),
    ("p.jsonl", json.dumps({"n": 1, "prompt": [{"role": "user", "content": [{"type": "image"}]}]}), "not text alone"),
    ("p.parquet", parquet({"prompt": ["a", None]}), "row 2: the prompt is empty"),
    ("p.parquet", parquet({"prompt": ["a"], "seed": [float(BIG)]}), "row 1: seed: .* may have been rounded"),
    ("p.parquet", parquet({"prompt": ["a"]})[:-9], "cannot be read as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with refused("prompts", message):
        read(name, content)


def test_real_prompts_keep_their_commas_and_quotes(read, ocr_prompts):
    expected = [prompt.strip() for prompt in ocr_prompts]
    for name in ("p.txt", "-"):
        assert prompts(read(name, "\r\n".join(ocr_prompts))) == expected
    assert prompts(read("p.tsv", "Prompt\tn\n" + "".join(f"{prompt}\t1\n" for prompt in ocr_prompts))) == expected


def test_text_is_split_only_at_line_ends(read):
    lines = ["[cinematic] a, b; c\td", '"quoted"', "# 1 dad", "one\u2028line"]
    assert prompts(read("-", "\n".join(lines))) == lines


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert prompts(read("p.tsv", 'prompt\tn\n"OPEN" on a door\t1\n')) == ['"OPEN" on a door']


def test_options_settle_what_is_ambiguous(read):
    assert prompts(read("p.txt", "café “x”".encode("cp1252"), encoding="cp1252")) == ["café “x”"]
    assert prompts(read("p.txt", "café".encode("utf-8-sig"), encoding="cp1252")) == ["café"]
    assert prompts(read("p.txt", "prompt,seed\na,1", format="text")) == ["prompt,seed", "a,1"]
    assert read("p.txt", CLEAN, format="csv") == ROWS
    rows = read("p.csv", "Caption,prompt,image\na,b,c.jpg\n", column="caption", metadata=["Image"])
    assert rows == [({"prompt": "a"}, {"prompt": "b", "image": "c.jpg"})]
    with refused("encoding", "unknown"):
        read("p.txt", "a", encoding="ansi-ish")
    with refused("prompts", "has no columns"):
        read("p.txt", "a", column="caption")


def test_an_empty_negative_prompt_is_a_value_only_where_the_format_can_say_so(read):
    def negatives(*file):
        return [parameters.get("negative_prompt") for parameters, _ in read(*file)]

    assert negatives("p.csv", 'prompt,negative_prompt\na,\na,""\na, \n') == [None, None, " "]
    columns = {"prompt": ["a", "a"], "negative_prompt": [None, ""]}
    assert negatives("p.parquet", parquet(columns)) == [None, ""]
    assert negatives("p.json", json.dumps(pyarrow.table(columns).to_pylist())) == [None, ""]


def test_cells_take_their_parameters_types(read, folder):
    np.save(folder / "start.npy", np.ones((1, 2), np.float32))
    (folder / "in.png").write_bytes(b"")
    cells = {"prompt": "7", "seed": "0.0", "logprobs": "FALSE", "seeds": f"[1, {BIG}]", "sigmas": "1 .5"}
    cells |= {"outputs": "['pixels']", "extra_args": '{"a": 1}', "adapter": "007", "image": "in.png"}
    [(row, _)] = read("p.csv", table(rows=[[*cells, "latents"], [*cells.values(), "start.npy"]]))
    assert row.pop("latents").shape == (1, 2)
    expected = ["7", 0, False, [1, BIG], [1.0, 0.5], ["pixels"], {"a": 1}, "007", [folder / "in.png"]]
    assert repr(row) == repr(dict(zip(cells, expected, strict=True)))


def test_parquets_own_types_become_json(read):
    columns = {"prompt": ["a"], "seed": [decimal.Decimal(BIG)], "raw": [b"hi"], "day": [datetime.date(2025, 1, 2)]}
    columns |= {"score": [float("nan")], "at": pyarrow.array([1], pyarrow.timestamp("ns"))}
    metadata = {"raw": "aGk=", "day": "2025-01-02", "score": None, "at": "1970-01-01 00:00:00.000000001"}
    assert read("p.parquet", parquet(columns)) == [({"prompt": "a", "seed": BIG}, metadata)]


def test_of_a_chat_the_users_turn_is_the_prompt_and_a_note_tells_of_the_system_turn(folder):
    def chat(text):
        return [{"role": "system", "content": "Describe the image."}, {"role": "user", "content": text}]

    columns = {"prompt": [chat("a sign"), chat("a door")], "negative_prompt": [chat(" ")[1:]] * 2}
    (file := folder / "chat.parquet").write_bytes(parquet(columns | {"reward_model": [{"ground_truth": "x"}] * 2}))
    rows, notes = reader.read(str(file))
    assert [row.parameters for row in rows] == [{"prompt": p, "negative_prompt": " "} for p in ("a sign", "a door")]
    assert [note for note in notes if "system turn" in note] == notes[:1] and "of prompt" in notes[0]


def test_the_notes_say_what_each_column_did(folder):
    (file := folder / "notes.csv").write_text("Title\nprompt,seed,negative_promt\na,1,b\n")
    skipped, applied, carried = reader.read(str(file))[1]
    assert "line 2" in skipped and applied.endswith(": seed") and carried.endswith("manifest: negative_promt")


LETTERS = st.sampled_from(",;|\"' \n\\é中🎨") | st.characters(exclude_categories=["Cc", "Cs", "Cf"])
TEXTS = st.text(LETTERS, min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(TEXTS, st.integers(0, BIG), TEXTS), min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", "json", "jsonl", "parquet"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_rows_survive_any_format(read, rows, form, encoding, line_end):
    objects = [dict(zip(("prompt", "seed", "tag"), row, strict=True)) for row in rows]
    if form == "parquet":
        data = parquet(pyarrow.Table.from_pylist(objects))
    elif form == "json":
        data = json.dumps(objects, indent=1).encode(encoding)
    elif form == "jsonl":
        data = line_end.join(json.dumps(item, ensure_ascii=False) for item in objects).encode(encoding)
    else:
        data = table(form, [objects[0], *rows], lineterminator="\n").replace("\n", line_end).encode(encoding)
    expected = [({"prompt": prompt, "seed": seed}, {"tag": tag}) for prompt, seed, tag in rows]
    assert read(f"p.{form if form.isalpha() else 'csv'}", data) == expected


@given(st.sampled_from(list(FORMS.values())), st.integers(0, 2000), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_gives_rows_or_a_message_and_never_a_crash(read, form, position, length, junk):
    name, content = form
    data = content.encode() if isinstance(content, str) else content
    start = position % len(data)
    try:
        rows = read(name, data[:start] + junk + data[start + length :])
    except flowtick.Error as error:
        assert error.field == "prompts"
    else:
        assert all(isinstance(prompt, str) for prompt in prompts(rows))


@pytest.mark.parametrize("name", ["edits.json", "-"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_of_rows_gives_a_row_for_each_member_with_its_key(read, name, indent):
    members = {"7": {"prompt": "Add a kite.", "edit_type": "add"}, "9": {"prompt": "Remove the dog.", "seed": 3}}
    assert read(name, json.dumps(members, indent=indent)) == [
        ({"prompt": "Add a kite."}, {"key": "7", "edit_type": "add"}),
        ({"prompt": "Remove the dog.", "seed": 3}, {"key": "9"}),
    ]


def test_a_members_own_key_is_kept_and_a_member_at_fault_is_named(read):
    assert read("p.json", '{"7": {"text": "a", "key": 1}}', column="text") == [
        ({"prompt": "a"}, {"_key": "7", "key": 1})
    ]
    with refused("prompts", "key '9': has no 'prompt' column among .*'instruction'.*--column"):
        read("p.json", '{"7": {"prompt": "a"}, "9": {"instruction": "b"}}')


def test_an_empty_window_in_a_row_is_refused(read):
    with refused("prompts", "line 1: sde_steps: is empty"):
        read("p.jsonl", '{"prompt": "a", "sde_steps": []}')


def test_an_adapter_version_column_sets_its_parameter_only_when_that_is_asked_for(read):
    table = "prompt,adapter_version\na,3\n"
    assert read("p.csv", table) == [({"prompt": "a"}, {"adapter_version": "3"})]
    assert read("p.csv", table, parameter=["adapter_version"]) == [({"prompt": "a", "adapter_version": 3}, {})]


@pytest.mark.parametrize("name", ["data-00000-of-00001.arrow", "table.feather", "no suffix"])
@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_arrow_is_read_as_a_stream_and_as_a_file(read, name, writer):
    rows = pyarrow.Table.from_pylist(OBJECTS)
    with writer(file := io.BytesIO(), rows.schema) as writing:
        writing.write_table(rows)
    assert read(name, file.getvalue()) == ROWS
    with refused("prompts", "cannot be read as Arrow"):
        read(name, file.getvalue()[:-30])


def test_any_column_can_set_any_parameter_and_a_column_of_images_is_never_passed_over(read):
    columns = {"instruction": ["add a kite"], "input_image": [{"bytes": b"file", "path": None}], "n": [3], "seed": [9]}
    gedit = parquet(columns)
    with refused("prompts", "row 1: the column 'input_image' holds images.*--parameter image=input_image"):
        read("p.parquet", gedit, column="instruction")
    (row,) = read("p.parquet", gedit, column="instruction", parameter=["image=Input Image", "seed=n"])
    assert row == ({"prompt": "add a kite", "image": [b"file"], "seed": 3}, {"seed": 9})
    (row,) = read("p.parquet", gedit, column="instruction", metadata=["input_image"])
    assert row[0] == {"prompt": "add a kite", "seed": 9}
    with refused("prompts", "no column 'typo'"):
        read("p.csv", "prompt,n\na,1\n", parameter=["seed=typo"])
    for entries in (["nothing=n"], ["prompt=n"], ["seed=n", "height=n"]):
        with refused("parameter"):
            read("p.csv", "prompt,n\na,1\n", parameter=entries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,count\na cat,1\na dog,2\nTotal,3\n,\n", "line 4: 'Total' looks like a row of totals"),
        ("id;prompt\n1;a cat\nGrand total:;1\n", "line 3: 'Grand total:' looks like"),
        ("prompt\na cat\nTOTAL\n", "line 3: 'TOTAL' looks like"),
        ('prompt,seeds\na cat,"1,234"\n', r"line 2: seeds: 1,234 is ambiguous; write 1234 for one seed, or \[1,234]"),
        ('prompt,seed\n"a cat,1\na dog,2\na ruler of 12",3\n', "line 2: a quote joins it to the rows down to line 4"),
    ],
)
def test_a_spreadsheets_accidents_are_named_by_their_row(read, text, message):
    with refused("prompts", message):
        read("p.csv", text)


def test_what_only_resembles_those_accidents_is_read(read):
    rows = read("p.csv", 'prompt,seeds\nTotal,"1,2"\n"a cat, asleep\nin oils","[1,234]"\na total eclipse,7\n')
    assert [parameters["seeds"] for parameters, _ in rows] == [[1, 2], [1, 234], [7]]


@pytest.mark.parametrize("prompt", ["", "  ", None])
def test_in_every_format_only_a_row_with_an_image_may_have_an_empty_prompt(read, folder, prompt):
    def files(row):
        yield "p.jsonl", json.dumps(row)
        yield "p.parquet", parquet(pyarrow.Table.from_pylist([row]))
        yield "p.csv", table(rows=[row, row.values()])

    (folder / "in.png").write_bytes(b"")
    for name, content in files({"prompt": prompt, "seed": 1}):
        with refused("prompts", "the prompt is empty"):
            read(name, content)
    for name, content in files({"prompt": prompt, "image": "in.png"}):
        assert read(name, content)[0][0]["prompt"].strip() == ""
