"""Prompt lists as people, editors and spreadsheets save them."""

import pytest

from stagepipe import ConfigError
from stagepipe.cli.batch.prompt_list import read_prompt_list

CLEAN = 'prompt,seed,guidance_scale\n"a café, at night",1,4.5\na dog; wet,2,\n'
ROWS = [{"prompt": "a café, at night", "seed": "1", "guidance_scale": "4.5"}, {"prompt": "a dog; wet", "seed": "2"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="list.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompt_list(tmp_path / name, encoding)

    return read


def fields(prompts):
    return [row.problem or row.fields for row in prompts.rows]


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": 'prompt;seed;guidance_scale\na café, at night;1;4,5\n"a dog; wet";2;\n',
    "sep line": 'sep=;\nprompt;seed;guidance_scale\na café, at night;1;4,5\n"a dog; wet";2\n',
    "tabs": "prompt\tseed\tguidance_scale\na café, at night\t1\t4.5\na dog; wet\t2\t\n",
    "headings": CLEAN.replace("prompt,seed,guidance_scale", ' PROMPT ,"Seed",Guidance Scale'),
    "camel case": CLEAN.replace("guidance_scale", "guidanceScale"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "title": "Prompts,,\nExported on 3 May, 2026,\n,,\n" + CLEAN,
    "fenced": f"```csv\n{CLEAN}```\n",
    "spare columns": CLEAN.replace("\n", ",,\n"),
    "padding": 'prompt, seed, guidance_scale\n "a café, at night", 1, "4.5" \na dog; wet , 2 ,\u00a0\n',
    "two files joined": '\ufeffprompt,seed,guidance_scale\n"a café, at night",1,4.5\n'
    + "\ufeffprompt,seed,guidance_scale\na dog; wet,2,",
}


@pytest.mark.parametrize("name", ["list.csv", "list.txt"])
@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, how, name):
    assert fields(read(SAVED[how], name)) == ROWS


def test_rows_keep_their_lines_and_what_was_skipped_is_named(read):
    prompts = read('My clips\n,prompt,seed\n0,"two\nlines",1\n\n1,a dog,2\n')
    assert [(row.line, row.fields["prompt"]) for row in prompts.rows] == [(3, "two\nlines"), (6, "a dog")]
    assert prompts.notices == [
        "line 1 is above the header, and was skipped",
        "column 1 has no heading, and was ignored",
    ]


def test_a_row_of_totals_is_no_prompt(read):
    *rows, last = fields(read(CLEAN + "Total,3,4.5\n"))
    assert rows == ROWS and "row of totals" in last


def test_a_table_of_one_column_needs_no_quotes(read):
    assert fields(read('Prompt\na, b; c\n"d, ""e"""\n')) == [{"prompt": "a, b; c"}, {"prompt": 'd, "e"'}]


def test_every_line_of_plain_text_is_a_prompt_as_it_stands(read):
    lines = ["a sign, prompt, neon", '"quoted" text; 1,5', "{red|blue} ball", "#1 fan", "one\u2028line", "prompt"]
    text = "\ufeff# A comment\r\n\r\n" + "\r\n".join(lines)
    assert fields(read(text, "list.txt")) == [{"prompt": line} for line in lines]


@pytest.mark.parametrize("name", ["list.jsonl", "list.txt"])
def test_json_lines(read, name):
    text = (
        '\ufeff{"Prompt": "a cat", "seed": 1}\r\n\r\n"a dog"\n{"prompt": "cut\n[1]\n{"seed": 1}\n{"prompt": "\\ud800"}'
    )
    first, second, *bad = read(text, name).rows
    assert (first.fields, second.fields) == ({"prompt": "a cat", "seed": 1}, {"prompt": "a dog"})
    assert [row.line for row in bad if row.problem] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("a cat, sitting,1", "more cells than the header"),
        ('"a cat,1', "quotes do not match"),
        ('"Hello" said the cat,1', "quotes do not match"),
        (",1", "prompt: is required"),
        ("a cat,1.23457E+11", "rounded by a spreadsheet"),
        ("a cat,1.000", "grouped or rounded"),
    ],
)
def test_a_bad_row_spoils_no_other(read, line, problem):
    first, bad, *rest = read(f'prompt,seed\nfirst,1\n{line}\nnext,2\n"last, quoted",3\n').rows
    assert bad.line == 3 and problem in bad.problem
    assert [(row.line, row.fields["prompt"]) for row in (first, *rest)] == [
        (2, "first"),
        (4, "next"),
        (5, "last, quoted"),
    ]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.encode("cp1252"), "list.csv", "is not utf-8 text; save it as UTF-8"),
        (CLEAN.encode("utf-16"), "list.txt", "give its --encoding"),
        ("prompt\na cat".encode("utf-16-le"), "list.csv", "has NUL characters"),
        (b"PK\x03\x04", "list.xlsx", "is a workbook"),
        ("text,seed\na cat,1\n", "list.csv", "no column is headed 'prompt'"),
        ("prompt,Seed,seed\na cat,1,2\n", "list.csv", "list.csv:1: two columns stand for seed"),
        ('[\n  {"prompt": "a cat"}\n]', "list.json", "expected JSON Lines"),
        ("prompt,seed\n,\n", "list.csv", "has no prompts"),
        ("", "list.txt", "has no prompts"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, content, name, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_can_be_named(read, encoding):
    assert fields(read(CLEAN.encode(encoding), encoding=encoding)) == ROWS
