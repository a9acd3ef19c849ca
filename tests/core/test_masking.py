import json
import os
import pickle
import urllib.parse

import builders as b
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_strategies import seeded

from matrixrun.cell import outputs
from matrixrun.core import events
from matrixrun.core.masking import Masker, Secrets
from matrixrun.core.secrets import find_secrets, secrets_in_words
from matrixrun.node.masking import mask_files

VALUE = "not-a-real-one"


def mask_stream(secrets, chunks):
    stream = Masker(secrets).stream()
    return b"".join(map(stream.feed, chunks)) + stream.flush()


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "apiKey", "api-key", "PGPASSWORD", "SLACK_WEBHOOK_URL"]
)
def test_a_secret_is_known_by_its_name(name):
    assert find_secrets({"env": {name: VALUE}}) == {f"env.{name}": VALUE}


@pytest.mark.parametrize(
    "name", ["PATH", "TOKENIZERS_PARALLELISM", "tokenizer", "eos_token", "HF_TOKEN_PATH", "stop_token_ids"]
)
def test_a_models_tokens_and_the_path_of_a_secret_are_not_secrets(name):
    assert find_secrets({name: VALUE}) == {}


def test_a_password_in_a_url_and_a_hub_token_are_known_under_any_name():
    token = "hf_" + "x" * 34
    found = find_secrets({"PROXY": f"http://me:{VALUE}@localhost", "note": f"use {token}."})
    assert list(found.values()) == [VALUE, token]


@pytest.mark.parametrize(
    "words",
    ["env.HF_TOKEN=%s", "+env.HF_TOKEN='%s'", "--api-key %s", "--api-key=%s", "env={A:1,HF_TOKEN:%s}"],
)
def test_a_secret_is_found_in_a_command(words):
    assert [value for _, value in secrets_in_words((words % VALUE).split())] == [VALUE]


@pytest.mark.parametrize("spell", [str, json.dumps, repr, lambda text: urllib.parse.quote(text, safe="")])
def test_a_secret_is_masked_however_a_program_spells_it(spell):
    secret = '\\first"é/last'
    cell = b.cell(set={"env.MY_TOKEN": secret})
    in_log = mask_stream({"env.MY_TOKEN": secret}, [spell(secret).encode()]).decode()
    in_event = Secrets(cells=[cell]).mask_event(events.Noticed(time=0, text=spell(secret))).text
    assert in_log.strip("'\"") == in_event.strip("'\"") == "***env.MY_TOKEN***"


def test_a_key_of_several_lines_is_masked_behind_a_prefix_too():
    lines = ["a" * 40, "b" * 40]
    log = "".join(f"(worker) {line}\n" for line in lines).encode()
    assert mask_stream({"KEY": "\n".join(lines)}, [log]) == b"(worker) ***KEY***\n" * 2


@seeded
@given(st.lists(st.sampled_from([b"abc", b"ab", b"cab", b"password", b"pass", b"word", b"x"]), max_size=12))
def test_a_stream_is_masked_the_same_wherever_it_is_split(chunks):
    secrets = {"password": "abcabc", "longer": "abcabcab", "other": "password"}
    streamed = mask_stream(secrets, chunks)
    assert streamed == mask_stream(secrets, [b"".join(chunks)]) and b"abcabc" not in streamed


def test_kept_files_are_masked_and_still_load_and_no_other_file_changes(tmp_path):
    out, own = tmp_path / "out", tmp_path / "own"
    (out / "deep").mkdir(parents=True)
    own.write_text("123456")
    (out / "soft").symlink_to(own)
    (out / "hard").hardlink_to(own)
    (out / "empty").touch()
    os.mkfifo(out / "pipe")
    (out / "deep/state").write_bytes(pickle.dumps({"key": "123456"}))
    answer = outputs.Answer(row=0, text='say "123456"', token_ids=[123456], embedding=[0.1234567])
    outputs.append(out, [answer], phase=0, replica=0)

    assert mask_files(str(out), {"PIN": "123456"}) == []
    assert (own.read_text(), (out / "hard").read_text()) == ("123456", "***PIN***")
    assert pickle.loads((out / "deep/state").read_bytes()) == {"key": "******"}
    assert [vars(stored) for stored in outputs.read(out)] == [{**vars(answer), "text": 'say "***PIN***"'}]


def test_a_file_that_cannot_be_masked_is_not_kept(tmp_path, file_size_limit):
    (tmp_path / "large").write_text(VALUE * 100)
    with file_size_limit(10):
        (note,) = mask_files(str(tmp_path), {"TOKEN": VALUE})
    assert "large is not kept" in note and not list(tmp_path.iterdir())
