"""What a Kafka commit's metadata tells the next owner of a partition."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeflow.stages.kafka.progress import Commit, Progress


@given(
    st.lists(st.tuples(st.integers(0, 60), st.sets(st.integers(0, 60))), max_size=4),
    st.sampled_from([0, 60, 4096]),
)
def test_owners_in_turn_pass_over_only_what_was_finished(owners, limit):
    offsets, finished, offset, metadata = [n for n in range(60) if n % 7], set(), 0, ""
    for fetches, slow in [*owners, (60, set())]:
        progress = Progress.resumed(Commit.read(offset, metadata))
        dealt = {n for n in [n for n in offsets if n >= offset][:fetches] if progress.is_new(n)}
        assert limit < 4096 or not dealt & finished
        finished |= dealt - slow
        commit = progress.commit(dealt & slow)
        offset, metadata = commit.offset, commit.metadata(limit)
        assert len(metadata) <= limit
    assert finished == set(offsets)


def test_released_metadata_is_read_and_any_other_says_nothing():
    commit = Commit(5, [(6, 1700), (1701, 3000)], {5: 2})
    assert Commit.read(5, "pipeflow/1 eJyLNtWJNtQxNLM00QFSRpaWsTrR0QY6RrGxsQBWlQaL") == commit
    for offset, other in (0, commit.metadata(4096)), (5, "theirs"), (5, "pipeflow/1 ?"), (5, None):
        assert Commit.read(offset, other) == Commit(offset, [], {})


@pytest.mark.parametrize("is_left", [False, True])
def test_only_owners_that_die_at_one_offset_make_its_record_a_suspect_and_then_fatal(is_left):
    commit, found = Commit(7, [], {}), []
    for _ in range(6):
        progress = Progress.resumed(Commit.read(7, commit.metadata(4096)))
        progress.begin(7)
        found.append(progress.is_suspect(7) + progress.is_fatal(7))
        progress.is_new(7)
        progress.alone, progress.is_left = 7 if progress.is_suspect(7) else None, is_left
        commit = progress.commit([7])
    assert found == ([0] * 6 if is_left else [0, 0, 0, 1, 1, 2])
    progress.at_end = True
    assert progress.commit([]) == Commit(8, [], {})
