"""These tests run the CUDA trainer on simulated GPUs."""

import contextlib

import pytest

from tests.e2e.conftest import llama, network, rows_spec, scripts, text_spec  # noqa: F401
from tests.gpu.machines import Simulated


@pytest.fixture(scope="session")
def three_h100s(tmp_path_factory):
    with contextlib.closing(Simulated(tmp_path_factory.mktemp("h100s"), ["h100"] * 3)) as service:
        yield service.up()


@pytest.fixture
def gpus(three_h100s):
    """A service that tests share. A restart would hide a fault, so each test ends by looking."""
    yield three_h100s
    three_h100s.assert_no_faults()


@pytest.fixture
def simulated(tmp_path):
    """Makes services of the test's own, with nothing running in them yet."""
    with contextlib.ExitStack() as stack:

        def make(*cards, **settings):
            service = Simulated(tmp_path / "-".join(cards), cards, **settings)
            stack.callback(service.assert_no_faults)
            return stack.enter_context(contextlib.closing(service))

        yield make


@pytest.fixture
def gpu_spec(rows_spec):  # noqa: F811
    """As rows_spec, on GPUs, and with no restart that the test has not asked for."""

    def make(folder, rows, ranks=1, **changes):
        changes["resources"] = {"ranks": ranks, "device": "cuda"} | changes.get("resources", {})
        return rows_spec(folder, rows, **{"recovery": {"max_restarts": 0}} | changes)

    return make
