"""A hundred kills of the receiver and the relay, at random moments under load."""

import pytest
from support.smtp_faults import survive_kills


@pytest.mark.timeout(600)
@pytest.mark.parametrize("routed", [False, True], ids=["one hop", "routes"])
def test_every_acknowledged_message_is_delivered_after_a_hundred_kills(tmp_path, routed):
    acknowledged, arrived = survive_kills(tmp_path / "spool", kills=100, seed=2, routed=routed)
    twice = sum(count > 1 for count in arrived.values())
    print(f"{len(acknowledged)} acknowledged, {len(arrived)} delivered, {twice} more than once")
    assert len(acknowledged) > 100
    assert acknowledged <= set(arrived)
    assert twice < len(arrived) / 10
