"""Hosts in network namespaces on a private bridge, with slow or distant links. It needs root.

Nothing is added to the machine's own namespace, and none of the hosts has a route to it.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
from pathlib import Path

from tests.support.processes import Process, require_program, run_program

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_FS = 0x200
_NAMESPACE_TYPES = ("net", "mnt")


class Host(Process):
    """Namespaces that last as long as this process. `hosts_file` is their /etc/hosts, which Globus needs."""

    def __init__(self, log, hosts_file, address=None):
        script = 'mount --bind "$0" /etc/hosts && exec sleep infinity'
        super().__init__(
            [require_program("unshare", "util-linux"), "--net", "--mount", "sh", "-c", script, hosts_file],
            log,
        )
        self.address = address
        self.wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n", "namespace setup")
        self.run_ip_commands("link set lo up")

    @contextlib.contextmanager
    def enter_namespaces(self):
        """Create this thread's sockets and processes on this host, for the duration of the block."""
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            for namespace_type in _NAMESPACE_TYPES:
                stack.callback(
                    _enter_namespace, stack.enter_context(open(f"/proc/thread-self/ns/{namespace_type}"))
                )
                with open(f"/proc/{self.pid}/ns/{namespace_type}") as namespace:
                    _enter_namespace(namespace)
            yield

    def run_ip_commands(self, *lines):
        with self.enter_namespaces():
            return run_program(
                require_program("ip", "iproute2"), "-batch", "-", input="\n".join(lines) + "\n"
            ).stdout

    def limit_bandwidth(self, device, megabits):
        rule = f"qdisc add dev {device} root tbf rate {megabits}mbit burst 256k latency 20ms"
        with self.enter_namespaces():
            run_program(require_program("tc", "iproute2"), *rule.split())


def _enter_namespace(namespace):
    if _libc.unshare(_CLONE_FS) or _libc.setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "cannot enter a namespace")


class Network(contextlib.ExitStack):
    """A context manager. Addresses come from 192.0.2.0/24, which is reserved for documentation."""

    def __init__(self, directory):
        super().__init__()
        self._directory = Path(directory)
        self._directory.mkdir(parents=True, exist_ok=True)
        self._host_count = 0
        self._hosts_file = self._directory / "hosts"
        hosts_file = "".join(f"192.0.2.{number} host{number}\n" for number in range(1, 255))
        self._hosts_file.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{hosts_file}")
        self._switch = self._register_process(Host(self._directory / "switch.log", self._hosts_file))
        self._switch.run_ip_commands("link add lan up type bridge")

    def add_host(self, *, megabits=None, round_trip_ms=None):
        """Add a host whose link has this bandwidth and round-trip time, in both directions."""
        self._host_count = number = self._host_count + 1
        host = self._register_process(
            Host(self._directory / f"host{number}.log", self._hosts_file, f"192.0.2.{number}")
        )
        port = f"port{number}"
        self._switch.run_ip_commands(f"link add {port} up type veth peer name eth0 netns {host.pid}")
        host.run_ip_commands(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        bridge = self._create_delayed_bridge(number, round_trip_ms // 2) if round_trip_ms else "lan"
        self._switch.run_ip_commands(f"link set {port} master {bridge}")
        if megabits:
            host.limit_bandwidth("eth0", megabits)
            self._switch.limit_bandwidth(port, megabits)
        return host

    def _create_delayed_bridge(self, number, milliseconds):
        """Return a new bridge with this delay to the main one. It uses VDE, as the kernel may lack netem."""
        bridge, near, far = f"far{number}", f"tapa{number}", f"tapb{number}"
        hub, log, switch = self._directory / f"hub{number}", self._directory / "vde.log", self._switch
        switch.run_ip_commands(f"link add {bridge} up type bridge")
        for tap, master in ((near, bridge), (far, "lan")):
            switch.run_ip_commands(
                f"tuntap add {tap} mode tap", f"link set {tap} up txqueuelen 10000 master {master}"
            )
        hub_command = [require_program("vde_switch", "vde-switch"), "--hub", "--tap", near, "--sock", hub]
        wirefilter_command = [
            require_program("wirefilter", "vde-wirefilter"),
            "-v",
            f"{hub}:tap://{far}",
            "-d",
            milliseconds,
        ]
        with switch.enter_namespaces():  # each process exits when its standard input closes
            self._register_process(Process(hub_command, log, stdin=subprocess.PIPE)).wait_until(
                (hub / "ctl").exists, "the control socket"
            )
            self._register_process(Process(wirefilter_command, log, stdin=subprocess.PIPE)).wait_until(
                lambda: "NO-CARRIER" not in switch.run_ip_commands(f"link show {far}"), "the link carrier"
            )
        return bridge

    def _register_process(self, process):
        self.callback(process.kill)
        return process
