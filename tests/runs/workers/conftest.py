from contextlib import closing

import pytest
from support.cluster import DaskCluster


@pytest.fixture
def dask(tmp_path_factory):
    """A scheduler with no workers yet."""
    pytest.importorskip("distributed", reason="the dask extra is not installed")
    with closing(DaskCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster
