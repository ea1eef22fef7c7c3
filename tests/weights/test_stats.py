import dataclasses
import logging
import math

import pytest
from memwarden import Stats

GB = 2**30


def test_every_field_starts_at_zero():
    assert set(dataclasses.astuple(Stats())) == {0}


def test_memory_is_counted_with_its_peak():
    stats = Stats()
    stats.mem_add(GB)
    stats.mem_add(GB // 2)
    stats.mem_rm(GB)
    stats.mem_add(GB // 4)
    assert (stats.current_memory_gb, stats.total_memory_gb, stats.max_memory_gb) == (0.75, 1.75, 1.5)


def test_a_timer_adds_up_even_when_the_body_raises(monkeypatch):
    stats = Stats()
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", iter([10.0, 11.5, 20.0, 22.0]).__next__)
        with stats.timer("map_time_sec"):
            pass
        with pytest.raises(KeyError), stats.timer("map_time_sec"):
            raise KeyError
    assert stats == Stats(map_time_sec=3.5)


@pytest.mark.parametrize("attr", ["load_time", "max_memory_gb", "mem_add", ""])
def test_a_timer_refuses_what_is_not_a_time_before_the_body_runs(attr):
    with pytest.raises(ValueError, match=f"load_time_sec.*got '{attr}'"), Stats().timer(attr):
        pytest.fail("the body ran")


@pytest.mark.parametrize(
    ("value", "error"),
    [(math.nan, ValueError), (math.inf, ValueError), (-1, ValueError), ("1", TypeError), (None, TypeError)],
)
def test_bad_amounts_are_refused_by_name(value, error):
    stats = Stats()
    for method in (stats.mem_add, stats.mem_rm):
        with pytest.raises(error, match="nbytes"):
            method(value)
    assert stats == Stats()
    for field in dataclasses.fields(Stats):
        with pytest.raises(error, match=field.name):
            Stats(**{field.name: value})


def test_log_lines(caplog):
    stats = Stats(1.234, 0.1, 2.0, 0.0, 13.0, 1.5)
    with caplog.at_level(logging.INFO, "memwarden"):
        stats.log_time_info("HF")
        stats.log_mem_usage()
        assert caplog.messages == [
            "Time usage: HF loading: 1.234 sec; Pre-quantization mapping: 0.100 sec; Quantization: 2.000 sec",
            "RAM usage: Peak RAM: 1.500 GB. Total bytes loaded from disk: 13.000 GB",
        ]
        stats.measured_memory_gb = 1.6
        stats.log_mem_usage()
    assert "grew by 1.600 GB" in caplog.messages[-1]
    assert {(record.name, record.levelname) for record in caplog.records} == {("memwarden", "INFO")}
