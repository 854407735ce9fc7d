"""Two hosts on this machine: network namespaces joined by one link, and to nothing else."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def wrapper(self):
        """Goes before a command, to run it on this host."""
        return ("ip", "netns", "exec", self.namespace)

    def ip(self, *arguments):
        subprocess.run(["ip", "-n", self.namespace, *arguments], check=True)

    def set_link(self, state):
        """`down` cuts the link, as pulling a cable does, and `up` restores it."""
        self.ip("link", "set", "eth0", state)


def can_make_namespaces():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    return (
        subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
    )


@contextmanager
def linked_hosts():
    name = f"farm-{secrets.token_hex(4)}"
    hosts = [Host(f"{name}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
        peer = ("peer", "name", "eth0", "netns", hosts[1].namespace)
        hosts[0].ip("link", "add", "eth0", "type", "veth", *peer)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
            host.ip("link", "set", "lo", "up")
            host.set_link("up")
        yield hosts
