"""The resolvers that matrixrun adds to OmegaConf's. They are not registered, to leave a caller's alone."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from matrixrun.config import omegaconf_view
from matrixrun.config.interpolation import ABSENT, CHOICES, ESCAPE_HINT, KEYS, Resolver
from matrixrun.config.source_value import SourceValue
from matrixrun.core.errors import ConfigError, did_you_mean, spelling_hint

_OWN_RESOLVERS = ("now", "hydra", "python_version", "oc.env")
_HYDRA_KEYS = ("runtime.cwd", "runtime.choices", "job.name", "job.config_name")


class Evaluation:
    """Serves OmegaConf while it evaluates one `${...}`, and turns its errors into ours."""

    def __init__(self, resolver: Resolver, node: SourceValue) -> None:
        self.resolver_cache = resolver.context.resolver_cache
        self._resolver, self._node = resolver, node
        self._calls: set[str] = set()

    def run(self, tree: Any, key: str) -> Any:
        try:
            return omegaconf_view.evaluate(tree, tuple(key.split(".")), self)
        except Exception as error:
            # OmegaConf wraps whatever is raised beneath it.
            cause: BaseException | None = error
            while cause and not isinstance(cause, ConfigError):
                cause = cause.__context__
            raise cause or self._explain(str(error).partition("\n")[0]) from None

    def is_volatile(self, has_inputs: bool) -> bool:
        """Return whether the next run may get another result from the same config.

        A user's resolver that is given nothing from the config or the environment counts, since its text
        already tells cells apart as well as its result does.
        """
        by_user = any(not name.startswith(("oc.", "hydra", "python_version")) for name in self._calls)
        is_constant = not (has_inputs or "oc.env" in self._calls)
        return bool(self._calls & {"now", "hydra:runtime.cwd"}) or (by_user and is_constant)

    def read(self, path: tuple[str, ...]) -> Any:
        if (found := self._resolver.observe(path)) is ABSENT:
            raise KeyError(path)
        return found

    def list_keys(self, path: tuple[str, ...]) -> list[str]:
        return list(self._resolver.observe((*path, KEYS)))

    def call(self, name: str, arguments: tuple[Any, ...], registered: Callable[..., Any] | None) -> Any:
        self._calls.add(name)
        if name in _OWN_RESOLVERS:
            return getattr(self, f"_{name.removeprefix('oc.')}")(*arguments)
        if registered is None:
            hint = spelling_hint(name, {*_OWN_RESOLVERS, *omegaconf_view.resolver_names()})
            self._node.fail(f"there is no resolver {name!r}", f"{hint}\n  {ESCAPE_HINT}")
        if name == "oc.decode":  # A value such as `vars.n: 5` may have been meant as text.
            arguments = tuple(None if text is None else str(text) for text in arguments)
        return registered(*arguments)

    def _now(self, pattern: Any = "") -> str:
        return self._resolver.context.now.strftime(str(pattern) or "%Y-%m-%d_%H-%M-%S")

    def _python_version(self, level: str = "minor") -> str:
        return ".".join(map(str, sys.version_info[: ("major", "minor", "micro").index(level) + 1]))

    def _env(self, name: Any, default: Any = ABSENT) -> str | None:
        """OmegaConf's own reads `os.environ`, which lacks the secrets that `resume` is given."""
        value = self._resolver.context.environ.get(str(name), default)
        if value is ABSENT:
            hint = f"set it, or write ${{oc.env:{name},DEFAULT}}"
            self._node.fail(f"the environment variable {name} is not set", hint)
        return None if value is None else str(value)

    def _hydra(self, key: str) -> Any:
        self._calls.add(f"hydra:{key}")
        if key == "runtime.cwd":
            return str(self._resolver.context.cwd)
        if key in ("job.name", "job.config_name") and "suite" in self._resolver.names:
            return self.read(("suite",))
        if f"{key}.".startswith("runtime.choices."):
            choices = dict(self.read((CHOICES,)))
            return choices if key == "runtime.choices" else choices.get(key.removeprefix("runtime.choices."))
        hint = (
            "a cell finds its folder in $MATRIXRUN_OUT" if "dir" in key else spelling_hint(key, _HYDRA_KEYS)
        )
        raise ConfigError(self._node.where, f"${{hydra:{key}}} has no meaning here", hint)

    def _explain(self, message: str) -> ConfigError:
        if missing := re.search(r"Interpolation key '(.*)' not found", message):
            name = missing[1]
            if suggestion := did_you_mean(name, [*_all_keys(self._resolver.config), *self._resolver.names]):
                hint = suggestion
            elif "." in name:
                hint = f"set it, or give a default: ${{oc.select:{name},DEFAULT}}"
            else:
                hint = f"for an environment variable, write ${{oc.env:{name}}}"
            return ConfigError(self._node.where, f"${{{name}}} names no key", f"{hint}\n  {ESCAPE_HINT}")
        return ConfigError(self._node.where, f"cannot resolve {self._node.display}: {message}", ESCAPE_HINT)


def _all_keys(config: Mapping[str, Any]) -> list[str]:
    nested = [
        f"{name}.{key}" for name, inner in config.items() if type(inner) is dict for key in _all_keys(inner)
    ]
    return [*config, *nested]
