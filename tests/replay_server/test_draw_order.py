"""After a restart, the ranks of a group are served by the numbers of their draws, whichever connects first."""

import pytest
from shards import Shards

from protocol.messages import Sample, Share
from protocol.tables import TableSpec


@pytest.fixture
def queue(tmp_path):
    table = Shards(tmp_path, TableSpec(capacity=100, order="queue"), 1)
    yield table
    table.close()


def ask(channel, rank, draws):
    return {draw: channel.send(Sample("t", 1, share=Share("g", draw, rank, 2))) for draw in draws}


def items(channel, tickets):
    channel.poll()
    return {draw: int(one.result().arrays["data/n"][0]) for draw, one in tickets.items() if one.answered()}


@pytest.mark.parametrize("stored", [4, 8], ids=["items for two draws", "items for all"])
def test_the_rank_that_is_behind_gets_the_oldest_items_although_it_asks_last(queue, stored):
    queue.add(range(stored))
    ahead, behind = queue.connect(), queue.connect()
    later = ask(ahead, 0, [7, 8])
    earlier = ask(behind, 1, [5, 6, 7])
    assert items(behind, earlier) == ({5: 1, 6: 3, 7: 5} if stored == 8 else {5: 1, 6: 3})
    assert items(ahead, later) == ({7: 4, 8: 6} if stored == 8 else {})


def test_a_group_that_begins_waits_for_no_rank(queue):
    queue.add(range(4))
    assert items(queue.channel, ask(queue.channel, 0, [1, 2])) == {1: 0, 2: 2}


def test_a_rank_that_never_comes_holds_the_others_up_only_for_a_while(queue, monkeypatch):
    monkeypatch.setattr("replay_server.draw_order.GATHER_SECONDS", -1)
    queue.add(range(4))
    tickets = ask(queue.channel, 0, [7, 8])
    assert items(queue.channel, tickets) == {}
    queue.step()
    assert items(queue.channel, tickets) == {7: 0, 8: 2}
