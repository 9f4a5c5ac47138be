import pytest

import samebits as sb
from samebits._texts import read_texts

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
        ("a.tsv", "text\n" + "\n".join(TEXTS), None),
        ("a.jsonl", "".join(f'{{"n": 1, "text": "{text}"}}\n' for text in TEXTS), "text"),
    ],
)
def test_each_record_is_one_text(tmp_path, name, content, column, encoding, newline):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read_texts(tmp_path / name, column) == TEXTS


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
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, column, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sb.Error, match=message):
        read_texts(tmp_path / name, column)
