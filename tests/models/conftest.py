from contextlib import ExitStack, closing

import pytest

from slmgate.config.spec import ModelSpec
from slmgate.runs.sources import open_backend
from slmgate.settings import Place


@pytest.fixture(scope="module")
def backend():
    """Opens a backend by name, and closes it after the file's tests."""
    with ExitStack() as cleanup:

        def open_one(name, source, **options):
            spec = ModelSpec(source=str(source), backend=name, options=options)
            return cleanup.enter_context(closing(open_backend(spec, Place())))

        yield open_one
