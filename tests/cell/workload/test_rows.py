import base64
import io

import pytest
from cell_runner import cell_config

from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig


def batches(**workload):
    return load_batches(CellConfig(cell_config(workload=workload)).workload)


def rows(**workload):
    return [row for batch in batches(**workload) for row in batch.rows]


@pytest.mark.parametrize(("count", "prompts"), [(None, "abc"), (2, "ab"), (5, "abcab")])
def test_rows_cuts_or_repeats_the_data(count, prompts):
    assert [row.prompt for row in rows(data=list("abc"), rows=count)] == list(prompts)


def test_sampling_is_greedy_unless_the_workload_or_a_phase_says_otherwise():
    first, second = batches(sampling={"max_tokens": 4}, phases=[{}, {"sampling": {"temperature": 1}}])
    assert first.sampling == {"temperature": 0, "max_tokens": 4}
    assert second.sampling == {"temperature": 1, "max_tokens": 4}


def test_token_rows_have_their_length_and_depend_only_on_the_seed():
    data = {"generator": "tokens", "length": 3, "vocabulary": 100}
    assert [row.tokens for row in rows(data=data, rows=2)] == [(85, 78, 47), (33, 56, 46)]
    assert rows(data={**data, "seed": 1}, rows=2) != rows(data=data, rows=2)


def test_a_row_with_an_adapter_is_also_sent_to_the_base_model_once():
    data = [
        {"prompt": "a", "adapter": "x"},
        {"prompt": "a", "adapter": "y"},
        {"prompt": "b", "adapter": "x"},
        "b",
    ]
    assert [(row.prompt, row.adapter) for row in rows(data=data)[4:]] == [("a", None)]
    assert len(rows(data=data, checks={"adapters": False})) == 4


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
