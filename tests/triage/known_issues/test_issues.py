"""Tests `matrixrun issues`. For `--online`, local servers follow GitHub's documentation."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

TOKEN = "ghp_thisIsOnlyATest0123456789"
CLOSED = {"state": "closed", "closed_at": "2025-08-01T10:00:00Z"}
OPEN = {"state": "open"}


class FakeGitHub(HTTPServer):
    """A fake GitHub API."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses = {}  # (status, headers, body) by path
        self.requests = []  # (path, headers) of each request

    def issue(self, number, body=OPEN, status=200, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.responses[f"/repos/o/r/issues/{number}"] = status, named, body


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        status, headers, body = self.server.responses.get(self.path, (404, {}, {"message": "Not Found"}))
        if "ETag" in headers and self.headers["If-None-Match"] == headers["ETag"]:
            status, body = 304, b""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def fake_github():
    with FakeGitHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def api(monkeypatch):
    """Point every test at the fake API, so that none can reach GitHub."""
    with fake_github() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.delenv("GITHUB_TOKEN", raising=False)
        monkeypatch.delenv("GH_TOKEN", raising=False)
        yield server


def write_rules(project, *issues):
    rules = [
        f"  r{n}: {{issue: '{issue}', reason: Known., error: x{n}}}" for n, issue in enumerate(issues, 1)
    ]
    project.write("suites/s.yaml", "\n".join(["set: {command: [echo]}", "known_issues:", *rules]))


@pytest.fixture
def fetch_statuses(project, cli):
    def fetch(*issues):
        write_rules(project, *(f"o/r#{issue}" if isinstance(issue, int) else issue for issue in issues))
        result = cli("issues", "--online", "--json")
        assert result.code == 0, result.err
        statuses = [rule["upstream"] for rule in json.loads(result.out)["rules"]]
        return [item and f"{item['state']}: {item['detail']}" for item in statuses]

    return fetch


def test_each_rule_is_listed_once_with_no_request(project, cli, api):
    project.write("suites/a.yaml", "set: {command: [echo]}\nmatrix: {parallel.tp: [1, 2, 4]}")
    project.write("suites/b.yaml", "set: {command: [echo], parallel.tp: 2}")
    project.write(
        "conf/known_issues/ours.yaml",
        """
        # Shared.
        wide: {issue: vllm#1, reason: Too wide., when: {parallel.tp: ">=2"}, error: x, expires: 2020-01-31}
        """,
    )

    assert cli("issues").out.splitlines() == [
        "wide  xfail, expired on 2020-01-31  conf/known_issues/ours.yaml:2",
        "  reason  Too wide.",
        "  issue   https://github.com/vllm-project/vllm/issues/1",
        "  covers  3 cells of a, b",
        "  last    no run on record",
        "",
        "1 rule.",
    ]
    assert api.requests == []


def test_a_broken_suite_is_named_and_the_other_rules_are_listed(project, cli):
    write_rules(project, "o/r#1")
    project.write("suites/broken.yaml", "matrix: [")

    result = cli("issues")

    assert (result.code, result.out[:2], "suites/broken.yaml" in result.err) == (2, "r1", True)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (OPEN, "open: open"),
        ({**OPEN, "state_reason": "reopened"}, "open: open again"),
        ({**CLOSED, "state_reason": "completed"}, "closed: closed as completed on 2025-08-01"),
        ({**CLOSED, "state_reason": "duplicate"}, "closed: closed as a duplicate on 2025-08-01"),
        ({**CLOSED, "state_reason": None}, "closed: closed with no reason given on 2025-08-01"),
        (
            {**CLOSED, "state_reason": "not_planned", "labels": [{"name": "bug"}, {"name": "stale"}]},
            "closed: closed as not planned on 2025-08-01, labelled stale",
        ),
        ({**CLOSED, "pull_request": {"merged_at": CLOSED["closed_at"]}}, "closed: merged on 2025-08-01"),
        (
            {**CLOSED, "pull_request": {"merged_at": None}},
            "closed: closed without being merged on 2025-08-01",
        ),
    ],
)
def test_the_reason_for_closing_is_shown(api, fetch_statuses, body, expected):
    api.issue(1, body)

    assert fetch_statuses(1) == [expected]


def test_a_closed_issue_is_flagged_with_the_audit_to_run(api, project, cli):
    api.issue(1, CLOSED)
    api.issue(2)
    write_rules(project, "o/r#1", "o/r#2")

    result = cli("issues", "--online")

    assert result.out.count("closed does not mean fixed: matrixrun audit suite=s\n") == 1
    assert result.out.endswith("2 rules, 1 to audit.\n")


def test_each_issue_is_requested_once_and_other_links_never(api, fetch_statuses):
    api.issue(1)
    links = ("https://github.com/o/r/pull/1#issuecomment-5", "docs/bug.md", "https://bugs.example/7")

    statuses = fetch_statuses(1, *links, "https://git.example/o/r/issues/1")

    assert statuses[:4] == ["open: open", "open: open", None, None]
    assert statuses[4].startswith("unknown: not asked: it is on git.example")
    ((_, headers),) = api.requests
    assert (headers["Accept"], headers["Authorization"]) == ("application/vnd.github+json", None)
    assert headers["X-GitHub-Api-Version"]
    assert headers["User-Agent"].startswith("matrixrun/")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, {}, "not found (404)"),
        (410, {}, "deleted (410)"),
        (403, {"message": "Forbidden"}, "status 403"),
        (502, b"<html>", "status 502"),
        (200, b"<html>Sign in</html>", "did not answer with an issue"),
        (200, [], "did not answer with an issue"),
        (200, {"state": "locked"}, "did not answer with an issue"),
    ],
)
def test_an_unreadable_issue_does_not_stop_the_others(api, fetch_statuses, status, body, message):
    api.issue(1, body, status)
    api.issue(2)

    first, second = fetch_statuses(1, 2)

    assert (first[:8], message in first, second) == ("unknown:", True, "open: open")


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (403, {"X_RateLimit_Remaining": 0, "X_RateLimit_Reset": 1798173000}, "try again after 04:30 UTC"),
        (403, {"Retry_After": 30}, "try again in 30 s"),
        (429, {}, "try again in a minute, or set GITHUB_TOKEN"),
        (401, {}, "asks for GITHUB_TOKEN"),
    ],
)
def test_requests_stop_at_a_rate_limit_or_a_401(api, fetch_statuses, status, headers, message):
    api.issue(1, {}, status, **headers)

    assert [message in status_text for status_text in fetch_statuses(1, 2)] == [True, True]
    assert len(api.requests) == 1


@pytest.mark.parametrize(("status", "requests"), [(503, 3), (404, 1)])
def test_only_a_server_error_is_retried(api, fetch_statuses, status, requests):
    api.issue(1, {}, status)
    fetch_statuses(1)
    assert len(api.requests) == requests


def test_requests_stop_when_the_quota_is_used_up(api, fetch_statuses):
    api.issue(1, X_RateLimit_Remaining=0)

    first, second = fetch_statuses(1, 2)

    assert (first, "rate limit" in second, len(api.requests)) == ("open: open", True, 1)


def test_a_second_request_is_conditional_and_a_change_is_seen(api, fetch_statuses):
    api.issue(1, ETag='W/"a"')
    assert fetch_statuses(1) == fetch_statuses(1) == ["open: open"]

    api.issue(1, CLOSED, ETag='W/"b"')

    assert fetch_statuses(1)[0].startswith("closed")
    assert [headers["If-None-Match"] for _, headers in api.requests] == [None, 'W/"a"', 'W/"a"']


def test_the_cached_state_is_shown_when_the_server_is_unreachable(api, fetch_statuses):
    api.issue(1)
    fetch_statuses(1)
    api.RequestHandlerClass = lambda *arguments: None

    (statuses,) = fetch_statuses(1)

    assert statuses.startswith("unknown: cannot reach 127.0.0.1")
    assert statuses.endswith("when last read, it was open")


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', '{"format": 1, "issues": {"a": 1}}'])
def test_a_damaged_cache_is_ignored(api, fetch_statuses, project, content):
    api.issue(1)
    project.write(".cache/github.json", content)

    assert fetch_statuses(1) == ["open: open"]


def test_a_moved_issue_is_followed_with_the_token(api, fetch_statuses, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    api.issue(1, {}, 301, Location=f"{api.url}/repositories/7/issues/9")
    api.responses["/repositories/7/issues/9"] = (
        200,
        {},
        {**OPEN, "html_url": "https://github.com/n/r/issues/9"},
    )

    assert fetch_statuses(1) == ["open: open; it has moved to https://github.com/n/r/issues/9"]
    assert [headers["Authorization"] for _, headers in api.requests] == [f"Bearer {TOKEN}"] * 2


def test_the_token_goes_to_no_other_server_and_is_written_nowhere(api, project, cli, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    with fake_github() as other:
        api.issue(1, {}, 307, Location=f"{other.url}/repos/o/r/issues/1")
        other.issue(1, ETag='"a"')
        write_rules(project, "o/r#1", f"{other.url}/o/r/issues/2")

        result = cli("issues", "--online")

    assert [headers["Authorization"] for _, headers in api.requests + other.requests] == [
        f"Bearer {TOKEN}",
        None,
    ]
    written = [path.read_text() for path in project.path.rglob("*") if path.is_file()]
    assert any("etag" in text for text in written)
    assert not any(TOKEN in text for text in (*written, result.out, result.err))


def test_a_login_in_netrc_is_never_sent(api, fetch_statuses, project, monkeypatch):
    monkeypatch.setenv("NETRC", str(project.write("netrc", "machine 127.0.0.1 login me password secret")))
    api.issue(1)

    assert fetch_statuses(1) == ["open: open"]
    assert [headers["Authorization"] for _, headers in api.requests] == [None]


def test_a_loop_of_redirects_ends(api, fetch_statuses):
    api.issue(1, {}, 302, Location="/repos/o/r/issues/1")

    assert fetch_statuses(1) == ["unknown: GitHub redirected the request too many times"]


def test_an_enterprise_server_is_asked_for_its_own_issues_only(api, fetch_statuses, monkeypatch):
    monkeypatch.setenv("GITHUB_API_URL", f"{api.url}/api/v3/")
    api.responses["/api/v3/repos/o/r/issues/1"] = 200, {}, OPEN

    own, short, public = fetch_statuses(f"{api.url}/o/r/issues/1", 1, "https://github.com/o/r/issues/1")

    assert (own, short) == ("open: open", "open: open")
    assert public.startswith("unknown: not asked: it is on github.com")


@pytest.mark.parametrize(
    ("name", "value"), [("GITHUB_API_URL", "127.0.0.1/api"), ("GITHUB_TOKEN", "two words")]
)
def test_a_bad_variable_is_named(api, cli, monkeypatch, name, value):
    monkeypatch.setenv(name, value)

    result = cli("issues", "--online")

    assert (result.code, name in result.err, api.requests) == (2, True, [])
