import pytest
from cell_runner import cell_config

from matrixrun.core.config import CellConfig
from matrixrun.core.masking import Masker
from matrixrun.results.checks import prompts


def test_a_long_prompt_keeps_both_ends_and_no_part_of_a_secret(tmp_path):
    secret = "s3cr3t" * 8
    data = [{"prompt": f"{'a' * 180}{secret}{'b' * 5000} Why?", "expected": secret}]
    prompts.write(
        tmp_path, CellConfig(cell_config(workload={"data": data})).workload, Masker({"KEY": secret})
    )
    (stored,) = prompts.read(tmp_path / prompts.FILE).values()

    assert stored.text.startswith(f"{'a' * 180}***KEY***b") and stored.text.endswith("b Why?")
    assert (len(stored.text), stored.expected) == (405, "***KEY***")


@pytest.mark.parametrize(
    "line", ["{", "[]", '{"format": 2, "row": 1, "prompt": "", "expected": "", "turn": 1}']
)
def test_damage_or_another_format_is_an_error(tmp_path, line):
    (path := tmp_path / prompts.FILE).write_text(line)
    with pytest.raises(ValueError):
        prompts.read(path)
