import pytest
import yaml


@pytest.fixture
def team(project, jsonl):
    """A project of 240 examples, half German, with recorded models. `team.write` replaces sections of its config."""

    class Team:
        examples = [
            {
                "id": f"e{n}",
                "input": f"question {n}",
                "expected": "yes",
                "slices": ["lang:de" if n < 120 else "lang:en"],
            }
            for n in range(240)
        ]

        def record(self, name, wrong=(), **more):
            rows = [{"id": e["id"], "output": "yes"} for e in self.examples]
            jsonl(
                f"{name}.jsonl", [{**row, "output": "no", **more} if n in wrong else row for n, row in enumerate(rows)]
            )

        def write(self, **sections):
            jsonl("data.jsonl", self.examples)
            self.config = {**self.config, **sections}
            (project / "slmgate.yaml").write_text(yaml.safe_dump(self.config))

        config = {
            "models": {name: {"source": f"{name}.jsonl"} for name in ("prod", "good", "bad")},
            "tasks": {"t": {"data": "data.jsonl"}},
            "gate": {"baseline": "prod"},
        }

    team = Team()
    team.record("prod", [239])
    team.record("good")
    team.record("bad", range(60))
    team.write()
    return team
