"""A small variant of the benchmark's crowd, in which every third client hangs up."""

from benchmarks.endpoint.hang_ups import storm


def test_clients_that_hang_up_leave_nothing_behind_and_the_others_get_whole_answers(home, server):
    after = storm(server.url, 12, 3, 60, model="smol", temperature=0)
    assert (after.whole, after.stayed, after.runs, after.pages) == (8, 8, 0, 0)
    assert after.in_prefill
