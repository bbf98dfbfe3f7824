"""The start-up check, against a simulated NVML and against the judge."""

import random
import sys

import pytest
from fake_nvidia import H100, gpu_uuid, simulated_machine
from user import User

from envfix.catalog.builds import builds
from envfix.catalog.drivers import generations
from envfix.judge import judge
from envfix.model.finding import errors_in
from envfix.model.host import Gpu, Host
from envfix.model.stack import Stack
from envfix.model.versions import Driver
from envfix.recipes.support import support_table
from envfix.recipes.templates import host_check

P100 = ("Tesla P100", "6.0")
CUDA_BUILDS = [Stack.of(build) for build in builds("linux", "x86_64") if build.cuda]
STACK = next(stack for stack in CUDA_BUILDS if stack.key == ("2.10.0+cu128", "pypi"))


@pytest.mark.parametrize(("release", "platforms"), [("6.8.0", ()), ("6.6-microsoft", ("wsl2",))])
def test_it_agrees_with_the_judge(monkeypatch, release, platforms):
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    chance, answers = random.Random(4), set()
    for stack in chance.sample(CUDA_BUILDS, 25):
        script = {"__name__": __name__}
        exec(host_check(support_table(stack)), script)
        for _ in range(60):
            capabilities = chance.choices(sorted(generations()), k=chance.choice((1, 1, 2)))
            driver = f"{chance.randrange(440, 625)}.{chance.randrange(100)}.{chance.randrange(20)}"
            cards = [script["_Card"]("card", "", str(each)) for each in capabilities]
            script["_ask_driver"] = lambda driver=driver, cards=cards: (driver, cards)
            gpus = tuple(Gpu("card", each) for each in capabilities)
            host = Host(gpus, Driver(driver), platforms=platforms)
            unfit = bool(errors_in(judge(stack, host)))
            assert script["_verdict"]("")[0] == unfit, (stack.name, host)
            answers.add(unfit)
    assert answers == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "variables", "code", "line"),
    [
        ({}, {}, 0, ""),
        ({"gpus": [H100, P100]}, {}, 1, "does not fit this machine's Tesla P100"),
        ({"gpus": [H100, P100]}, {"CUDA_VISIBLE_DEVICES": gpu_uuid(0)[:12]}, 0, ""),
        ({"gpus": [H100, P100]}, {"CUDA_VISIBLE_DEVICES": "0"}, 0, "may not fit"),
        (
            {"gpus": [H100, P100]},
            {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            1,
            "does not fit",
        ),
        ({"gpus": [P100]}, {"CUDA_VISIBLE_DEVICES": "-1,0"}, 0, "none here"),
        ({"gpus": [("NVIDIA B300", "10.3")]}, {}, 0, "came before sm_103"),
        ({"gpus": [("Next", "19.0")]}, {}, 0, "newer than this recipe"),
        ({"driver": None}, {}, 0, "does not tell its version"),
        ({"fault": "not-loaded"}, {}, 0, "none here"),
        (
            {"fault": "mismatch"},
            {},
            0,
            "could not check the GPUs: nvmlInitWithFlags gives error 18",
        ),
        ({"fault": "hang"}, {}, 0, "does not answer"),
        ({}, {"ENVFIX_PROBE_SECONDS": "30s"}, 0, "is not a number of seconds"),
        ({}, {"ENVFIX_PROBE_SECONDS": "inf"}, 0, "is not a number of seconds"),
    ],
)
def test_what_it_says(tmp_path, machine, variables, code, line):
    user = User(tmp_path, **simulated_machine(tmp_path, **machine))
    script = user.write("host_check.py", host_check(support_table(STACK)))
    result = user.run(sys.executable, "-I", script, "none here", **variables)
    assert (result.code, result.out, len(result.err.splitlines())) == (code, "", bool(line))
    assert line in result.err
