"""Reads the state of issues and pull requests from GitHub's REST API."""

import contextlib
import datetime
import json
import logging
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import requests
import tenacity

import matrixrun
from matrixrun.core.errors import ConfigError
from matrixrun.core.files import atomic_write
from matrixrun.core.rule import Rule
from matrixrun.node.folders import cache_folder

logger = logging.getLogger(__name__)

_CACHE_FORMAT = 1
_PUBLIC_API = "https://api.github.com"
_ISSUE_URL = re.compile(
    r"https?://(?:www\.)?([^/]+)/([\w.-]+/[\w.-]+)/(?:issues|pull)/(\d+)(?:[/?#].*)?", re.ASCII
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TIMEOUT = 15.0
_HEADERS = {
    "Accept": "application/vnd.github+json",
    "X-GitHub-Api-Version": "2022-11-28",
    "User-Agent": f"matrixrun/{matrixrun.__version__}",
}
_GONE = {
    404: "not found (404): there is no such issue, or reading it takes a GITHUB_TOKEN with access",
    410: "deleted (410)",
}
_CLOSE_REASONS = {"completed": "as completed", "not_planned": "as not planned", "duplicate": "as a duplicate"}


@dataclass(frozen=True)
class IssueStatus:
    state: Literal["open", "closed", "unknown"]
    detail: str


class GitHub:
    """A client that sends one request at a time, and stops at a rate limit, a 401 or a network error."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._base_url = (environ.get("GITHUB_API_URL") or _PUBLIC_API).strip().rstrip("/")
        self._token = (environ.get("GITHUB_TOKEN") or environ.get("GH_TOKEN") or "").strip()
        if not re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/[\w./-]*)?", self._base_url):
            raise ConfigError("GITHUB_API_URL", "this is not a valid API URL", "write https://HOST/api/v3")
        if not re.fullmatch("[!-~]*", self._token):
            raise ConfigError("GITHUB_TOKEN", "it contains a space or another invalid character")
        self._api = urlsplit(self._base_url)
        if self._token and self._api.scheme == "http" and self._api.hostname not in _LOOPBACK:
            raise ConfigError("GITHUB_API_URL", "a token is not sent over plain http", "use https")
        self._cache_file = cache_folder(environ) / "github.json"
        self._cache = _read_cache(self._cache_file)
        self._statuses: dict[str, IssueStatus] = {}
        self._stop_reason: str | None = None

    def fetch_status(self, rule: Rule) -> IssueStatus | None:
        """Return the status of the rule's issue or pull request, or None if it links to neither."""
        match = _ISSUE_URL.fullmatch(rule.link)
        if match is None or ".." in match[2].split("/"):
            return None
        is_shorthand = "/issues/" not in rule.issue and "/pull/" not in rule.issue
        if not (is_shorthand or self._serves(match[1].lower())):
            detail = f"not asked: it is on {match[1]}, and GITHUB_API_URL is {self._base_url}"
            return IssueStatus("unknown", detail)
        url = f"{self._base_url}/repos/{match[2]}/issues/{match[3]}"
        if url not in self._statuses:
            self._statuses[url] = self._fetch(url)
        return self._statuses[url]

    def save_cache(self) -> None:
        """Write the cache. A failure is ignored, because it only means more requests next time."""
        with contextlib.suppress(OSError):
            self._cache_file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._cache_file) as file:
                file.write(json.dumps({"format": _CACHE_FORMAT, "issues": self._cache}).encode())

    def _serves(self, host: str) -> bool:
        """Whether the configured API serves the issues of this web host."""
        is_enterprise = self._api.path.endswith("/api/v3") or self._api.netloc.endswith(".ghe.com")
        return host == (self._api.netloc.lower().removeprefix("api.") if is_enterprise else "github.com")

    def _fetch(self, url: str) -> IssueStatus:
        cached = self._cache.get(url)
        problem = self._stop_reason
        if problem is None:
            try:
                response = self._get(url, cached["etag"] if cached else "")
                if response.headers.get("X-RateLimit-Remaining") == "0":
                    self._stop_at_rate_limit(response.headers)
                if response.status_code == 304 and cached:
                    return IssueStatus(cached["state"], cached["detail"])
                if response.status_code == 200:
                    status = _parse_issue(response)
                    self._cache[url] = {"etag": response.headers.get("ETag", ""), **vars(status)}
                    return status
                problem = self._describe_error(response)
            except requests.TooManyRedirects:
                problem = "GitHub redirected the request too many times"
            except requests.RequestException as error:
                problem = self._stop_reason = f"cannot reach {self._api.netloc}: {_innermost(error)}"
            except (ValueError, KeyError, TypeError, AttributeError):
                problem = f"{self._api.netloc} did not answer with an issue"
        last_read = f"; when last read, it was {cached['detail']}" if cached else ""
        return IssueStatus("unknown", problem + last_read)

    @tenacity.retry(
        retry=tenacity.retry_if_result(lambda response: response.status_code in (500, 502, 503, 504)),
        stop=tenacity.stop_after_attempt(3),
        wait=tenacity.wait_exponential(multiplier=0.25),
        before_sleep=tenacity.before_sleep_log(logger, logging.INFO),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    def _get(self, url: str, etag: str) -> requests.Response:
        """Send a conditional request. requests drops the token on a redirect to another host or port."""
        headers = {**_HEADERS, "If-None-Match": etag} if etag else dict(_HEADERS)
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        proxies = {} if self._api.hostname in _LOOPBACK else requests.utils.get_environ_proxies(url)
        system = ssl.get_default_verify_paths()  # An Enterprise server often has a private CA.
        with requests.Session() as session:
            session.trust_env = False  # Otherwise a login in ~/.netrc would replace the token.
            session.verify = system.cafile or system.capath or True
            return session.get(url, headers=headers, proxies=proxies, timeout=_TIMEOUT)

    def _describe_error(self, response: requests.Response) -> str:
        status = response.status_code
        is_limited = "Retry-After" in response.headers or b"rate limit" in response.content.lower()
        if status == 429 or (status == 403 and is_limited):
            self._stop_at_rate_limit(response.headers)
        elif status == 401:
            self._stop_reason = f"GitHub {'refused' if self._token else 'asks for'} GITHUB_TOKEN"
        return _GONE.get(status) or self._stop_reason or f"GitHub answered with status {status}"

    def _stop_at_rate_limit(self, headers: Mapping[str, str]) -> None:
        advice = "" if self._token else ", or set GITHUB_TOKEN"
        self._stop_reason = f"GitHub's rate limit is reached: try again {_retry_time(headers)}{advice}"


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.__context__) if error.__context__ else error


def _parse_issue(response: requests.Response) -> IssueStatus:
    issue = json.loads(response.content)
    moved = any(redirect.is_permanent_redirect for redirect in response.history)
    suffix = f"; it has moved to {issue['html_url']}" if moved else ""
    pull = issue.get("pull_request")
    if issue["state"] == "open":
        how = "open again" if issue.get("state_reason") == "reopened" else "open"
        return IssueStatus("open", how + suffix)
    if issue["state"] != "closed":
        raise ValueError(issue["state"])
    if pull is not None:
        how = "merged" if pull.get("merged_at") else "closed without being merged"
    else:
        how = f"closed {_CLOSE_REASONS.get(issue.get('state_reason'), 'with no reason given')}"
    day = f" on {issue['closed_at'][:10]}" if issue.get("closed_at") else ""
    labels = [label if isinstance(label, str) else label["name"] for label in issue.get("labels") or ()]
    stale = ", labelled stale" if "stale" in map(str.lower, labels) else ""
    return IssueStatus("closed", how + day + stale + suffix)


def _retry_time(headers: Mapping[str, str]) -> str:
    is_exhausted = headers.get("X-RateLimit-Remaining") == "0"
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return f"in {seconds} s"
    if is_exhausted and re.fullmatch(r"\d{1,10}", reset := headers.get("X-RateLimit-Reset", "")):
        return f"after {datetime.datetime.fromtimestamp(int(reset), datetime.UTC):%H:%M} UTC"
    return "in a minute"


def _read_cache(file: Path) -> dict[str, Any]:
    """Return the cached statuses by URL. A missing or damaged cache counts as empty."""
    try:
        stored = json.loads(file.read_bytes())
        fields = ("etag", "state", "detail")
        issues = stored["issues"] if stored["format"] == _CACHE_FORMAT else {}
        return {url: {name: str(entry[name]) for name in fields} for url, entry in issues.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
