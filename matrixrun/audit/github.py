"""The state of issues and pull requests, from GitHub's REST API."""

import contextlib
import dataclasses
import datetime
import http.client
import json
import os
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urljoin, urlsplit

import matrixrun
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule
from matrixrun.node.folders import cache_folder

_FORMAT = 1
_PUBLIC = "https://api.github.com"
_ISSUE = re.compile(
    r"https?://(?:www\.)?([^/]+)/([\w.-]+/[\w.-]+)/(?:issues|pull)/(\d+)(?:[/?#].*)?", re.ASCII
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TIMEOUT = 15.0
_MOST_BYTES = 2**22
_MOST_REDIRECTS = 5
_WHY_CLOSED = {"completed": "as completed", "not_planned": "as not planned", "duplicate": "as a duplicate"}


@dataclass(frozen=True)
class Upstream:
    state: Literal["open", "closed", "unknown"]
    detail: str


class GitHub:
    """Asks one API, one request at a time, and stops at the first sign that it should."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._base = (environ.get("GITHUB_API_URL") or _PUBLIC).strip().rstrip("/")
        self._token = (environ.get("GITHUB_TOKEN") or environ.get("GH_TOKEN") or "").strip()
        if not re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/[\w./-]*)?", self._base):
            raise ConfigError("GITHUB_API_URL", "this is not an API's URL", "write https://HOST/api/v3")
        if not re.fullmatch("[!-~]*", self._token):
            raise ConfigError("GITHUB_TOKEN", "it holds a space or a character that no token has")
        self._api = urlsplit(self._base)
        if self._token and self._api.scheme == "http" and self._api.hostname not in _LOOPBACK:
            raise ConfigError("GITHUB_API_URL", "a token is not sent over plain http", "use https")
        self._file = cache_folder(environ) / "github.json"
        self._cache = _read_cache(self._file)
        self._answers: dict[str, Upstream] = {}
        self._halted: str | None = None

    def state_of(self, rule: Rule) -> Upstream | None:
        """None if the rule's link is not to an issue or a pull request."""
        found = _ISSUE.fullmatch(rule.link)
        if found is None or ".." in found[2].split("/"):
            return None
        is_short = "/issues/" not in rule.issue and "/pull/" not in rule.issue
        if not (is_short or self._serves(found[1].lower())):
            return Upstream("unknown", f"not asked: it is on {found[1]}, and GITHUB_API_URL is {self._base}")
        url = f"{self._base}/repos/{found[2]}/issues/{found[3]}"
        if url not in self._answers:
            self._answers[url] = self._ask(url)
        return self._answers[url]

    def save(self) -> None:
        """A cache that cannot be written only costs requests."""
        partial = self._file.with_name(f".github-{os.getpid()}.part")
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps({"format": _FORMAT, "issues": self._cache}))
            partial.replace(self._file)

    def _serves(self, host: str) -> bool:
        is_enterprise = self._api.path.endswith("/api/v3") or self._api.netloc.endswith(".ghe.com")
        return host == (self._api.netloc.lower().removeprefix("api.") if is_enterprise else "github.com")

    def _ask(self, url: str) -> Upstream:
        known = self._cache.get(url)
        problem = self._halted
        if problem is None:
            try:
                status, headers, body, moved = self._get(url, known["etag"] if known else "")
                if headers.get("X-RateLimit-Remaining") == "0":
                    self._halt_at_limit(headers)
                if status == 304 and known:
                    return Upstream(known["state"], known["detail"])
                if status == 200:
                    answer = _upstream(json.loads(body), moved)
                    self._cache[url] = {"etag": headers.get("ETag", ""), **dataclasses.asdict(answer)}
                    return answer
                problem = self._refusal(status, headers, body)
            except (OSError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error)
                problem = self._halted = f"cannot reach {self._api.netloc}: {reason}"
            except (ValueError, KeyError, TypeError, AttributeError):
                problem = f"{self._api.netloc} did not answer with an issue"
        return Upstream("unknown", problem + (f"; when last read, it was {known['detail']}" if known else ""))

    def _get(self, url: str, etag: str) -> tuple[int, Message, bytes, bool]:
        """The status, the headers, the body, and whether the issue has moved for good."""
        moved = False
        for _ in range(_MOST_REDIRECTS + 1):
            place = urlsplit(url)
            headers = {
                "Accept": "application/vnd.github+json",
                "X-GitHub-Api-Version": "2022-11-28",
                "User-Agent": f"matrixrun/{matrixrun.__version__}",
            }
            if etag:
                headers["If-None-Match"] = etag
            if self._token and place[:2] == self._api[:2]:
                headers["Authorization"] = f"Bearer {self._token}"
            with _opener(place.hostname).open(
                urllib.request.Request(url, headers=headers), None, _TIMEOUT
            ) as got:
                status, answer, body = got.status, got.headers, got.read(_MOST_BYTES)
            if status not in (301, 302, 303, 307, 308) or "Location" not in answer:
                break
            url, moved = urljoin(url, answer["Location"]), moved or status in (301, 308)
            if urlsplit(url).scheme not in ("https", self._api.scheme):
                break
        return status, answer, body, moved

    def _refusal(self, status: int, headers: Message, body: bytes) -> str:
        if status == 429 or (status == 403 and ("Retry-After" in headers or b"rate limit" in body.lower())):
            self._halt_at_limit(headers)
        elif status == 401:
            self._halted = "GitHub refused GITHUB_TOKEN" if self._token else "GitHub asks for GITHUB_TOKEN"
        gone = {
            404: "not found (404): there is no such issue, or reading it takes a GITHUB_TOKEN with access",
            410: "deleted (410)",
        }
        return gone.get(status) or self._halted or f"GitHub answered with status {status}"

    def _halt_at_limit(self, headers: Message) -> None:
        advice = "" if self._token else ", or set GITHUB_TOKEN"
        self._halted = f"GitHub's rate limit is reached: try again {_when(headers)}{advice}"


def _opener(host: str | None) -> urllib.request.OpenerDirector:
    """It follows no redirect, because urllib would take the token along, and it raises for no status."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({} if host in _LOOPBACK else None))
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    return opener


def _upstream(issue: Any, moved: bool) -> Upstream:
    place = f"; it has moved to {issue['html_url']}" if moved else ""
    pull = issue.get("pull_request")
    if issue["state"] == "open":
        return Upstream("open", ("open again" if issue.get("state_reason") == "reopened" else "open") + place)
    if issue["state"] != "closed":
        raise ValueError(issue["state"])
    if pull is not None:
        how = "merged" if pull.get("merged_at") else "closed without being merged"
    else:
        how = f"closed {_WHY_CLOSED.get(issue.get('state_reason'), 'with no reason given')}"
    day = f" on {issue['closed_at'][:10]}" if issue.get("closed_at") else ""
    labels = [label if isinstance(label, str) else label["name"] for label in issue.get("labels") or ()]
    stale = ", labelled stale" if "stale" in map(str.lower, labels) else ""
    return Upstream("closed", how + day + stale + place)


def _when(headers: Message) -> str:
    is_spent = headers.get("X-RateLimit-Remaining") == "0"
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return f"in {seconds} s"
    if is_spent and re.fullmatch(r"\d{1,10}", reset := headers.get("X-RateLimit-Reset", "")):
        return f"after {datetime.datetime.fromtimestamp(int(reset), datetime.UTC):%H:%M} UTC"
    return "in a minute"


def _read_cache(file: Path) -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes())
        fields = ("etag", "state", "detail")
        issues = stored["issues"] if stored["format"] == _FORMAT else {}
        return {url: {name: str(each[name]) for name in fields} for url, each in issues.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
