"""The servers of llama.cpp and vLLM under the driver `openai`, and the real lm-evaluation-harness."""

import json
import shutil
from importlib.util import find_spec

import gguf_model
import pytest
import stub_server
from project import Project

from matrixrun.cell import outputs, score_file

pytestmark = pytest.mark.engine

LLAMA_CPP = """
set:
  server: llama_cpp
  model.id: ./smollm.gguf
  engine: {threads: 1, ctx_size: 1024}
  resources.memory: 1GiB
  retry.attempts: 1
cases:
  chat:
    set: {workload: chat, compare: {workload.sampling.stream: false}}
    matrix: {workload.sampling.stream: [false, true]}
  load:
    set:
      workload: {data: {generator: tokens, length: 8}, rows: 2, sampling.max_tokens: 4, load.concurrency: 2}
      workload.checks.non_empty: false
  damaged: {set: {model.id: ./damaged.gguf}}
"""
VLLM = """
defaults: [_cpu, _self_]
set:
  driver: openai
  model: smollm
  workload: chat
  server:
    command: [vllm, serve, "${model.id}", --host=127.0.0.1, "--port={port}", "{engine}"]
    ready: /health
  workload.score: contains
  retry.attempts: 1
cases:
  load: {set: {workload.load: {concurrency: 2, warmup: 1}}}
  too_long: {set: {workload.sampling.max_tokens: 100000}}
"""
HARNESS = """
defaults: [_cpu, _self_]
set:
  driver: vllm_serve
  model: smollm
  workload.lm_eval: {tasks: [written, chosen], include_path: tasks, filter: none}
  workload.sampling.max_tokens: 1
  env: {HF_DATASETS_OFFLINE: "1", HF_UPDATE_DOWNLOAD_COUNTS: "0", HF_DATASETS_CACHE: datasets}
  retry.attempts: 1
"""
FAILING = """
set:
  driver: openai
  model.id: stub
  server.url: URL
  workload.lm_eval: {tasks: [written], include_path: tasks}
  env: {HF_DATASETS_OFFLINE: "1", HF_UPDATE_DOWNLOAD_COUNTS: "0", HF_DATASETS_CACHE: datasets}
  retry.attempts: 1
cases:
  refused: {set: {workload.lm_eval.system_instruction: "refuse "}}
  refused_alone:
    set: {workload.lm_eval: {system_instruction: "refuse ", model_args: {num_concurrent: 1}}}
  garbled: {set: {workload.task: chat}}
"""
TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
    "test_split": "test",
}
TASKS = {
    "written": {
        "output_type": "generate_until",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "exact_match"}],
    },
    "chosen": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "{{[end, 'because']}}",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
}
ROWS = [("one two three four", "five"), ("Monday Tuesday Wednesday", "Thursday"), ("A B C D", "G")]


def only_attempt(outcome, **axes):
    (cell,) = (cell for cell in outcome.cells.values() if axes.items() <= cell["axes"].items())
    (attempt,) = cell["attempts"]
    return attempt, (outcome.folder / attempt["log"]).with_suffix("")


@pytest.mark.skipif(not shutil.which("llama-server") or not find_spec("torch"), reason="needs llama.cpp")
def test_llama_cpp_answers_as_the_model_does_and_a_damaged_file_is_the_cause(tmp_path):
    project = Project(tmp_path)
    gguf_model.convert("HuggingFaceTB/SmolLM2-135M-Instruct", project.path / "smollm.gguf")
    project.write("damaged.gguf", "junk")
    project.write("suites/llama.yaml", LLAMA_CPP)

    outcome = project.run("suite=llama", "device=cpu", "leaks=fail")

    verdicts = sorted((cell["axes"]["case"], cell["verdict"]) for cell in outcome.cells.values())
    assert verdicts == [("chat", "passed")] * 2 + [("damaged", "failed"), ("load", "passed")], outcome.output
    streamed = outputs.read(only_attempt(outcome, **{"workload.sampling.stream": True})[1])
    assert (streamed[0].text, streamed[0].token_ids[:2]) == ("The capital of France is Paris.", [504, 3575])
    metrics = only_attempt(outcome, case="load")[0]["metrics"]
    assert metrics["tokens_per_second"] == pytest.approx(4 * metrics["requests_per_second"], rel=0.01)
    cause = only_attempt(outcome, case="damaged")[0]["cause"]
    assert "failed to load model from ./damaged.gguf" in cause["message"]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_a_command_starts_vllm_and_a_request_that_it_refuses_is_an_error(tmp_path):
    project = Project(tmp_path)
    project.write("suites/command.yaml", VLLM)

    outcome = project.run("suite=command", "device=cpu", "leaks=fail")

    assert outcome.verdicts == {"load": "passed", "too_long": "error"}, outcome.output
    metrics = only_attempt(outcome, case="load")[0]["metrics"]
    assert metrics["accuracy"] == 1
    assert 0 < metrics["ttft_p50"] < metrics["latency_p50"]
    assert "100000" in only_attempt(outcome, case="too_long")[0]["cause"]["message"]


@pytest.mark.skipif(not find_spec("lm_eval") or not find_spec("vllm"), reason="needs lm-eval and vLLM")
def test_the_rows_of_lm_eval_are_the_attempts_scores(tmp_path):
    project = Project(tmp_path)
    project.write("rows.jsonl", "".join(json.dumps({"start": a, "end": b}) + "\n" for a, b in ROWS))
    for name, task in TASKS.items():
        project.write(f"tasks/{name}.yaml", json.dumps({"task": name, **TASK, **task}))
    project.write("suites/harness.yaml", HARNESS)

    outcome = project.run("suite=harness", "device=cpu", "leaks=fail")

    assert outcome.code == 0, outcome.output
    attempt, out = only_attempt(outcome)
    assert score_file.read_scores(out).results() == [True, True, True, False, False, False]
    wrong = score_file.read_rows(out, [5])[5]
    assert (wrong.prompt, wrong.expected, wrong.answer) == ("A B C D", " G", " E")
    figures = [attempt["metrics"][name] for name in ("accuracy", "chosen_acc", "written_exact_match")]
    assert figures == pytest.approx([0.5, 1, 0])


@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval")
def test_a_failed_request_of_lm_eval_is_an_error_and_no_wrong_answer(tmp_path):
    project = Project(tmp_path)
    project.write("rows.jsonl", json.dumps({"start": "garble this", "end": "a"}))
    project.write("tasks/written.yaml", json.dumps({"task": "written", **TASK, **TASKS["written"]}))
    with stub_server.running() as stub:
        project.write("suites/failing.yaml", FAILING.replace("URL", stub.url))
        outcome = project.run("suite=failing", "device=cpu", "leaks=fail")

    assert set(outcome.verdicts.values()) == {"error"}, outcome.output
    words = {"refused": "is too long", "refused_alone": "is too long", "garbled": "not in OpenAI's format"}
    for case, expected in words.items():
        attempt, _ = only_attempt(outcome, case=case)
        assert expected in attempt["cause"]["message"]
        assert "accuracy" not in attempt["metrics"]
