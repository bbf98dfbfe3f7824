"""Steps that the recordings of every release share."""

import json
import re

import pytest


@pytest.fixture(autouse=True)
def host_file(user):
    """Keeps this machine's own facts out of the answers."""
    host = {"format": 1, "gpus": [], "os": "linux", "arch": "x86_64", "glibc": "2.35"}
    user.write("host.json", json.dumps(host))


def on(gpu, driver="580"):
    return "--host", "host.json", "--gpu", gpu, "--driver", driver


def written(recorded, user, name, sample=None, varies=()):
    """Hold a file that a command wrote to the release's, which is also kept as a sample."""
    text = (user.folder / name).read_text()
    recorded.compare(name, json.loads(text), varies)
    if sample:
        recorded.keep(sample, text)


def record_flags(recorded, *commands):
    for command in commands:
        text = recorded.run(*command.split(), "--help").ok().out
        options = re.findall(r"(?m)^ +(-[\w-]+(?:, -[\w-]+)*)( \S)?", text)
        takes_value = {flag: bool(value) for flags, value in options for flag in flags.split(", ")}
        recorded.compare(command or "envfix", takes_value)
