"""Run a script as one host, or as two that talk on loopback."""

import os
import socket
import subprocess
import sys

_SETUP = """
import functools, sys, jax, jaxlib._jax, numpy as np
port, process, devices, *arguments = sys.argv[1:]
process = int(process)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", int(devices))
if port:
    # JAX has no option for the address at which the CPU collectives listen.
    collectives = functools.partial(jaxlib._jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jaxlib._jax.make_gloo_tcp_collectives = collectives
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
import gpjax_lite as gpl
"""


def run_on_hosts(script, hosts, devices, *arguments):
    """The exit code of each host. The script sees its number as `process`, and `arguments`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1]) if hosts > 1 else ""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-c", _SETUP + script, port]
    commands = ([*command, str(i), str(devices), *arguments] for i in range(hosts))
    workers = [subprocess.Popen(c, env=environment | {"JAX_PLATFORMS": "cpu"}) for c in commands]
    try:
        return [worker.wait(timeout=300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
