"""Joins the exception of a failed build with the compiler's first error, whichever is printed first."""

import re
from dataclasses import dataclass, replace

from matrixrun.diagnose.messages import MAX_MESSAGE
from matrixrun.diagnose.ranking import ErrorRanking, LogError, Specificity

COMPILER_ERROR = "CompilerError"  # the type of the entries in conf/causes/messages.yaml
_SAME_BUILD = 50  # lines of ordinary output
_MAX_HEADING = 160
# What ninja and the compiler's command line add to a heading says nothing about the error.
_PREAMBLE = re.compile(r" (?:\[\d+/\d+\] |ninja: ).*")


@dataclass
class BuildTracker:
    """Each method returns the build's exception if it has amended that in `ranking`."""

    unexplained: LogError | None = None  # an exception whose compiler's error is still to come
    _first_error: LogError | None = None  # of the latest build

    def on_exception(self, build: LogError, ranking: ErrorRanking) -> LogError | None:
        self.unexplained, error = build, self._first_error
        if not (error and _is_same_build(error, build)):
            return None
        ranking.amend(replace(error, specificity=Specificity.NOISE))
        return self._explain(build, error, ranking)

    def on_compiler_error(self, error: LogError, ranking: ErrorRanking) -> LogError | None:
        if self.unexplained and _is_same_build(self.unexplained, error):
            self._first_error = error
            return self._explain(self.unexplained, error, ranking)
        # A build's later errors follow from its first.
        if not (self._first_error and _is_same_build(self._first_error, error)):
            self._first_error = error
            ranking.add(error)
        return None

    def _explain(self, build: LogError, error: LogError, ranking: ErrorRanking) -> LogError:
        heading = _PREAMBLE.sub("", build.cause.message.partition("\n")[0])[:_MAX_HEADING]
        message = f"{heading}\n{error.cause.message}"[:MAX_MESSAGE]
        build = replace(
            build.with_cause(message=message, kind=error.cause.kind), specificity=Specificity.ROOT
        )
        ranking.amend(build)
        self.unexplained = None
        return build


def _is_same_build(earlier: LogError, later: LogError) -> bool:
    return later.progress - earlier.progress < _SAME_BUILD
