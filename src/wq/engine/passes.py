"""A block's forward pass as a coroutine, so that each stage is solved before the next one's input is computed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from wq.engine.stages import Stage, watching
from wq.source.experts import rerouted

Routes = dict[str, tuple[Tensor, Tensor]]


class StageInput(NamedTuple):
    x: Tensor
    residual: Tensor | None

    def residual_gap(self, other: StageInput) -> Tensor | None:
        return None if self.residual is None or other.residual is None else self.residual - other.residual


class Pass(greenlet):
    """One batch on its way through one block. It pauses inside the model's own code, so nothing is run twice."""

    def __init__(self, run: Callable[[], object], routes: Routes) -> None:
        super().__init__(run)
        self.routes = routes
        self.residuals: dict[str | None, Tensor] = {}
        self.awaited: Stage | None = None

    def run_until(self, stage: Stage | None) -> StageInput | None:
        """None as the stage runs to the end; None as the result means that the stage was not reached."""
        self.awaited = stage
        x: Any = None if self.dead else self.switch()
        if self.dead or stage is None:
            self.residuals.clear()
            return None
        return StageInput(x, self.residuals.get(stage.residual))

    def abandon(self) -> None:
        self.throw()
        self.residuals.clear()


def side_by_side(runs: Sequence[Callable[[], object]]) -> list[Pass]:
    """One batch in several models. All send tokens to the experts that the first chose, so that they stay paired."""
    routes: Routes = {}
    return [Pass(run, routes) for run in runs]


@contextmanager
def pausable(block: nn.Module, stages: list[Stage]) -> Iterator[None]:
    """Inside, the block may only be run by a Pass."""

    def remember(name: str, x: Tensor) -> None:
        getcurrent().residuals[name] = x

    def pause(stage: Stage, x: Tensor) -> None:
        if (current := getcurrent()).awaited is stage:
            current.parent.switch(x)

    def route(name: str, _: int, chosen: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        return getcurrent().routes.setdefault(name, (chosen, shares))

    residuals = {stage.residual: partial(remember, stage.residual) for stage in stages if stage.residual is not None}
    pauses = {stage.layers[0]: partial(pause, stage) for stage in stages}
    with watching(block, residuals), watching(block, pauses), rerouted(block, route):
        yield
