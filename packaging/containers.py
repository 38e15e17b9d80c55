"""Rolls examples/container under podman, and counts what was booked. `packaging/check` runs it.

Its arguments are an mqrun that runs here, and the address of a name server.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "container"
MQRUN, NAME_SERVER = sys.argv[1:]
PATIENCE_SECONDS = 300
pod_numbers = itertools.count()

Spec = dict[str, Any]


def podman(*words: str) -> str:
    done = subprocess.run(["podman", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"podman {' '.join(words)}: {done.stdout}")
    return done.stdout


def until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"gave up waiting for {what}")
        time.sleep(1)


class Pod:
    """One pod of a manifest's Deployment, started and stopped in the kubelet's order, on this machine's network."""

    def __init__(self, manifest: str, topic: str) -> None:
        text = (EXAMPLES / manifest).read_text().replace("rocketmq-namesrv:9876", NAME_SERVER)
        *config_maps, deployment = yaml.safe_load_all(text)
        self.spec: Spec = deployment["spec"]["template"]["spec"]
        self.name = f"pod{next(pod_numbers)}"
        self.topic = topic
        self.folder = Path(tempfile.mkdtemp())
        self.folder.chmod(0o755)
        files = {one["metadata"]["name"]: one["data"] for one in config_maps}
        for volume in self.spec["volumes"]:
            folder = self.folder / volume["name"]
            folder.mkdir()
            folder.chmod(0o777)
            for name, content in files.get(volume.get("configMap", {}).get("name"), {}).items():
                (folder / name).write_text(content)
        self.running: list[Spec] = []
        for container in self.spec.get("initContainers", []):
            self.start(container, is_lasting=container.get("restartPolicy") == "Always")
        [program] = self.spec["containers"]
        self.program = self.name_of(program)
        self.start(program, is_lasting=True)

    def name_of(self, container: Spec) -> str:
        return f"{self.name}-{container['name']}"

    def start(self, container: Spec, is_lasting: bool) -> None:
        security = container["securityContext"]
        assert security["readOnlyRootFilesystem"] and security["runAsUser"] != 0
        words = ["run", f"--name={self.name_of(container)}", "--network=host", f"--user={security['runAsUser']}"]
        words += ["--read-only", "--read-only-tmpfs=false", f"--env=TOPIC={self.topic}", f"--env=GROUP={self.topic}"]
        words += [f"--env={one['name']}={one['value']}" for one in container.get("env", [])]
        words += [f"--volume={self.folder / one['name']}:{one['mountPath']}" for one in container["volumeMounts"]]
        # Instances with no file that share a network are told apart by their folder.
        words += [f"--volume={self.folder}:/{self.name}:ro", f"--workdir=/{self.name}"]
        if "command" in container:
            words.append(f"--entrypoint={json.dumps(container['command'])}")
        if is_lasting:
            words.append("--detach")
            self.running.append(container)
        podman(*words, container["image"], *container.get("args", []))
        self.run_hook(container, "postStart")
        if "startupProbe" in container:
            probe = ["podman", "exec", self.name_of(container), *container["startupProbe"]["exec"]["command"]]
            until(f"{self.name_of(container)} to start", lambda: subprocess.run(probe, capture_output=True).returncode == 0)

    def run_hook(self, container: Spec, hook: str) -> None:
        if hook in container.get("lifecycle", {}):
            podman("exec", self.name_of(container), *container["lifecycle"][hook]["exec"]["command"])

    def stop(self) -> None:
        for container in reversed(self.running):
            self.run_hook(container, "preStop")
            podman("stop", f"--time={self.spec['terminationGracePeriodSeconds']}", self.name_of(container))
        # That is the one with mqrun.
        assert podman("wait", self.name_of(self.running[0])).strip() == "0"

    def booked(self) -> list[str]:
        # The whole line is the program's own.
        return re.findall(r"^\d{4}-\S+ +INFO \d+ --- .* : booked (o-\d+)$", podman("logs", self.program), re.MULTILINE)


@contextlib.contextmanager
def load(topic: str) -> Iterator[list[str]]:
    """Sends 30 orders a second, and lists them."""
    command = [MQRUN, "send", "--rocketmq", NAME_SERVER, topic]
    sent: list[str] = []
    is_over = threading.Event()
    sender = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)

    def send() -> None:
        while not is_over.wait(1 / 30):
            sent.append(f"o-{len(sent)}")
            print(json.dumps({"order": sent[-1], "item": "tea", "count": 1}), file=sender.stdin, flush=True)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield sent
    finally:
        is_over.set()
        thread.join()
        sender.communicate()
    assert sender.returncode == 0


def roll(manifest: str, times: int, may_overlap: bool) -> Pod:
    """Gives the last pod, which is still running."""
    topic = manifest.removesuffix(".yaml")
    with load(topic) as sent:
        pods = [Pod(manifest, topic)]
        for _ in range(times):
            until("an order", lambda: bool(pods[-1].booked()))
            if not may_overlap:
                pods[-1].stop()
            pods.append(Pod(manifest, topic))
            if may_overlap:
                pods[-2].stop()
    until("every order", lambda: {order for pod in pods for order in pod.booked()} == set(sent))
    booked = sum(len(pod.booked()) for pod in pods)
    print(f"{manifest}: {times} rolls, {booked} bookings of {len(sent)} orders", flush=True)
    assert booked == len(sent)
    return pods[-1]


def main() -> None:
    last = roll("deployment.yaml", 6, may_overlap=True)
    first, program = (int(pid) for pid in podman("top", last.program, "hpid").split()[1:3])
    assert Path(f"/proc/{first}/comm").read_text() == "mqrun\n"
    os.kill(program, signal.SIGKILL)
    assert podman("wait", last.program).strip() == "137"
    roll("init-container.yaml", 1, may_overlap=True).stop()
    # On one network, two pods cannot both have the gateway's fixed port.
    roll("sidecar.yaml", 1, may_overlap=False).stop()


if __name__ == "__main__":
    main()
