from contextlib import ExitStack, closing
from importlib.util import find_spec

import pytest

from slmgate.config.spec import ModelSpec
from slmgate.runs.sources import open_backend
from slmgate.settings import Place

# `make quick` does not install torch, which these modules import.
if not find_spec("torch"):
    collect_ignore = [
        "test_architectures.py",
        "test_borrowed.py",
        "test_likelihoods.py",
        "test_own_answers.py",
        "test_variants.py",
    ]


@pytest.fixture(scope="module")
def backend():
    """Opens a backend by name, and closes it after the file's tests."""
    with ExitStack() as cleanup:

        def open_one(name, source, **options):
            spec = ModelSpec(source=str(source), backend=name, options=options)
            return cleanup.enter_context(closing(open_backend(spec, Place())))

        yield open_one


@pytest.fixture
def torch_settings():
    """A backend's loader is written for a worker, and changes these for its whole process."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        yield
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(True)
