import os

import joblib
import pytest

from rtacoustic.errors import InputError
from rtacoustic.training.feature_pool import map_in_processes


@pytest.fixture(autouse=True)
def _unlimited_cpu_count(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")


def test_large_job_runs_in_workers_and_preserves_order():
    results = list(
        map_in_processes(lambda item: (item**2, os.getpid()), iter(range(100)), 100, 10_000)
    )
    assert [square for square, _ in results] == [item**2 for item in range(100)]
    assert (results[0][1] != os.getpid()) == (joblib.cpu_count() > 1)


def test_worker_exception_propagates_to_caller():
    def raise_input_error(item):
        raise InputError(f"cannot read {item}")

    with pytest.raises(InputError, match=r"^cannot read a\.wav$"):
        list(map_in_processes(raise_input_error, ["a.wav"], 1, 10_000))
