import pytest


@pytest.fixture
def traffic(jsonl):
    """Writes a log whose right answer is always `yes`, and models that are wrong where a function of the row says."""

    class Traffic:
        def write(self, rows=900, **columns):
            self.rows = rows
            logged = (
                {"id": f"r{n}", "input": f"question {n}"} | {k: f(n) for k, f in columns.items()} for n in range(rows)
            )
            return jsonl("traffic.jsonl", list(logged))

        def model(self, name, wrong=lambda n: False, answer=None):
            answer = answer or (lambda n: "no" if wrong(n) else "yes")
            return jsonl(f"{name}.jsonl", [{"id": f"r{n}", "output": answer(n)} for n in range(self.rows)])

    written = Traffic()
    written.write()
    written.model("old", lambda n: n % 20 == 0)
    written.model("equal", lambda n: n % 20 == 1)
    written.model("worse", lambda n: n % 4 == 1)
    return written


@pytest.fixture
def run(project):
    import slmgate

    def shadow(model, baseline="old.jsonl", **options):
        policy = {"max_drop": 0.05} | options.pop("policy", {})
        return slmgate.shadow(f"{model}.jsonl", baseline, policy=policy, **{"traffic": "traffic.jsonl"} | options)

    return shadow


@pytest.fixture
def finish(run, jsonl):
    """Labels whatever is asked until nothing is, and returns the decision and the ids that were asked."""

    def loop(model, gold=lambda id: "yes", **options):
        asked, decision = [], run(model, **options)
        while decision.shadow.next:
            assert len(decision.shadow.next) <= 20 and not set(decision.shadow.next) & set(asked)
            asked += decision.shadow.next
            jsonl("gold.jsonl", [{"id": id, "expected": gold(id)} for id in decision.shadow.next])
            decision = run(model, labels="gold.jsonl", **options)
        return decision, asked

    return loop
