"""What the screens say, beyond the JSON."""

from pathlib import Path

import pytest

from envfix.cli import smoke_screen
from envfix.commands.verify import VerifyResult
from envfix.smoke.runner import Check, SmokeReport


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ({}, "envfix fix --set NCCL_P2P_DISABLE=1"),
        ({"env": Path("my env")}, "envfix fix --env 'my env' --set NCCL_P2P_DISABLE=1"),
        ({"in_image": True}, "start the container with `-e NCCL_P2P_DISABLE=1`"),
    ],
)
def test_the_advice_to_keep_a_setting_is_for_the_environment_that_was_tested(
    capsys, monkeypatch, place, advice
):
    monkeypatch.delenv("ENVFIX_COMMAND", raising=False)
    checks = (Check("allreduce", "cuda:0", "fail", "no answer"),)
    report = SmokeReport("failed", checks, workaround={"NCCL_P2P_DISABLE": "1"})
    smoke_screen.show(VerifyResult(report), **place)
    assert capsys.readouterr().out.endswith(f"keep it   {advice}\n")


def test_rejected_releases_run_from_the_oldest_to_the_newest_whatever_the_date(user):
    flags = ("--gpu", "5090", "--driver", "580", "--python", "3.11", "--as-of", "2023-01-01")
    assert "Rejected  torch 1.8.0 to 2.7.0 " in user.envfix("resolve", "--no-lock", *flags).ok().out
