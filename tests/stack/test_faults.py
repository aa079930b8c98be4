"""The short form of `python -m benchmarks.faults`."""

import pytest

from benchmarks import faults


@pytest.mark.slow
def test_kills_freezes_damage_cancels_and_updates_change_no_bit():
    report = faults.run(requests=40, faults=4, seed=1, pause=6)
    print(report)
    assert report.problems == []
    assert report.counts["compared"] >= 30 and report.counts["restarted"] and report.counts["adapter updates"]
    assert all(report.counts[name] for name in ("full disks", "abandoned sleeps", "damaged files", "large"))
