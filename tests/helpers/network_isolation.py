"""Runs real engines in a network namespace that has only loopback, and records every address they use."""

import functools
import ipaddress
import re
import shutil
import subprocess

from matrixrun.cell import hub

_SYSCALLS = "bind,listen,connect,sendto,sendmmsg"
_TRACE = f"strace -f --seccomp-bpf -qq -o trace -e trace={_SYSCALLS} -e signal=none -s 0"
# Put before a command, this runs it in the namespace and writes the file `trace`.
PREFIX = ["unshare", "-rn", "sh", "-c", f'ip link set lo up && exec {_TRACE} "$@"', "sh"]
_CALL = re.compile(r'(\w+)\(\d+.*sin6?_port=htons\((\d+)\).*?inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"')


@functools.cache
def is_possible():
    tools = all(map(shutil.which, ("unshare", "strace", "ip")))
    return tools and subprocess.run(["unshare", "-rn", "true"], check=False).returncode == 0


def run(project, model, *arguments):
    """Fetch the model, and then run matrixrun, in the namespace if this machine permits one."""
    hub.fetch(hub.Download(model, None, ("*.safetensors",), None))
    return project.run(
        *arguments, prefix=PREFIX if is_possible() else (), env={"HF_HUB_OFFLINE": "1"}, timeout=3000
    )


def _without_port_probes(trace):
    """Drop each bind to every address that its thread does not follow with a `listen`."""
    kept, next_call = [], {}
    for line in reversed(trace.splitlines()):
        if found := re.match(r"(\d+) +(\w+)\((\d+)", line):
            thread, call, descriptor = found.groups()
            if call != "bind" or '"0.0.0.0"' not in line or next_call.get((thread, descriptor)) == "listen":
                kept.append(line)
            next_call[thread, descriptor] = call
    return "\n".join(kept)


def beyond_loopback(project, allow_port_probes=False):
    """Return each traced call to an address other than loopback, including DNS look-ups."""
    trace = (project.path / "trace").read_text()
    calls = _CALL.findall(_without_port_probes(trace) if allow_port_probes else trace)
    assert {call for call, _, _ in calls} >= {"bind", "connect"}
    return {
        (call, "a name server" if port == "53" else address)
        for call, port, address in calls
        if port == "53" or not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    }
