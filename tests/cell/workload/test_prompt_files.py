import pytest
from cell_runner import cell_config

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig

MEANT = [("é, ${x}", ("1",)), ("b\u2028c ", ())]
TABLE = 'prompt,expected\n"é, ${x}",1\nb\u2028c ,\n'
RECORDS = '{"prompt": "é, ${x}", "expected": 1}\n\n"b\u2028c "\n'


def read(path, content):
    path.write_bytes(content)
    (batch,) = load_batches(CellConfig(cell_config(workload={"data": str(path)})).workload)
    return [(row.prompt, row.expected) for row in batch.rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding):
    for newline in ("\n", "\r\n", "\r"):
        for name, text, meant in (
            ("a.csv", TABLE + '"two\nlines"', [*MEANT, ("two\nlines", ())]),
            ("a.jsonl", RECORDS, MEANT),
            ("a.txt", '"hi", ???\n \nb\u2028c ', [('"hi", ???', ()), MEANT[1]]),
        ):
            assert read(tmp_path / name, text.replace("\n", newline).encode(encoding)) == meant


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("case and blanks.CSV", 'Prompt ,EXPECTED,\n"é, ${x}", 1 ,\n,,\n   \nb\u2028c \n'),
        ("semicolons.csv", "sep=;\nprompt;expected\né, ${x};1\nb\u2028c ;\n"),
        ("tabs.tsv", "prompt\texpected\né, ${x}\t1\nb\u2028c \t\n"),
        ("unicode text.txt", 'Prompt\tExpected\n"é, ${x}"\t1\nb\u2028c \t\n'),
        ("spaced.csv", 'expected, prompt\n1, "é, ${x}"\n, b\u2028c \n'),
        ("title.csv", f"# Exported today\nOur prompts,\n,\n{TABLE}"),
        ("other columns.csv", ',prompt_id,prompt,notes,expected\n0,7,"é, ${x}",old,1\n1,8,b\u2028c ,,\n'),
        ("joined.csv", 'prompt,expected\n"é, ${x}",1\n\ufeffprompt,expected\nb\u2028c ,\n'),
        ("fenced.csv", f"```csv\n{TABLE}```\n"),
        ("fenced.jsonl", f"```json\n{RECORDS}```"),
        ("array.json", '[\n {"id": 1, "prompt": "é, ${x}", "expected": "1"},\n "b\u2028c "\n]'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, text):
    assert read(tmp_path / name, text.encode()) == MEANT


def test_one_column_may_hold_any_delimiter(tmp_path):
    assert read(tmp_path / "a.csv", b'prompt\na, b\n"c; d"\n') == [("a, b", ()), ("c; d", ())]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", b'"a"\n{"prompt": \n', r"a.jsonl:2 is not JSON"),
        ("a.json", b'[\n"a",\n"b" "c"]', r"a.json:3 is not JSON at column 5"),
        ("a.jsonl", b'"a"\n\n{"promt": "b"}', r"a.jsonl:3 has the unknown key 'promt'.*'prompt'"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', r"a.jsonl:1 has 'prompt' twice"),
        ("a.json", b"[" * 100_000, r"nested too deeply"),
        ("a.csv", b"prompt,Expected answer\na,b\n", r"a.csv:1 has the unknown key 'expected answer'"),
        ("a.csv", b"prompt,expected,expected\na,b,c\n", r"a.csv:1 has 'expected' twice"),
        ("a.csv", b"prompt,expected,\na,b,c\n", r"a.csv:2 has more columns"),
        ("a.csv", b'Title\nprompt,notes\n"a\nb",\n,c\n', r"a.csv:5 needs a prompt"),
        ("a.csv", b'prompt\n"a\nb\nc\n', r"a.csv:2 is not CSV"),
        ("a.csv", b"\ntext,label\na,b\n", r"a.csv:2 must be a header with a column named prompt"),
        ("a.csv", b"prompt\r\ncaf\xe9\r\n", r"a.csv:2 is not UTF-8: save it as UTF-8"),
        ("a.xlsx", b"PK", r"save its sheet as CSV"),
        ("a.csv", b"", r"has no rows"),
        ("a.txt", b"\n", r"has no rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, problem):
    with pytest.raises(WorkloadError, match=problem):
        read(tmp_path / name, content)
