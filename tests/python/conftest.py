import pytest


@pytest.fixture
def rows(project):
    """200 questions in two languages, each of which expects its input in capitals."""
    return [
        {"id": f"e{i}", "input": f"word {i}", "expected": f"WORD {i}", "slices": ["lang:de" if i % 2 else "lang:en"]}
        for i in range(200)
    ]
