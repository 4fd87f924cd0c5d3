from contextlib import closing

from harness import numbered

from protocol.messages import AddExperience, ServerStatus, Status
from protocol.tables import Chunks
from protocol.transport.channel import Channel


def test_a_writer_that_sends_no_report_is_listed_as_an_outside_actor(serve):
    served = serve()
    with closing(Channel(served.link())) as channel:
        channel.call(AddExperience("t"), Chunks(numbered(0, 3)).arrays())
        (report,) = channel.call(Status()).body(ServerStatus).reports
    assert (report.role, report.outside, report.host) == ("actor", True, "127.0.0.1")
