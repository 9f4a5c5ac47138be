import pyarrow as pa
import pytest
from pyarrow import parquet

import samebits as sb
from samebits.data.texts import read_texts

TEXTS = ["één, twee", "", "line\u2028separator"]
TABLE = 'id,Text\n1,"één, twee"\n2,\n3,line\u2028separator\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "\n".join(TEXTS), None),
        ("a.txt", "\n".join(TEXTS) + "\n", None),
        ("a.csv", TABLE, "text"),
        ("a.csv", "id;text\n1;één, twee\n  \n2;\n3;line\u2028separator\n\n", "text"),
        ("a.csv", "Texts, 2026\nExported by,me\n\n" + TABLE, "text"),
        ("a.csv", "My texts,\n,\n" + TABLE, "text"),
        ("a.csv", "My texts\n\ntext\n" + '"één, twee"\n\n' + TEXTS[2], "text"),
        ("a.csv", TABLE.replace(",", ", ").replace(",  ", ", "), "text"),
        ("a.csv", TABLE.replace("id,", ","), None),
        ("a.tsv", "# Source: me\ntext\n" + "\n".join(TEXTS), "text"),
        ("a.csv", "sep=;\nText\n" + "\n".join(TEXTS), None),
        ("a", "".join(f'{{"TEXT ": "{text}"}}\n' for text in TEXTS), "text"),
        ("a.tsv", "text\n" + "\n".join(TEXTS), None),
        ("a.jsonl", "".join(f'{{"n": 1, "text": "{text}"}}\n' for text in TEXTS), "text"),
    ],
)
def test_each_record_is_one_text(tmp_path, name, content, column, encoding, newline):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read_texts(tmp_path / name, column) == TEXTS


def test_skipped_titles_and_empty_rows_get_a_note(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Title\ntext,id\na,1\n,\n,2\nb\n")
    assert read_texts(tmp_path / "a.csv", "text") == ["a", "", "", "b"]
    header, empty, short = caplog.messages
    assert header.startswith("taking line 2") and empty.startswith("line 4 ")
    assert short.startswith("line 6 ") and "too few fields" in short


@pytest.mark.parametrize("blank", ["", '""', "  "])
def test_a_blank_line_in_a_single_column_is_a_record_with_a_note(tmp_path, caplog, blank):
    (tmp_path / "a.csv").write_text(f"text\na\n{blank}\nb\n")
    assert read_texts(tmp_path / "a.csv", "text") == ["a", blank.strip('"'), "b"]
    (note,) = caplog.messages
    assert note.startswith("line 3 ") and "has no text" in note


def test_a_text_that_reads_like_the_header_is_a_text(tmp_path):
    (tmp_path / "a.csv").write_text(",text\n0,text\n1,b\n")
    assert read_texts(tmp_path / "a.csv", "text") == ["text", "b"]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_parquet_is_read_across_row_groups_under_any_name(tmp_path, kind):
    table = pa.table({"id": range(3000), "Text": pa.array(TEXTS * 1000).cast(kind)})
    parquet.write_table(table, tmp_path / "part-0", row_group_size=700)
    assert read_texts(tmp_path / "part-0", "text") == TEXTS * 1000


def test_parquet_with_no_text_in_a_row_is_refused(tmp_path):
    parquet.write_table(pa.table({"id": [7, 8], "text": ["a", None]}), tmp_path / "a.parquet")
    for column, message in (("text", "row 2, holds null"), ("id", "holds 7"), (None, "--column")):
        with pytest.raises(ValueError, match=message):
            read_texts(tmp_path / "a.parquet", column)


def test_a_stray_quotation_mark_or_carriage_return_moves_no_row(tmp_path):
    (tmp_path / "a.tsv").write_bytes(b'text\tid\n"open\t1\n"Hi" he said\t2\n5"\t3\n')
    assert read_texts(tmp_path / "a.tsv", "text") == ['"open', '"Hi" he said', '5"']
    (tmp_path / "a.tsv").write_bytes(b'text\tid\n"say ""hi"""\t1\n"two\nlines"\t2\n')
    assert read_texts(tmp_path / "a.tsv", "text") == ['say "hi"', "two\nlines"]
    (tmp_path / "a.txt").write_bytes(b"a\rb\nc\n")
    assert read_texts(tmp_path / "a.txt") == ["a\rb", "c"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", None, "not UTF-8 at line 2"),
        ("a.csv", TABLE.encode(), None, "choose one with --column"),
        ("a.csv", TABLE.encode(), "body", "no column 'body'; its columns are 'id', 'Text'"),
        ("a.csv", b"id,text\n1,a, b\n", "text", "line 2: it has 3 fields"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "text", "quotation"),
        ("a.jsonl", b'{"text": 3}\n', "text", "line 1, holds 3"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "text", "line 1, has a lone surrogate"),
        ("a.json", b'[\n{"text": "a"}\n]', "text", "not JSON Lines"),
        ("a.csv", b"id,body\n1,a\n2,text\n3,b\n", "text", "no column 'text'"),
        ("a.csv", b",body\n0,text\n1,b\n", "text", "no column 'text'"),
        ("a.csv", b"Text,\nid,text\n1,a\n", "text", "lines 1 and 2 .* could each be the header"),
        ("a.csv", b"Title\n\ntext\na\n", None, "could be a title or the header"),
        ("a.csv", b"Title\n\nid,text\n1,a, b\n", "text", "line 4: it has 3 fields"),
        ("a.csv", b"My texts\nMay 2026\n\ntext\na\n", None, "could be a title or the header"),
        ("a.csv", b"# Source: me\ntext\na\n", None, "could be a title or the header"),
        ("a.csv", b'My report\n""\ntext\na\n', None, "could be a title or the header"),
        ("a.csv", b"Report\n \ntext\na\n", None, "could be a title or the header"),
        ("a.csv", b"```csv\ntext\na\n```\n", None, "could be a title or the header"),
        ("a.csv", b"", "text", "is empty; a table starts with a line that names its columns"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "text", "line 1, is not one .* no brackets"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "text", "a spreadsheet"),
        ("a.parquet", b"PAR1\x15 cut short", "text", "cannot read .* as Parquet"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, column, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sb.Error, match=message):
        read_texts(tmp_path / name, column)
