import relit
from tests.contract import work


def hold(batch_size):
    """The second rank is the tighter."""
    return len(bytes(batch_size << (10 + work.rank())))


def test_the_finder_reads_every_ranks_memory(site):
    with relit.fn(hold).to(site.compute(memory_limit="128Mi").distribute("spmd", workers=2)) as remote:
        found = relit.find_batch_size(remote, headroom=0)
        assert 0.9 * 65536 < found.batch_size < 65536
        assert len(found.probes) <= 9
        assert {probe.fault.rank for probe in found.probes if not probe.fits} == {1}
        assert [probe.tightest.rank for probe in found.probes if probe.batch_size == found.batch_size] == [1]
