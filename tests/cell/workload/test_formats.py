"""Data as people have it becomes the rows that they mean, and what is left out is said."""

import gzip
import io
import json
import zipfile

import pytest
from cell_runner import cell_config
from workloads import batches_of, validate, write_lines

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload import data_sets
from matrixrun.cluster.archives import pack_project
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError

SUM = {"question": "600 and 600?", "answer": "It is <<600+600=1200>>1200.\n#### 1,200"}
TOOL = {"name": "tide_at", "parameters": {"type": "object"}}


@pytest.fixture
def load(tmp_path):
    def load_records(*records, task="chat", **workload):
        name = write_lines(tmp_path / "a.jsonl", records)
        (batch,) = batches_of(tmp_path, data=name, task=task, **workload)
        return batch

    return load_records


def said(row):
    return [(message["role"], message["content"]) for message in row.conversation()]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def sharegpt(**turns):
    return {"conversations": [{"from": name.rstrip("_"), "value": text} for name, text in turns.items()]}


@pytest.mark.parametrize(
    ("record", "asked", "expected"),
    [
        (SUM, [("user", "600 and 600?")], ("1200", "1,200")),
        ({"problem": "p", "answer": -2.5}, [("user", "p")], ("-2.5",)),
        ({"question": "q", "passage": "p", "answer": True}, [("user", "p\n\nq")], ("true",)),
        ({"instruction": "i", "input": "", "output": "o"}, [("user", "i")], ("o",)),
        (
            {"instruction": "i", "input": "x", "output": "o", "system": "s", "history": [["a", "b"]]},
            [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "i\nx")],
            ("o",),
        ),
        (
            sharegpt(system="s", human="a", gpt="b", human_="c", gpt_="d"),
            [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")],
            ("d",),
        ),
        (chat("a", "b"), [("user", "a")], ("b",)),
        (
            {"prompt": "a", "messages": chat("a", "b", "c", "d")},
            [("user", "a"), ("assistant", "b"), ("user", "c")],
            ("d",),
        ),
        ({"prompt": "c", "messages": chat("a", "b")}, [("user", "a"), ("assistant", "b"), ("user", "c")], ()),
        ({"prompt": chat("a"), "system_prompt": "s"}, [("system", "s"), ("user", "a")], ()),
        ({"question": "q", "choices": ["x", "y"], "answer": 0}, [("user", "q\nA. x\nB. y")], ("A",)),
        ({"question": "q", "options": ["B", "A"], "answer": "B"}, [("user", "q\nA. B\nB. A")], ("B",)),
        (
            {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
            [("user", "q\nA. x\nB. y")],
            ("A",),
        ),
    ],
)
def test_a_known_format_needs_no_settings(load, record, asked, expected):
    (row,) = load(record, score="exact").rows
    assert (said(row), row.expected) == (asked, expected)


def test_a_reference_answer_is_no_condition_without_a_scorer_and_what_is_left_out_is_said(load):
    batch = load(
        {"id": 1, **sharegpt(human="a", gpt="b")},
        {"instruction": "i", "output": "o"},
        sharegpt(),
        sharegpt(gpt="b"),
    )
    assert [(said(row), row.expected) for row in batch.rows] == [([("user", "a")], ()), ([("user", "i")], ())]
    assert batch.notes == (
        "In a.jsonl, these columns are not used: id, output.",
        "In a.jsonl, the assistant's last message is not sent, in 1 of the conversations.",
        "In a.jsonl, conversations with no question are left out: 2.",
    )


def test_the_assistants_message_is_sent_when_the_model_is_to_continue_it(load):
    (row,) = load(chat("a", "b"), sampling={"continue_final_message": True}).rows
    assert said(row) == [("user", "a"), ("assistant", "b")]


def test_each_turn_is_a_row_and_rows_counts_whole_conversations(load):
    batch = load({"turns": ["a", "b"], "reference": ["1", "2"]}, {"turns": ["c"]}, rows=3, score="m:f")
    assert [(row.number, row.turn, row.prompt, row.expected) for row in batch.rows] == [
        (1, 1, "a", ("1",)),
        (2, 2, "b", ("2",)),
        (3, 1, "c", ()),
        (4, 1, "a", ("1",)),
        (5, 2, "b", ("2",)),
    ]


def test_a_batch_request_keeps_its_parameters(load):
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
    body = {"model": "m", "messages": chat("a"), "tools": [TOOL], "max_completion_tokens": 7, "seed": 1}
    request = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    batch = load({**request, "body": {**body, "response_format": response_format}})
    assert batch.sampling_for(batch.rows[0]) == {
        "temperature": 0,
        "max_tokens": 7,
        "seed": 1,
        "structured_outputs": {"json": {"type": "array"}},
        "tools": [{"type": "function", "function": TOOL}],
    }
    assert batch.notes == ("In a.jsonl, these columns are not used: custom_id, body.model.",)


def test_calls_in_a_conversation_are_sent_as_calls_and_the_last_is_expected(load):
    call = json.dumps({"name": "tide_at", "arguments": {"port": "Brest"}})
    record = sharegpt(
        human="a", function_call=call, observation="noon", gpt="b", human_="c", function_call_=call
    )
    (row,) = load({**record, "tools": json.dumps([TOOL])}, score="tool_call").rows
    _, called, observed, *_ = row.messages
    assert called["tool_calls"][0]["id"] == observed["tool_call_id"]
    assert row.expected_calls == (json.loads(call),)


def test_columns_may_be_nested_and_a_template_keeps_other_braces(load):
    record = {"text": "t", "topic": 7, "gold": {"texts": ["x", "y"]}, "prompt_length": 1}
    template = 'On {topic}: {prompt} as {"a": 1} in \\boxed{} or {{name}}'
    batch = load(record, columns={"prompt": "text", "expected": "gold.texts"}, template=template)
    assert batch.rows[0].prompt == 'On 7: t as {"a": 1} in \\boxed{} or {name}'
    assert batch.rows[0].expected == ("x", "y")
    assert batch.notes == ("In a.jsonl, these columns are not used: prompt_length.",)


def test_a_table_is_read_by_its_named_columns_and_gzip_changes_nothing(tmp_path):
    table = "\ufeffOur rows\r\nThe Text;Gold;max_tokens;Hint\r\na, b;1;9;\r\n".encode()
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(table))
    (batch,) = batches_of(
        tmp_path, data="a.CSV.gz", columns={"expected": "Gold"}, template="{The Text}{Hint}"
    )
    assert [(row.prompt, row.expected, row.sampling) for row in batch.rows] == [
        ("a, b", ("1",), {"max_tokens": 9})
    ]
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table)[:-9])
    with pytest.raises(WorkloadError, match="not a whole gzip file"):
        batches_of(tmp_path, data="a.csv.gz")


def test_few_shot_text_shows_the_working_and_stops_at_the_next_question(load):
    other = {"question": "1 and 1?", "answer": "#### 2"}
    batch = load(SUM, other, SUM, task="generate", template="Q: {question}\nA:", few_shot={"rows": 1})
    (row,) = batch.rows
    assert row.prompt == f"Q: 600 and 600?\nA: {SUM['answer']}\n\nQ: 1 and 1?\nA:"
    assert (row.question(), batch.sampling["stop"]) == ("Q: 1 and 1?\nA:", ["\nQ:"])
    assert batch.notes == ("In a.jsonl, rows that are also few-shot examples are left out: 2.",)


def test_few_shot_messages_follow_the_system_message(load):
    few_shot = {"rows": 1, "data": [{"prompt": "a", "expected": "b"}, "unused"]}
    (row,) = load({"system": "s", "prompt": "c"}, few_shot=few_shot).rows
    assert said(row) == [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")]


@pytest.mark.parametrize(
    ("record", "workload", "problem"),
    [
        (
            {"text": "a"},
            {},
            "a.jsonl:1 needs a prompt, as text; workload.columns.prompt can name one of text",
        ),
        ({"system": "s"}, {}, "needs a prompt"),
        (SUM, {"columns": {"prompt": "qestion"}}, "columns.prompt: a.jsonl:1 has no column 'qestion'"),
        (SUM, {"columns": {"expected": "gold"}}, "columns.expected: a.jsonl:1 has no column 'gold'"),
        (SUM, {"columns": {"promt": "question"}}, "unknown key 'promt'"),
        (SUM, {"template": "{quest}"}, "template: a.jsonl:1 has no column 'quest'; it has question, answer"),
        (SUM, {"template": "question"}, "names no column"),
        (SUM, {"few_shot": {"rows": 2}}, "the data has only 1"),
        (SUM, {"few_shot": {"rows": 1}}, "has no rows; rows that are also few-shot"),
        ("a", {"few_shot": {"rows": 1}}, "example 1 has no answer"),
        (sharegpt(narrator="a"), {}, "a turn from 'narrator'"),
        ({"turns": ["a", "b"]}, {"task": "generate"}, "several turns, which need workload.task=chat"),
        ({"turns": ["a", "b"], "expected": "x"}, {}, "a list of as many answers"),
        ({"prompt": "a", "system": "s"}, {"task": "generate"}, "a system message, which needs"),
        ({"prompt": "a", "tools": [TOOL]}, {"task": "generate"}, "tools, which need"),
        ({"prompt": "a", "tools": ["tide_at"]}, {}, "not a list of functions"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, {}, "needs workload.task=embed"),
        ({"url": "/v1/responses", "body": {"input": "a"}}, {}, "which no task sends"),
        ({"body": {"prompt": ["a", "b"]}}, {}, "2 prompts in one request"),
        ({"question": "q", "choices": ["x"], "answer": 1}, {}, "none of its 1 choices"),
    ],
)
def test_what_cannot_be_sent_is_refused_with_its_place(load, record, workload, problem):
    with pytest.raises(WorkloadError, match=problem):
        load(record, **workload)


def test_parquet_reads_like_json_and_a_changed_file_is_read_again(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "x"}}]
    for prompt in ("a", "b"):
        records = [
            {"prompt": prompt, "expected": call, "picture": {"bytes": b"abc", "path": "p.jpg"}}
            for call in calls
        ]
        parquet.write_table(arrow.Table.from_pylist(records), tmp_path / "a.parquet")
        (batch,) = batches_of(tmp_path, data="a.parquet", task="chat", columns={"images": "picture"})
        assert [(row.prompt, row.expected_calls) for row in batch.rows] == [
            (prompt, (call,)) for call in calls
        ]
    assert batch.rows[0].images == ("data:image/jpeg;base64,YWJj",)
    (tmp_path / "a.parquet").write_text("not Parquet")
    with pytest.raises(WorkloadError, match=r"cannot read a\.parquet"):
        batches_of(tmp_path, data="a.parquet")


def test_a_data_set_is_read_once_for_each_run_and_a_node_needs_only_its_copy(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    project, node = tmp_path / "project", tmp_path / "node"
    (project / "sums").mkdir(parents=True)
    write_lines(project / "sums/train.jsonl", [SUM])
    data = {"dataset": "sums", "split": "test"}
    workload = {"data": data, "task": "chat", "few_shot": {"rows": 1, "data": {**data, "split": "train"}}}
    for question in ("old?", "the new one?"):
        write_lines(project / "sums/test.jsonl", [{"question": question, "answer": "#### 2"}])
        validate(project, workload=workload)
    with pytest.raises(ConfigError, match="has the splits train, test"):
        validate(project, workload={"data": {"dataset": "sums"}})

    cell = Cell(
        suite="s", id="c", axes={}, config=cell_config(workload=workload) | {"environment": {"paths": []}}
    )
    zipfile.ZipFile(io.BytesIO(pack_project([cell], project)[0])).extractall(node)
    (folder,) = node.iterdir()
    assert [path.name for path in folder.iterdir()] == [data_sets.FOLDER]
    ((row,),) = (batch.rows for batch in batches_of(folder, **workload))
    assert [text for _, text in said(row)] == [*SUM.values(), "the new one?"]
