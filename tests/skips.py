"""In CI a skip is a failure, unless the machine's hardware explains it."""

import os

import pytest

NO_GPU = "needs a GPU"


def in_ci():
    return os.environ.get("CI") == "true"


def _judged(report):
    if in_ci() and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason != NO_GPU:
            report.outcome, report.longrepr = "failed", f"CI allows no skip for this reason: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))
