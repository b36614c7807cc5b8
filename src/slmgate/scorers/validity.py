"""Whether an answer is JSON that the user's program would accept."""

from collections.abc import Hashable, Iterable
from typing import Any

from slmgate.errors import ConfigError
from slmgate.records import Example, Score, digest
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings
from slmgate.scorers.json_text import Found, NoJsonError, find_json

JSON_VALID = "json_valid"
SCHEMA_VALID = "schema_valid"


class Schema:
    """A JSON Schema that never fetches what it refers to."""

    def __init__(self, schema: dict[str, Any]) -> None:
        import jsonschema_rs

        try:
            self._validator = jsonschema_rs.validator_for(schema, retriever=_refuse)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(f"not a usable JSON Schema: {str(error).splitlines()[0]}") from None

    def fault(self, value: Any) -> str | None:
        try:
            self._validator.validate(value)
        except ValueError as error:
            path = ".".join(map(str, getattr(error, "instance_path", ())))
            return ": ".join(filter(None, [path, str(error).splitlines()[0][-200:]]))
        return None


def _refuse(uri: str) -> Any:
    raise ValueError("a $ref is never fetched; copy its target under $defs")


class Validity(Scorer):
    """Gives `json_valid` and `schema_valid`. A task with a schema gets it unless a scorer of its own extends it."""

    version = 2

    def __init__(self, settings: ScorerSettings, context: Context) -> None:
        super().__init__(settings, context)
        try:
            self._schema = None if context.schema is None else Schema(context.schema)
        except ValueError as error:
            raise ConfigError(f"{context.place}: the task's schema is {error}.") from None
        self._validities = (JSON_VALID, SCHEMA_VALID) if self._schema else (JSON_VALID,)

    def details(self, example: Example) -> Iterable[str]:
        return self._validities

    def manifest(self) -> dict[str, Any]:
        schema = self._schema and digest(self.context.schema)
        return {**super().manifest(), "schema_sha256": schema, "allow_wrapping": self.context.allow_wrapping}

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        try:
            found = find_json(answer.text)
        except NoJsonError:
            return None
        return self._canonical_value(found.value), self._validity(found).failure

    def score(self, example: Example, answer: Answer) -> Score:
        try:
            found = find_json(answer.text)
        except NoJsonError as error:
            return Score(0.0, None, str(error), error.failure, dict.fromkeys(self.details(example), 0.0))
        return self._graded(example, self._validity(found))

    def _canonical_value(self, value: Any) -> Hashable:
        """What `_graded` takes from the JSON."""
        return None

    def _validity(self, found: Found) -> Score:
        details = dict.fromkeys(self._validities, 1.0)
        reason = failure = None
        if not found.bare and not (self.context.allow_wrapping and found.alone):
            details = dict.fromkeys(self._validities, 0.0)
            reason, failure = "there is other text around the JSON", "wrapped JSON"
        elif self._schema and (fault := self._schema.fault(found.value)):
            details[SCHEMA_VALID] = 0.0
            reason, failure = f"against the schema, {fault}", "schema violation"
        return Score(float(not failure), found.value, reason, failure, details)

    def _graded(self, example: Example, validity: Score) -> Score:
        """The score of an answer whose JSON could be read."""
        return validity
