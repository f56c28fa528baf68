"""`ddp` and `fsdp`: each rank gets some rows of the batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from torch import Tensor, nn

from gradspec._backends import distributed
from gradspec._checks.distributed import splits
from gradspec._checks.distributed.launch import on_ranks
from gradspec._checks.distributed.oracle import LOCAL_LAYERS, Oracle, parameters_after
from gradspec._checks.distributed.rank import Rank
from gradspec._checks.distributed.training import STEPS, LocalLayers, Step, in_eval_mode, train, whole_state
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._checks.shared.failures import failure_in
from gradspec._core.errors import CheckFailed, NoResult, NotApplicable, NoVerdict, explaining, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial
from gradspec._engine.observation import EXTRA, observed
from gradspec._engine.variants.variant import FORWARD_ONLY, NO_GRAD, Variant
from gradspec._modules.attributes import ties

#: Trains the wrapped module on the rank's shard. It gives the steps of both ranks.
Training = Callable[[Trial, Rank, splits.Split], list[list[Step]]]


def _seeds(split: splits.Split, rank: Rank) -> list[int]:
    return [split.seed_of(step, rank.number) for step in range(STEPS)]


def _with_every_gradient(module: nn.Module, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the parameters after a step, and fails if one of them got no gradient.

    DDP itself would complain only in the next step, and leave the other rank waiting.
    """
    unused = [
        name for name, parameter in module.named_parameters() if parameter.requires_grad and name not in gradients
    ]
    if gradients and unused:
        labels = [f"gradient of parameter {name!r}" for name in unused]
        failure = failure_in(labels, f"DDP waits in vain for the gradient of {listed(unused)}", Kind.MISSING_GRADIENT)
        failure.advise("use each parameter on every rank, even on no rows, or", "ddp={'find_unused_parameters': True}")
        raise failure
    return parameters_after(module, gradients)


def _under_ddp(trial: Trial, rank: Rank, split: splits.Split) -> list[list[Step]]:
    """Trains the module under DDP on this rank's shard, and returns the steps of both ranks."""
    keywords = trial.entry.ddp
    if not keywords.get("find_unused_parameters") and not keywords.get("static_graph"):
        trial = trial.varied(Variant(extras=_with_every_gradient))
    with rank.together():
        module = trial.build()
        wrapped = distributed.with_ddp(module, keywords)
        return distributed.gathered(train(trial, rank, module, wrapped, split.shards[rank.number], _seeds(split, rank)))


def _units(trial: Trial, split: splits.Split) -> set[str]:
    """Returns the layers to shard: members of a ModuleList that are called and share no parameter.

    That is how people wrap their blocks.
    """
    module = trial.build()
    shared = [name for names in ties(module) for name in names]
    called: set[str] = set()
    for name, layer in module.named_modules():
        is_member = name and isinstance(module.get_submodule(name.rpartition(".")[0]), nn.ModuleList)
        if is_member and not any(tied.startswith(f"{name}.") for tied in shared):
            layer.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    trial.varied(FORWARD_ONLY).observe(module, split.whole)
    return called


def _require_checkpoint(trial: Trial, rank: Rank, module: nn.Module, fresh: nn.Module) -> None:
    """Fails unless a distributed checkpoint brings the state back.

    A checkpoint holds one rank's copy of each buffer, and any rank's will do.
    """
    saved = distributed.gathered(whole_state(module))
    distributed.copy_through_checkpoint(module, fresh, rank.folder / "checkpoint")
    loaded = whole_state(fresh)
    stored = {*module.state_dict(), *(name for name, parameter in module.named_parameters() if parameter.requires_grad)}
    for name in loaded:
        if name in stored and name in saved[1] and not same_values(loaded[name], saved[1][name]):
            actual, expected = (observed(repr(name), state[name], EXTRA) for state in (loaded, saved[0]))
            trial.judge(actual, expected, Fixed(exact), ("loaded", "saved"))


def _under_fsdp(trial: Trial, rank: Rank, split: splits.Split, saves: bool = False) -> list[list[Step]]:
    """Trains the module under FSDP on this rank's shard, and returns the steps of both ranks."""
    units = _units(trial, split)
    with rank.together(), explaining(f"FSDP's units: {listed(['the module', *sorted(units)])}"):
        module = distributed.with_fsdp(trial.build(), units, trial.device.name)
        steps = train(trial, rank, module, module, split.shards[rank.number], _seeds(split, rank))
        if saves:
            with within(f"on rank {rank.number}, in a checkpoint"):
                fresh = distributed.with_fsdp(trial.build(variant=1), units, trial.device.name)
                _require_checkpoint(trial, rank, module, fresh)
        return distributed.gathered(steps)


def _explained(training: Training, dealer: splits.Dealer, trial: Trial, rank: Rank) -> bool:
    """Runs on each rank: trains, and compares with the references.

    Returns whether the module may assume shards of one size. It may if it has collectives of its own, unless it sends
    its size or a count with them: then it is written for shards of any size.
    """
    trial = trial.varied(Variant(accumulates=True, extras=parameters_after))
    split = splits.split_by(dealer, trial)
    trial = trial.varied(Variant(cotangents=split.cotangents))
    run = list(zip(*training(trial, rank, split), strict=True))
    if rank.number == 0:
        reference = Oracle(trial, split, run, rank.module_has_sent).explanation()
        if not rank.module_has_sent and not run[0][0].before:
            raise NotApplicable("the module has no parameter or buffer, and sends nothing")
        if dealer is splits.in_halves:
            trial.note(f"the ranks compute what {reference} does")
    return rank.module_has_sent and not rank.module_exchanges_sizes


def _try_each_split(trial: Trial, first: Training, later: Training) -> None:
    """Checks equal shards, then shards that take different branches, and then shards of different sizes."""

    def explained(training: Training, dealer: splits.Dealer) -> bool:
        return on_ranks(trial, functools.partial(_explained, training, dealer))

    may_assume_equal_shards = explained(first, splits.in_halves)
    with within("with shards that take different branches"), contextlib.suppress(NotApplicable):
        explained(later, splits.by_branch)
    try:
        with within("with shards of different sizes"), contextlib.suppress(NotApplicable):
            explained(later, splits.unequally)
    except (CheckFailed, NoVerdict, NoResult) as error:
        # gloo aborts a rank on tensors of different sizes. Any other lack of a result has nothing to do with shards.
        is_unrelated = isinstance(error, NoResult) and error.kind not in (Kind.CRASH, Kind.TIMEOUT)
        if is_unrelated or not may_assume_equal_shards:
            raise
        # Most gathers and means over ranks assume this, and a DistributedSampler sees to it.
        reason = "only with shards of one size: with others, its collectives fail or give another result"
        trial.waive("equal_shards_only", reason, tensors=getattr(error, "tensors", ()))


def _check(trial: Trial, first: Training, later: Training) -> None:
    """Tries every split of the batch, and again with per-rank layers in eval mode if no reference fits."""
    if not trial.training:
        trial = trial.varied(NO_GRAD)
    try:
        _try_each_split(trial, first, later)
    except LocalLayers as layers:
        trial.waive("layers_in_eval_mode", f"put into eval mode, since they work on each rank's own rows: {layers}")
        _try_each_split(trial.varied(in_eval_mode(LOCAL_LAYERS)), first, later)


_register = functools.partial(
    register_check, group="distributed", devices="eager", dtypes="widest_of_each_kind", weights="moved"
)


@_register("ddp", lacks=lacks_batch_dim)
def check_ddp(trial: Trial) -> None:
    """Under DistributedDataParallel, two ranks train as each shard alone would, or as the whole batch would.

    It needs `batch_dim`, and wraps the module with the keywords of `ddp`. One of the two references must explain the
    outputs, the gradients and the state, and parameters must stay equal on both ranks. The first of three steps is a
    warm-up. It also tries shards that take different branches, and shards of different sizes. The latter are waived
    if the module's own collectives need equal shards, unless it exchanges sizes. In eval mode it runs forward alone.

    Catches: a sum over the ranks that autograd does not know of.

    Message:

        on rank 0, in step 2: gradient of input 'x' differs: worst at [0, 1], rank 0 0.1159, the whole batch 0.4457

    Fix: Use the collectives of `torch.distributed.nn.functional`, and issue the same ones on every rank.
    """
    _check(trial, _under_ddp, _under_ddp)


@_register("fsdp", lacks=lacks_batch_dim)
def check_fsdp(trial: Trial) -> None:
    """The same holds under `fully_shard`, and a distributed checkpoint brings the state back.

    The units are the module, and each member of a ModuleList that is called and shares no parameter. Unlike DDP, FSDP
    never sends rank 0's buffers to the others, and it drops what forward writes to a parameter.

    Catches: a buffer that follows each rank's own rows.

    Message:

        on rank 1, in step 2: output differs: worst at [0, 1], rank 1 0.1159, each shard alone 0.4457
        (allowed 1.5e-09; 10 of 10 elements)
        these buffers have drifted apart, and may need an all-reduce: 'centre'

    Fix: All-reduce what updates a buffer. Read parameters from the module, and call each unit on every rank.
    """
    _check(trial, functools.partial(_under_fsdp, saves=True), _under_fsdp)
