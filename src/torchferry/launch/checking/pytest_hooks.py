"""The pytest plugin that `check` loads: a failed test is a finding, and an xfail catches its error."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import evaluate_xfail_marks

from torchferry._patch.session import SESSION
from torchferry.findings import enclosure
from torchferry.findings.sites import Site
from torchferry.launch import job as jobs
from torchferry.launch.reporting import crashes


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    enclosure.expectations.append(expects := functools.partial(_is_expected, item))
    yield
    enclosure.expectations.remove(expects)


def _is_expected(item: pytest.Item, kind: type[BaseException]) -> bool:
    xfail = None if item.config.getoption("runxfail", False) else evaluate_xfail_marks(item)
    if xfail is None:
        return False
    kinds: Any = xfail.raises or Exception
    return issubclass(kind, kinds) if isinstance(kinds, type | tuple) else kinds.matches(kind.__new__(kind))


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed:
        error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)
        definition = Site(str(item.path), (item.location[1] or 0) + 1)
        crashes.record_failed_test(error, SESSION.log, definition)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    is_a_worker = hasattr(session.config, "workerinput")
    if exitstatus == pytest.ExitCode.TESTS_FAILED and not (session.shouldstop or session.shouldfail or is_a_worker):
        for job in jobs.inherited():
            job.journal.append(f"pytest-{os.getpid()}", [{"tests_ended": True}])
