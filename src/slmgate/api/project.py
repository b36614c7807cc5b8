"""`Project`: the same options for several calls."""

from collections.abc import Mapping
from typing import Any, Unpack

from slmgate.api.gate import gate
from slmgate.api.plan import plan
from slmgate.api.run import run
from slmgate.results.decision import Decision
from slmgate.results.plan import Plan
from slmgate.results.runs import RunReport
from slmgate.runs.given import amended, resolve
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.tasks import find_suite


class Project:
    """A config, a store and the work to run, from files or from Python values, for several calls.

    The config is read and rows are copied once, when the project is made. Each call looks at the models and the data
    files again, and unloads the models when it ends. So a model may change between calls, and nothing needs closing.

    Args:
        options: The options as one mapping.
        keywords: The options by name. See `RunOptions`. Each call may override them.

    Example:
        >>> project = slmgate.Project(data=rows, policy={"critical": ["lang:de"]})
        >>> project.run(old, new)
        <RunReport old on data=1.000, new on data=0.750>
        >>> project.gate(new, old).passed
        False
    """

    def __init__(self, options: RunOptions | None = None, /, **keywords: Unpack[RunOptions]) -> None:
        self.config, self.options = resolve({**(options or {}), **keywords})
        find_suite(self.config, self.options)

    def gate(self, model: ModelLike, baseline: ModelLike | None = None, **arguments: Any) -> Decision:
        """Decides whether `model` may replace `baseline`. It takes the `arguments` of `slmgate.gate`."""
        return gate(model, baseline, **self._with(arguments))

    def run(self, *models: ModelLike, **arguments: Any) -> RunReport:
        """Runs and ranks `models`. It takes the `arguments` of `slmgate.run`."""
        return run(*models, **self._with(arguments))

    def plan(self, **arguments: Any) -> Plan:
        """Reports which drops the work can detect. It takes the `arguments` of `slmgate.plan`."""
        return plan(**self._with(arguments))

    def _with(self, arguments: Mapping[str, Any]) -> Any:
        return amended(self.config, self.options, arguments)

    def __repr__(self) -> str:
        return f"<Project in {self.config.root}>"
