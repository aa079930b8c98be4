"""The short form of `python -m benchmarks.faults`."""

import pytest

from benchmarks import faults


@pytest.mark.slow
def test_kills_freezes_damage_cancels_updates_and_a_changed_checkpoint_change_no_bit():
    report = faults.run("images", requests=60, faults=4, seed=1, pause=6)
    print(report)
    assert report.problems == []
    assert report.counts["compared"] >= 30 and report.counts["restarted"] and report.counts["adapter updates"]
    troubles = ("full disks", "abandoned sleeps", "abandoned uploads", "damaged files", "changed checkpoints")
    troubles += ("forks", "suspends", "paused callers", "requeues")
    assert all(report.counts[name] for name in (*troubles, "large", "photo", "mask", "unread"))


@pytest.mark.slow
def test_clips_stay_exact_and_within_the_budget_when_a_denoiser_is_killed():
    report = faults.run("clips", requests=30, faults=1, seed=1, pause=6)
    print(report)
    assert report.problems == [] and report.counts["compared"] >= 20
