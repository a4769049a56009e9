"""A real worker, and a mock of a server that takes jobs."""

import copy
import queue
import threading
import time

import pytest

from support.client import Client, Worker, pb
from support.fleet import ONE_THREAD
from support.mock_server import Recording, Replay, serving
from support.program import Nibble

OTHER_JOB = 2  # the ids of real jobs are odd
REPORT_INTERVAL_S = 0.25


@pytest.fixture(scope="module")
def recording(tmp_path_factory, small_job):
    with Nibble(tmp_path_factory.mktemp("recording")) as nibble:
        server = nibble.serve(**small_job)
        with Client(server.output.join_file) as client:
            return Recording.of(Worker(client, "recorder"))


class ManyJobs(Replay):
    def __init__(self, recording):
        super().__init__(recording)
        self.news = queue.Queue()
        self.peers = {}

    def Join(self, request, context):
        context.add_callback(lambda: self.news.put(None))
        welcome = copy.deepcopy(self._recording.welcome)
        welcome.ClearField("job")
        yield pb.JobEvent(welcome=welcome)
        yield from iter(self.news.get, None)

    def GetJob(self, request, context):
        job = copy.deepcopy(self._recording.welcome.job)
        job.id = request.job_id
        return job

    def Lease(self, request, context):
        self.peers["Lease"] = context.peer()
        return super().Lease(request, context)

    def GetAdapter(self, request, context):
        self.peers["GetAdapter"] = context.peer()
        return super().GetAdapter(request, context)

    def Contribute(self, parts, context):
        self.peers["Contribute"] = context.peer()
        return super().Contribute(parts, context)


def start_worker(nibble, address):
    return nibble.start("worker", server=address, insecure=True, **ONE_THREAD)


def test_no_call_shares_a_connection_with_a_transfer_in_either_direction(nibble, recording):
    server = ManyJobs(recording)

    with serving(server) as address:
        start_worker(nibble, address).wait_until(lambda: server.contribution)

    assert len(set(server.peers.values())) == 3


def test_a_job_that_the_worker_cannot_hold_is_declined_and_the_next_is_done(nibble, recording):
    class OneBadJob(ManyJobs):
        declined = None

        def Lease(self, request, context):
            lease = copy.deepcopy(super().Lease(request, context))
            if not self.declined:
                lease.step.job_id = OTHER_JOB
            return lease

        def GetJob(self, request, context):
            job = super().GetJob(request, context)
            if job.id == OTHER_JOB:
                job.ClearField("lora")
            return job

        def GiveUp(self, request, context):
            self.declined = request
            return pb.Empty()

    server = OneBadJob(recording)

    with serving(server) as address:
        start_worker(nibble, address).wait_until(lambda: server.contribution)

    assert server.declined.job_id == OTHER_JOB
    assert server.contribution[0].header.job_id == recording.lease.step.job_id


def test_fetching_ahead_is_no_progress_of_a_lease_that_stands_still(nibble, recording):
    class Stuck(ManyJobs):
        released = threading.Event()
        reported_at = None
        fetch_count = 0

        def ExtendLease(self, request, context):
            self.released.wait()
            return pb.LeaseReply()

        def ReportProgress(self, report, context):
            if report.lease_id:
                self.reported_at = time.monotonic()
            return pb.Empty()

        def GetAdapter(self, request, context):
            self.fetch_count += 1
            return super().GetAdapter(request, context)

    server = Stuck(recording)

    def foretell_until_silent():
        """The adapter is always the same, so each time under another job."""
        turn = pb.NextTurn(job_id=2 * server.fetch_count)
        turn.adapter_hash = recording.lease.step.adapter_hash
        server.news.put(pb.JobEvent(next_turn=turn))
        return (
            server.fetch_count > 9 and time.monotonic() - server.reported_at > 3 * REPORT_INTERVAL_S
        )

    with serving(server) as address:
        try:
            worker = start_worker(nibble, address)
            worker.wait_until(lambda: server.reported_at)
            worker.wait_until(foretell_until_silent, limit_s=30)
        finally:
            server.released.set()
