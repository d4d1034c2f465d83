import threading
import time

from scoreline.db import leases


def test_leaving_the_block_waits_for_a_renewal_in_flight():
    def renew_slowly():
        started.set()
        time.sleep(0.2)
        events.append("renewed")

    started, events = threading.Event(), []
    with leases.auto_renew_lease(renew_slowly):
        assert started.wait(leases.LEASE_SECONDS)
    events.append("released")
    assert events == ["renewed", "released"]
