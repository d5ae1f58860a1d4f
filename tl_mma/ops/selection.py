"""Which config a product gets: the caller's, a tuned one, or the cost model's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tl_mma.layouts import DType
from tl_mma.layouts.checks import unknown
from tl_mma.ops.operator import forget_plans
from tl_mma.runtime import store
from tl_mma.schedules import Chip, MatmulConfig, MatmulProblem, PdlLevel


@dataclass
class Trial:
    """Configs to use in place of the defaults, and a note of every product that has asked for one."""

    configs: dict[MatmulProblem, MatmulConfig] = field(default_factory=dict)
    chosen: dict[MatmulProblem, MatmulConfig] = field(default_factory=dict)


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


@contextmanager
def trying(configs: dict[MatmulProblem, MatmulConfig]) -> Iterator[Trial]:
    """For calls that are intercepted. An op's own plans would neither see these configs, nor should keep them."""
    token = _trial.set(trial := Trial(configs))
    try:
        yield trial
    finally:
        _trial.reset(token)


def ranked_configs(problem: MatmulProblem, fixed: dict[str, Any]) -> list[tuple[float, MatmulConfig]]:
    """As `MatmulConfig.rank`, but `fixed` cannot change the problem."""
    choices = [each.name for each in fields(MatmulConfig) if each.name not in vars(problem)]
    for name in fixed.keys() - choices:
        raise unknown("field to fix", name, choices)
    return MatmulConfig.rank(**vars(problem), **fixed)


def choose_config(problem: MatmulProblem, given: MatmulConfig | None) -> MatmulConfig:
    trial = _trial.get() or Trial()
    given = trial.configs.get(problem, given)
    if given is not None and not isinstance(given, MatmulConfig):
        raise TypeError(f"config is {given!r}, but must be a tl_mma.schedules.MatmulConfig")
    trial.chosen[problem] = _default(problem) if given is None else _adapted(problem, given)
    return trial.chosen[problem]


@lru_cache(maxsize=4096)
def _default(problem: MatmulProblem) -> MatmulConfig:
    return tuned_config(problem) or MatmulConfig.for_problem(**vars(problem))


@lru_cache(maxsize=4096)
def _adapted(problem: MatmulProblem, given: MatmulConfig) -> MatmulConfig:
    if given.target != problem.chip.target:
        raise ValueError(f"the config is for {given.target}, but the product is on {problem.chip}; make one for that")
    if problem.batch_invariant and given.cluster_shape[2] > 1:
        raise ValueError("a cluster that splits K sums rows in different orders; drop it, or drop batch_invariant")
    problem.check(given)
    return replace(given, dtype=problem.dtype, form=problem.form)


def tuned_config(problem: MatmulProblem) -> MatmulConfig | None:
    """Never under `batch_invariant`: a winner for one M may add up in another order than the choice for the next."""

    def parse(fields: dict[str, Any]) -> MatmulConfig:
        return _adapted(problem, _as_default(_migrated(fields)))

    return None if problem.batch_invariant else store.load(str(problem), _plain(problem), parse)


def _migrated(fields: dict[str, Any]) -> MatmulConfig:
    """A stored config. Shifted stages were once smaller, so as many as then may not fit."""
    try:
        return MatmulConfig(**fields)
    except ValueError:
        stages, group = fields.get("num_pipeline_stages", 0), fields.get("k_group_size", 1)
        if not str(fields.get("form")).startswith("shifted") or not 0 < group < stages:
            raise
        return _migrated(fields | {"num_pipeline_stages": stages - group})


def remember(problem: MatmulProblem, config: MatmulConfig, measured: dict[str, Any]) -> Path:
    """Use `config` for `problem` from now on, in this process and in those that start later."""
    path = store.save(str(problem), _plain(problem), _plain(_as_default(config)), measured)
    _default.cache_clear()
    forget_plans()
    return path


def _as_default(config: MatmulConfig) -> MatmulConfig:
    if config.pdl_level == PdlLevel.NO_WAIT_OVERLAP_AT_END:
        raise ValueError(
            f"pdl_level {config.pdl_level.name} may read stale inputs, so it can only be passed as config="
        )
    return config


def _plain(record: MatmulProblem | MatmulConfig) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Chip):
            return {"name": value.target, "num_sms": value.num_sms}
        return value.name if isinstance(value, DType | PdlLevel) else value

    # A stored problem tells an epilogue's matrix only by its cost.
    return {name: plain(value) for name, value in vars(record).items() if name != "reads_matrix"}
