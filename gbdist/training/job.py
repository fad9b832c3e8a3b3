"""What a fit is asked to do: everything that is the same on all ranks."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gbdist.data.table import Categorical
from gbdist.model.model import Model, Task
from gbdist.training.params import Parameters
from gbdist.training.progress import Callback

# These only say how a fit runs, so ranks and checkpoints may differ in them.
INCIDENTAL = frozenset(
    [
        *("device", "n_workers", "launcher", "n_jobs", "timeout"),
        *("checkpoint_dir", "checkpoint_every", "max_restarts"),
        *("callbacks", "verbose"),
    ]
)


@dataclass(frozen=True, eq=False)
class Job:
    task: Task
    parameters: Parameters  # Without what depends on the data: classes and constraints.
    settings: dict[str, Any] = field(default_factory=dict)  # The estimator's, as plain data.
    categorical_features: Categorical = "from_dtype"
    monotone_constraints: dict[str | int, int] | tuple[int, ...] | None = None
    interaction_constraints: tuple[tuple[str | int, ...], ...] | None = None
    class_weight: Literal["balanced"] | dict[Any, float] | None = None
    validation_fraction: float | None = None
    previous: Model | None = None  # For a warm start.
    callbacks: tuple[Callback, ...] = ()
    verbose: bool | None = False  # None shows the bar on a terminal, once the fit proves long.

    @property
    def decisive(self) -> dict[str, Any]:
        """The settings that decide the model."""
        return {name: value for name, value in self.settings.items() if name not in INCIDENTAL}
