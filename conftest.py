"""Where escnn is not installed, as on Python 3.13, the tests and doctests that need it are skipped."""

from importlib.util import find_spec

import pytest

HAS_ESCNN = find_spec("escnn") is not None
REASON = "Skipped: needs escnn, which is not installed"


def pytest_report_header():
    return [] if HAS_ESCNN else ["escnn is not installed: the tests that need it are skipped"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The failed import is looked for in the output too, since a command reports it and returns a status."""
    report = yield
    if report.failed and not HAS_ESCNN:
        evidence = report.longreprtext + report.capstdout + report.capstderr
        if "No module named 'escnn'" in evidence:
            report.outcome, report.longrepr = "skipped", (__file__, 1, REASON)
    return report
