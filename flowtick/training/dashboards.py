"""A run's metrics in TensorBoard or wandb. Each is imported only when it is asked for."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence

from flowtick.errors import invalid, quote
from flowtick.training import ranks
from flowtick.training.run_folder import RunFolder

# Of an iteration and its metrics.
Report = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def _tensorboard(run: RunFolder) -> Iterator[Report]:
    from torch.utils.tensorboard import SummaryWriter

    def report(iteration: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, iteration)

    # It hides what a killed run reported after its last checkpoint.
    with SummaryWriter(run.path / "tensorboard", purge_step=run.iteration + 1 if run.iteration else 0) as writer:
        yield report


@contextlib.contextmanager
def _wandb(run: RunFolder) -> Iterator[Report]:
    import wandb

    with wandb.init(id=run.name, resume="allow", dir=run.path, config=run.log["settings"]) as own:
        # wandb's own step cannot go back to a checkpoint.
        own.define_metric("*", step_metric="iteration")
        yield lambda iteration, metrics: own.log({"iteration": iteration, **metrics})


DASHBOARDS = {"tensorboard": _tensorboard, "wandb": _wandb}


@contextlib.contextmanager
def reporting(run: RunFolder, dashboards: Sequence[str]) -> Iterator[Report]:
    """A function that sends metrics to each of the dashboards, on rank 0."""
    for name in dashboards:
        if name not in DASHBOARDS:
            raise invalid("report_to", f"must be {' or '.join(DASHBOARDS)}, not {quote(name)}")
        if importlib.util.find_spec(name) is None:
            raise invalid("report_to", f"{name} is not installed; run `pip install {name}`")
    with contextlib.ExitStack() as opened:
        reports = [opened.enter_context(DASHBOARDS[name](run)) for name in dashboards if ranks.rank() == 0]

        def report_to_all(iteration: int, metrics: Mapping[str, float]) -> None:
            for report in reports:
                report(iteration, metrics)

        yield report_to_all
