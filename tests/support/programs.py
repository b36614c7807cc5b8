import shutil

import pytest


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")
