"""The proxy between prefill and decode, against servers that record what they are sent."""

import asyncio
import json
import multiprocessing
import socket
from contextlib import ExitStack

import pytest
import stub_server
from project import eventually

from matrixrun.cell.drivers.openai import connection
from matrixrun.cell.drivers.openai.server import local_address
from matrixrun.cell.drivers.vllm.proxy import Proxy, listen

TRANSFER = {"remote_block_ids": [[1, 2]], "remote_port": 5600, "do_remote_prefill": True}


class PrefillHandler(stub_server.Handler):
    def reply(self, status, body):
        super().reply(status, body | {"kv_transfer_params": TRANSFER} if status == 200 else body)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def stub(stack, handler=stub_server.Handler, **options):
    server = stack.enter_context(stub_server.running(**options))
    server.RequestHandlerClass = handler
    return server


def proxy(stack, prefill_urls, decode_url, key=None):
    listener = stack.enter_context(listen())
    serve = Proxy(prefill_urls, decode_url).serve
    process = multiprocessing.get_context("fork").Process(target=serve, args=(listener,))
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)
    return local_address(listener.getsockname()[1], key)


def post(address, receiver=None, path="/v1/completions", **fields):
    return asyncio.run(connection.request(address, path, json.dumps(fields).encode(), receiver))


def test_prefill_gets_one_token_to_make_and_decode_gets_the_request_with_the_cache(stack):
    prefill, decode = stub(stack, PrefillHandler), stub(stack)
    request = {"prompt": "é b", "max_tokens": 9, "min_tokens": 5, "stream": True, "stream_options": {"a": 1}}
    reply = post(proxy(stack, [prefill.url], decode.url), **request)

    (first,), (second,) = prefill.requests, decode.requests
    assert first.pop("request_id") == second.pop("request_id")
    remote = {"do_remote_decode": True, "do_remote_prefill": False}
    assert first == {"prompt": "é b", "max_tokens": 1, "stream": False, "kv_transfer_params": remote}
    assert second == {**request, "kv_transfer_params": TRANSFER}
    assert reply.body.endswith(b"data: [DONE]\r\n\r\n")


def test_prefill_servers_take_turns_and_may_give_no_parameters(stack):
    prefills, decode = [stub(stack), stub(stack)], stub(stack)
    address = proxy(stack, [each.url for each in prefills], decode.url)
    for word in "abcd":
        reply = post(address, path="/v1/chat/completions", messages=[{"content": word}])
        assert json.loads(reply.body)["choices"][0]["text"] == f"{word} "

    words = [[request["messages"][0]["content"] for request in each.requests] for each in prefills]
    assert words == [["a", "c"], ["b", "d"]]
    assert not any("kv_transfer_params" in request for request in decode.requests)


def test_a_token_is_relayed_before_the_next_exists_and_a_client_that_leaves_ends_the_request(stack):
    prefill, decode = stub(stack), stub(stack, gap=0.05)
    errors = []
    decode.handle_error = lambda *_: errors.append(None)

    def leave(data, now):
        raise LookupError(len(decode.in_flight))

    with pytest.raises(LookupError, match="1"):
        post(proxy(stack, [prefill.url], decode.url), leave, prompt="a " * 10000, stream=True)
    eventually(lambda: errors)


def test_a_stream_that_decode_cuts_off_is_cut_off_for_the_client(stack):
    address = proxy(stack, [stub(stack).url], stub(stack).url)
    with pytest.raises(connection.ServerDisconnectedError, match="in the middle"):
        post(address, prompt="a cut b", stream=True)


def test_a_refusal_by_prefill_keeps_its_status_and_names_the_role(stack):
    decode = stub(stack)
    reply = post(proxy(stack, [stub(stack).url], decode.url), prompt="refuse", stream=True)
    assert (reply.status, decode.requests) == (400, [])
    assert b"from the prefill server: the prompt is too long" in reply.body


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_server_that_is_gone_is_named(stack, role):
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    urls = dict.fromkeys(("prefill", "decode"), stub(stack).url)
    urls[role] = local_address(closed.getsockname()[1], None).url
    reply = post(proxy(stack, [urls["prefill"]], urls["decode"]), prompt="a")
    assert reply.status == 502
    assert f"the request to the {role} server".encode() in reply.body


def test_other_pages_come_from_decode_which_checks_the_clients_key(stack):
    urls = [stub(stack).url], stub(stack, key="right").url
    statuses = [connection.get(proxy(stack, *urls, key), "/v1/models", 60).status for key in ("right", None)]
    assert statuses == [200, 401]


def test_a_body_that_is_no_json_object_is_refused(stack):
    address = proxy(stack, [stub(stack).url], stub(stack).url)
    assert asyncio.run(connection.request(address, "/v1/completions", b"[1")).status == 400
