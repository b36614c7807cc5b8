"""A judge's rubric, which may use an example's keys, as in `{{ context }}`."""

import re

from slmgate.errors import ConfigError
from slmgate.records import Example, as_text
from slmgate.scorers.text import input_text
from slmgate.settings import Place, suggest

# Other double braces, such as those of a JSON sample, are plain text.
_USES_A_KEY = re.compile(r"\{\{-?\s*[^\W\d]|\{%-?\s*if ")


class Rubric:
    """`keys` are the names that the text uses. A text that uses none is no template."""

    def __init__(self, text: str, place: Place) -> None:
        self.text = text
        self.keys: list[str] = []
        if _USES_A_KEY.search(text):
            import jinja2.meta
            import jinja2.sandbox

            environment = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
            try:
                self.keys = sorted(jinja2.meta.find_undeclared_variables(environment.parse(text)))
                self._template = environment.from_string(text)
            except jinja2.TemplateSyntaxError as error:
                raise ConfigError(f"{place}: not a valid template: {error.message}") from None

    @property
    def extra_keys(self) -> list[str]:
        """The keys that a labelling sheet needs as columns of their own."""
        return [key for key in self.keys if key not in ("input", "expected")]

    def filled(self, example: Example) -> str:
        """The rubric for one example. Raises ValueError if the example lacks a key."""
        if not self.keys:
            return self.text
        import jinja2

        expected = "" if example.expected is None else example.expected
        known = {**example.extra, "input": input_text(example), "expected": expected}
        if lacking := [key for key in self.keys if key not in known]:
            raise ValueError(f"the rubric uses `{lacking[0]}`, which the example lacks. {suggest(lacking[0], known)}")
        try:
            # As text, so that the judge reads the same here as on a sheet that was saved as CSV.
            return self._template.render({key: as_text(known[key]) for key in self.keys})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"the rubric fails on it: {error}") from None
