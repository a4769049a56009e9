"""A cable is pulled: unlike a death, it closes no connection, and packets simply vanish."""

import signal

import pytest

from support import isolation

# From the block that is reserved for examples. They exist only inside the test's namespaces.
NEAR, FAR = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def far(fleet):
    """A host at the other end of a cable. Whatever is not sent there runs on the near one."""
    with isolation.host() as near, isolation.host(near) as far:
        for host, address in ((near, NEAR), (far, FAR)):
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
        fleet.launcher = near.launcher
        yield far


def cut_off_with_a_lease(fleet, far):
    """Leaves the job paused after step 1, with a lease of step 2 on the far worker."""
    fleet.serve(listen=f"{NEAR}:7070")
    fleet.gather("far", direct=True, launcher=far.launcher)
    fleet.wait_until(lambda: fleet.micro_batches() == {"far": 8})
    fleet.await_idle("far")
    far.ip("link set cable down")
    fleet.run_to(1)
    fleet.wait_until(lambda: fleet.states() == {"far": "computing"})
    fleet.pause()


def test_a_partition_leaves_the_bytes_and_losses_of_an_undisturbed_run(fleet, far, undisturbed):
    cut_off_with_a_lease(fleet, far)

    near = fleet.start_worker("near", direct=True)
    fleet.wait_until(lambda: fleet.micro_batches().get("near") == 8)
    near.send_signal(signal.SIGTERM)
    near.finish()
    fleet.run_to(2)
    far.ip("link set cable up")

    assert fleet.finish() == undisturbed
    fleet.workers["far"].finish()


def test_a_worker_finds_a_server_that_restarted_during_a_partition(fleet, far, undisturbed):
    cut_off_with_a_lease(fleet, far)
    fleet.control("save")

    fleet.server.kill()
    fleet.serve(listen=f"{NEAR}:7070")
    far.ip("link set cable up")

    assert fleet.finish() == undisturbed
    assert fleet.workers["far"].finish().stderr.count("joined") == 2
