"""The short form of `python -m benchmarks.faults`."""

from benchmarks import faults


def test_kills_freezes_cancels_and_updates_change_no_bit():
    report = faults.run(requests=40, faults=3, seed=1)
    assert report.problems == []
    assert report.counts["compared"] >= 30 and report.counts["restarted"] and report.counts["adapter updates"]
