import base64
import io

import pytest
from cell_support import cell_config

from matrixrun.cell.rows import WorkloadError, batches_of


def batches(**workload):
    return batches_of(cell_config(workload=workload)["workload"])


def rows(**workload):
    return [row for batch in batches(**workload) for row in batch.rows]


@pytest.mark.parametrize(("count", "prompts"), [(None, "abc"), (2, "ab"), (5, "abcab")])
def test_rows_cuts_or_repeats_the_data(count, prompts):
    assert [row.prompt for row in rows(data=list("abc"), rows=count)] == list(prompts)


def test_sampling_is_greedy_unless_the_workload_or_a_phase_says_otherwise():
    first, second = batches(sampling={"max_tokens": 4}, phases=[{}, {"sampling": {"temperature": 1}}])
    assert first.sampling == {"temperature": 0, "max_tokens": 4}
    assert second.sampling == {"temperature": 1, "max_tokens": 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "é, ${x}\n\nb\u2028c"),
        ("a.jsonl", '{"prompt": "é, ${x}"}\n\n"b\u2028c"\n'),
        ("a.CSV", 'Prompt ,expected\n"é, ${x}",\n,\nb\u2028c\n'),
        ("b.csv", "prompt;expected\né, ${x};1\nb\u2028c;2\n"),
        ("c.csv", 'prompt\n"é, ${x}"\nb\u2028c\n'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert [row.prompt for row in rows(data=str(tmp_path / name))] == ["é, ${x}", "b\u2028c"]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", b'"a"\n{"prompt": \n', r"a.jsonl:2 is not JSON"),
        ("a.jsonl", b'"a"\n\n{"promt": "b"}', r"a.jsonl:3 has the unknown key 'promt'"),
        ("a.csv", b"prompt\na,b\n", r"a.csv:2 has more columns"),
        ("a.csv", b'prompt\n"a\n', r"a.csv:2 is not CSV"),
        ("a.txt", b"caf\xe9", r"not UTF-8 at byte 3"),
        ("a.txt", b"\n", r"has no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WorkloadError, match=problem):
        rows(data=str(tmp_path / name))


def test_generated_images_differ_and_have_the_colour_that_is_expected():
    image_module = pytest.importorskip("PIL.Image")
    generated = rows(task="chat", data={"generator": "colours"}, rows=60)
    assert len({row.images for row in generated}) == 60
    for row in generated:
        image = image_module.open(io.BytesIO(base64.b64decode(row.images[0].partition(",")[2])))
        ((_, pixel),) = image.getcolors()
        assert row.expected == (("red", "green", "blue")[pixel.index(max(pixel))],)


def test_a_prompt_and_its_image_file_follow_the_messages(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"abc")
    system = {"role": "system", "content": "Be brief."}
    (row,) = rows(
        task="chat", data=[{"messages": [system], "prompt": "?", "images": str(tmp_path / "a.jpg")}]
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,YWJj"}}
    assert row.conversation() == [system, {"role": "user", "content": [image, {"type": "text", "text": "?"}]}]
