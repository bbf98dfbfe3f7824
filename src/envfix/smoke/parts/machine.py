"""The test of one machine."""

from __future__ import annotations

import argparse
import os
from typing import Any, Callable, Mapping, Sequence

from envfix.smoke.parts.attention import SDPA_VARIANTS
from envfix.smoke.parts.children import DEVICE_CHECKS
from envfix.smoke.parts.frameworks import frameworks_to_test
from envfix.smoke.parts.imports import requested_modules
from envfix.smoke.parts.pool import Pool, Worker
from envfix.smoke.parts.report import build_report
from envfix.smoke.parts.retry import as_settings, find_workaround, noting, with_switches
from envfix.smoke.parts.task import CheckOutcome, Group, merge_outcomes
from envfix.smoke.parts.text import counted, progress

NO_MIG = "NCCL cannot connect MIG instances to each other"
_DEVICE_LOST = "not run, because a GPU has stopped working"
_OFF_BY_DEFAULT = (
    "This backend is off by default, so this matters only if your program turns it on."
)
_ONE_RANK = "with one GPU, this proves only that NCCL starts; no data moves between GPUs"


class MachineTest:
    """One smoke test: which checks run where, and what they found."""

    def __init__(self, pool: Pool, announce: Callable[[str], None] = progress) -> None:
        self.connects = False
        """Whether the workers have shown that they can take part in an allreduce."""
        self._pool = pool
        self._announce = announce
        self._checks: list[dict[str, str]] = []
        self._torch: dict[str, str | None] | None = None
        self._gpus: dict[str, str] = {}
        self._gpus_of_others: dict[str, str] = {}
        """The GPUs on which another framework than torch has passed its check."""
        self._optional: set[tuple[str, str]] = set()
        """The checks, by name and device, of attention backends that are off by default."""
        self.workers: list[Worker] = []
        self._group: Group | None = None
        self._workaround: list[str] = []

    def run(self, options: argparse.Namespace) -> None:
        expected, driver = 0 if options.cpu else options.expect_gpus, None
        frameworks = frameworks_to_test(options.frameworks)
        if expected is None and frameworks and not _gpus_hidden():
            self._announce("kernel-driver")
            driver = self._ask_new_process("kernel-driver")
            expected = driver.facts.get("count")
            if driver.hung:
                self._record("kernel-driver", "cuda", driver)
                return
        device = "cuda" if expected else "cpu"
        for module in options.imports:
            self._check_imports([module], device)
        if not options.no_requirements:
            done = {*options.imports, *frameworks}
            self._check_imports([name for name in requested_modules() if name not in done], device)
        for module in frameworks:
            if module != "torch":
                self._check_framework(module, device, options.cpu)
        if "torch" in frameworks:
            self.workers = self._find_devices(expected or 0, options.cpu)
        else:
            self._record("kernel-import", "cpu", CheckOutcome("skip", "torch is not installed"))
        # torch may find a driver library that the plain loader does not.
        if driver and driver.status == "fail" and not self._gpus:
            self._record("kernel-driver", "cuda", driver)
            self.workers = []
        if self.workers:
            self._test_torch()

    def report(self) -> dict[str, Any]:
        gpus = {**self._gpus_of_others, **self._gpus}
        return build_report(self._checks, self._torch, gpus, self._workaround)

    def regroup(self, switches: Sequence[str]) -> str:
        """Get new workers ready to meet other nodes. Return what went wrong, if anything did."""
        self._pool.renew(as_settings(switches), network=True)
        ready = self._prepare(self.workers) == self.workers
        return "" if ready else self._checks[-1]["detail"]

    def _ask_new_process(self, name: str, device: str = "cpu", **fields: Any) -> CheckOutcome:
        worker = self._pool.add(device)
        [outcome] = self._pool.ask([worker], name, **fields)
        self._pool.stop([worker])
        return outcome

    def _check_framework(self, module: str, device: str, cpu_only: bool) -> None:
        self._announce(f"framework-{module}")
        outcome = self._ask_new_process("framework", device, module=module, cpu_only=cpu_only)
        self._gpus_of_others.update(outcome.facts.get("gpus", {}))
        self._record(f"framework-{module}", device, outcome)

    def _check_imports(self, modules: list[str], device: str) -> None:
        """They share a process until one fails, since most of them load torch."""
        worker = self._pool.add(device)
        for module in modules:
            self._announce(f"import-{module}")
            [outcome] = self._pool.ask([worker], "import", module=module)
            self._record(f"import-{module}", "cpu", outcome)
            if outcome.status != "pass":
                self._pool.stop([worker])
        self._pool.stop([worker])

    def _test_torch(self) -> None:
        tested = self.workers if self._gpus else self.workers[:1]
        for name in ("kernel-launch", *DEVICE_CHECKS):
            if not name.endswith(SDPA_VARIANTS[1:]):
                self._announce(name)
            if name == "sdpa-math":
                self._find_unused_backends(tested)
            self._run_on_each(tested, name)
        self._run_collectives()

    def _find_unused_backends(self, workers: list[Worker]) -> None:
        """Ask before the checks run, because a backend that crashes cannot be asked afterwards."""
        ready = self._prepare(workers)
        for worker, answer in zip(ready, self._pool.ask(ready, "unused-backends")):
            self._optional |= {
                (f"sdpa-{backend}{variant}", worker.device)
                for backend in answer.facts.get("unused", ())
                for variant in SDPA_VARIANTS
            }

    def _find_devices(self, expected: int, cpu: bool) -> list[Worker]:
        """Import torch. Return a worker for each GPU, two for the CPU, or none if it ends here."""
        self._announce("kernel-import")
        workers = [self._pool.add("cpu") for _ in range(1 if expected and not cpu else 2)]
        imports = self._pool.ask(workers, "kernel-import")
        imported = next((one for one in imports if one.status == "fail"), imports[0])
        self._record("kernel-import", "cpu", imported)
        usable = imported.status == "pass"
        if usable:
            self._torch = {**imported.facts, "cudnn": None, "nccl": None}
            usable = cpu or self._find_gpus(workers[0], expected)
        if self._torch and workers[0].process:
            self._torch.update(self._pool.ask(workers[:1], "libraries")[0].facts)
        if not usable:
            return []
        if self._gpus:
            self._pool.stop(workers[1:])
            workers[0].device = "cuda:0"
            workers[1:] = [self._pool.add(device) for device in list(self._gpus)[1:]]
        return workers

    def _find_gpus(self, worker: Worker, expected: int) -> bool:
        """Hold the GPUs that torch sees against those expected. Return whether to go on."""
        [outcome] = self._pool.ask([worker], "kernel-gpus")
        if outcome.status == "pass":
            self._gpus = outcome.facts["gpus"]
            seen = f"torch sees {counted(len(self._gpus), 'GPU')}"
            reason = f": {outcome.detail}" if outcome.detail else ""
            if len(self._gpus) < expected:
                outcome = CheckOutcome("fail", f"expected {expected}, but {seen}{reason}")
            else:
                outcome.status, outcome.detail = "pass" if self._gpus else "skip", seen + reason
        self._record("kernel-gpus", "cuda", outcome)
        return bool(self._gpus) or outcome.status != "fail"

    def _run_on_each(self, workers: list[Worker], name: str) -> None:
        launch = name == "kernel-launch"
        ready = self._prepare(workers, launch=not launch)
        outcomes = dict(zip(ready, self._pool.ask(ready, name)))
        for worker in workers:
            outcome = outcomes.get(worker, CheckOutcome("skip", _DEVICE_LOST))
            if (name, worker.device) in self._optional and (
                outcome.status == "fail" or outcome.output
            ):
                problem = outcome.output or outcome.detail
                outcome = CheckOutcome("warn", f"{_OFF_BY_DEFAULT}\n{problem}")
            self._record(name, worker.device, outcome)
            if launch and outcome.status != "pass":
                worker.lost = True

    def _run_collectives(self) -> None:
        device = ",".join(self._gpus) or "cpu"
        self._announce("allreduce")
        outcome = self._run_collective("allreduce")
        if outcome.status == "fail" and self._gpus:
            found, remark = find_workaround(self._passes_with)
            self._workaround = found or []
            outcome.detail += f"\n{remark}"
            self._renew(self._workaround)
        self.connects = outcome.status == "pass" or bool(self._workaround)
        self._record("allreduce", device, outcome)
        self._announce("broadcast")
        self._record(
            "broadcast", device, noting(self._run_collective("broadcast"), self._workaround)
        )

    def _passes_with(self, switches: Sequence[str]) -> bool:
        self._announce(f"allreduce again{with_switches(switches)}")
        self._renew(switches)
        return self._run_collective("allreduce").status == "pass"

    def _renew(self, switches: Sequence[str]) -> None:
        self._pool.renew(as_settings(switches), network=False)

    def _run_collective(self, name: str) -> CheckOutcome:
        workers = self.workers
        if len(workers) > 1 and has_mig(self._gpus):
            return CheckOutcome("skip", NO_MIG)
        if not self._group or not all(worker.process for worker in workers):
            self._group = Group(self._pool.new_path(), len(workers))
        if any(worker.lost for worker in workers) or self._prepare(workers) != workers:
            return CheckOutcome("skip", _DEVICE_LOST)
        outcomes = self._pool.ask(workers, name, self._group)
        outcome = merge_outcomes([(str(rank), one) for rank, one in enumerate(outcomes)], "rank ")
        if len(workers) == 1 and outcome.status == "pass":
            outcome.detail = _ONE_RANK
        return outcome

    def _prepare(self, workers: list[Worker], launch: bool = True) -> list[Worker]:
        """Get new and restarted workers ready to run a check, and return those that are."""
        for step in ("kernel-import", "kernel-launch") if launch else ("kernel-import",):
            behind = [worker for worker in workers if not worker.lost and step not in worker.passed]
            for worker, outcome in zip(behind, self._pool.ask(behind, step)):
                if outcome.status != "pass":
                    worker.lost = True
                    detail = f"`{step}` failed in a new process: {outcome.detail}"
                    self._record("kernel-restart", worker.device, CheckOutcome("fail", detail))
        return [worker for worker in workers if not worker.lost]

    def _record(self, name: str, device: str, outcome: CheckOutcome) -> None:
        self._checks.append(outcome.check(name, device))


def has_mig(gpus: Mapping[str, str]) -> bool:
    return any(" MIG " in gpu for gpu in gpus.values())


def _gpus_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES asks for no GPU. `NoDevFiles` is Slurm's way to say so."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return first.lower() in ("", "none", "nodevfiles") or first.startswith("-")
