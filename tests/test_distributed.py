"""The group `distributed`, on two real gloo ranks. All tests share them, so those that end them come last."""

import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import Apply, assert_facts, cli, custom, expect, fails, line_of, passes, results, write, wrong_gradient_of
from torch import nn

import gradspec
from gradspec import ModuleInfo, randn
from gradspec._checks.distributed import launch
from gradspec._run.plan import Options, plan
from gradspec._workers.calls import call_in_worker
from modules_db.blocks import block_db

pytestmark = pytest.mark.slow

ROWS = {"inputs": randn(4, 5), "batch_dim": 0, "dtypes": "float64"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def summed_without_graph(x):
    total = x.detach().clone()
    dist.all_reduce(total)
    return total


summed = custom(summed_without_graph, lambda cotangent, _: summed_without_graph(cotangent))


def gathered(x, with_graph=True):
    slots = [x if rank == dist.get_rank() else torch.zeros_like(x) for rank in range(dist.get_world_size())]
    rows = torch.cat(slots)
    return summed(rows) if with_graph else rows + summed_without_graph(rows) - rows.detach()


def weighted(function):
    return lambda: Apply(lambda x, weight: function(x @ weight), (5, 3))


def spread(rows):
    return (rows @ rows.T).logsumexp(1).mean()


def rank_ids():
    return [call_in_worker(os.getpid, variables=variables) for variables in launch.VARIABLES]


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


# Data parallel


@pytest.mark.parametrize("check", ["ddp", "fsdp"])
def test_batch_statistics_and_dropout_are_local(check):
    def layers():
        return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Dropout(0.3))

    found = {
        (each.training, each.status, "each shard alone" in each.message) for each in results(layers, check, **ROWS)
    }
    assert found == {(True, "passed", True), (False, "passed", True)}


def test_outputs_of_every_kind_add_up_to_the_whole_batch():
    def outputs(h):
        rows = gathered(h)
        return {"all": rows, "own": h @ rows.T, "same": spread(rows), "sum": (h @ rows.T).sin().sum()}

    passes(weighted(outputs), "ddp", "the whole batch", "shards of one size", **ROWS)


def test_a_gather_that_cuts_the_gradient_gives_half_of_it():
    cut = weighted(lambda h: spread(gathered(h, with_graph=False)))
    fails(cut, "ddp", "rank 0", "step 2", "half the true gradient", kind="wrong_gradient", **ROWS)


def test_a_loss_without_parameters_is_held_to_its_input_gradients():
    cut = lambda: Apply(lambda x: spread(gathered(x, with_graph=False)))  # noqa: E731
    fails(cut, "ddp", tensor="gradient of input 'x'", **ROWS)
    expect("skipped", nn.Tanh, "ddp", **ROWS)


def test_local_layers_before_a_gather_are_frozen_and_other_noise_is_undecided():
    passes(lambda: nn.Sequential(nn.Dropout(), weighted(gathered)()), "ddp", "eval mode", **ROWS)
    expect("inconclusive", weighted(lambda h: gathered(h + torch.randn_like(h))), "ddp", **ROWS)


def test_outputs_that_fit_no_reference_fail():
    fails(weighted(lambda h: h - summed(h.mean(0))), "ddp", kind="wrong_value", tensor="output", **ROWS)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.centre = nn.Buffer(torch.randn(5))

    def forward(self, x):
        output = super().forward(x - self.centre)
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return output


def test_a_buffer_drifts_unless_ddp_sends_it():
    passes(Centred, "ddp", **ROWS)
    fails(Centred, "ddp", "rank 1", "'centre'", tensor="output", ddp={"broadcast_buffers": False}, **ROWS)


def test_two_fixed_rows_go_to_different_ranks():
    result = fails(lambda: nn.Embedding(4, 3, max_norm=0.1), "ddp", inputs=torch.tensor([[0], [1]]), batch_dim=0)
    assert result.message.startswith("after step 1")


class StartsFromData(nn.Linear):
    has_started = False

    def __init__(self, is_shared):
        super().__init__(5, 5)
        self.is_shared = is_shared

    def forward(self, x):
        if not self.has_started:
            self.has_started = True
            self.bias.data.copy_(x[0])
            if self.is_shared:
                dist.broadcast(self.bias.data, 0)
        return super().forward(x)


def test_a_parameter_that_forward_sets_must_be_set_on_all_ranks_alike():
    fails(StartsFromData, "ddp", "rank 1", init=False, tensor="parameter 'bias'", **ROWS)
    passes(StartsFromData, "ddp", init=True, **ROWS)
    fails(StartsFromData, "fsdp", init=True, tensor="parameter 'bias'", **ROWS)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def forward(self, x, route):
        for number in route.unique().tolist():
            x = torch.where(route[:, None] == number, self.experts[number](x), x)
        return x


def test_rows_are_dealt_so_that_an_expert_is_idle():
    options = ROWS | {"inputs": (randn(4, 5), torch.tensor([0, 1, 0, 1]))}
    advice = "ddp={'find_unused_parameters': True}"
    fails(Experts, "ddp", "different branches", kind="missing_gradient", suggestion=advice, **options)
    passes(Experts, "ddp", ddp={"find_unused_parameters": True}, **options)


class RowByRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 3)])

    def forward(self, x):
        return torch.stack([self.layers[0](row) for row in x])


def test_a_unit_that_is_called_once_a_row_needs_equal_shards():
    fails(RowByRow, "fsdp", "different sizes", kind="broken_contract", **ROWS)


class ForgetsItsBias(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_load_state_dict_pre_hook(lambda module, state, *_: state.update(bias=2 * state["bias"]))


def test_a_checkpoint_must_bring_the_state_back():
    fails(ForgetsItsBias, "fsdp", "checkpoint", kind="wrong_value", tensor="'bias'", **ROWS)


def test_what_torch_refuses_is_unsupported():
    expect("unsupported", lambda: Apply(torch.mul, ()), "fsdp", **ROWS)
    expect("unsupported", lambda: nn.Embedding(4, 3, sparse=True), "fsdp", inputs=torch.arange(4), batch_dim=0)
    expect("unsupported", nn.SyncBatchNorm, "ddp", init=5, **ROWS)


def test_a_mismatch_names_both_collectives_and_keeps_the_ranks():
    def disagreeing(h):
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(2))
        else:
            dist.all_reduce(torch.ones(3))
        return h

    before = rank_ids()
    lines = [line_of(disagreeing, 2), line_of(disagreeing, 4)]
    fails(weighted(disagreeing), "ddp", *lines, kind="broken_contract", **ROWS)
    assert rank_ids() == before


def test_an_exception_on_one_rank_is_the_failure():
    def raising(h):
        return summed(h * [1][dist.get_rank()])

    fails(weighted(raising), "ddp", "rank 1", kind="exception", source=line_of(raising, 1), **ROWS)


# Tensor parallel


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, 5))


def columns_then_rows(module, mesh, names=("0", "3")):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(module, mesh, dict(zip(names, (ColwiseParallel(), RowwiseParallel()), strict=True)))


class Columns(nn.Module):
    """Every second output of a Linear, with a gain that all ranks use."""

    def __init__(self, whole, mesh):
        super().__init__()
        self.own = torch.arange(mesh.get_local_rank(), 4, mesh.size())
        self.piece = nn.Parameter(whole.weights[0].detach()[:, self.own])
        self.gain = nn.Parameter(whole.weights[1].detach())

    def forward(self, x):
        x = custom(torch.clone, lambda cotangent, _: summed_without_graph(cotangent))(x)
        output = x.new_zeros(len(x), 4).index_add(1, self.own, x @ self.piece * self.gain)
        return custom(summed_without_graph, lambda cotangent, _: cotangent)(output)


def test_a_plain_shard_is_traced_by_its_values_and_a_partial_gradient_is_named():
    def mended(whole, mesh):
        shard = Columns(whole, mesh)
        shard.gain.register_hook(summed_without_graph)
        return shard

    def scaled():
        return Apply(lambda x, weight, gain: x @ weight * gain, (5, 4), (1,))

    fails(scaled, "parallel", parallel=Columns, **wrong_gradient_of("gain"))
    assert passes(scaled, "parallel", parallel=mended).message == ""


def test_a_wrong_gradient_of_an_unmatched_shard_shows_in_the_next_step():
    class Negated(Columns):
        """Stores its columns with the other sign, so that their values match no parameter."""

        def __init__(self, whole, mesh, gradient_factor):
            super().__init__(whole, mesh)
            self.piece.data.neg_()
            self.piece.register_hook(lambda gradient: gradient_factor * gradient)
            self.gain.register_hook(summed_without_graph)

        def forward(self, x):
            return -super().forward(x)

    def scaled():
        return Apply(lambda x, weight, gain: x @ weight * gain, (5, 4), (1,))

    result = passes(scaled, "parallel", parallel=lambda whole, mesh: Negated(whole, mesh, 1.0))
    assert "unmatched_shard" in [waiver.rule for waiver in result.waivers]
    fails(scaled, "parallel", "step 2", parallel=lambda whole, mesh: Negated(whole, mesh, 0.5), kind="wrong_value")


def test_dropout_on_a_shard_is_turned_off():
    in_training = results(mlp, "parallel", init=0.5, parallel=columns_then_rows)[0]
    assert in_training.status == "passed" and "eval mode" in in_training.message


def test_a_plan_for_inference_is_judged_by_its_outputs():
    passes(mlp, "parallel", parallel=columns_then_rows, differentiable=False)


def test_a_plan_that_does_nothing_fails():
    fails(mlp, "parallel", parallel=lambda *given: columns_then_rows(*given, ("up", "down")), kind="broken_claim")
    expect("error", mlp, "parallel", parallel=lambda module, mesh: None, kind="bad_entry")


def test_the_plans_of_the_blocks_are_right_and_run_by_default():
    tests = [test for test in plan(block_db, Options(devices="cpu")) if test.check.group == "distributed"]
    assert [test.check.name for test in tests] == ["parallel"] * len(tests)
    found = gradspec.run([test.entry for test in tests], checks="parallel", devices="cpu").results
    names = {"GroupedQueryAttention", "GatedMLP", "RoutedExperts"}
    assert {(result.entry, result.status, result.message) for result in found} == {(n, "passed", "") for n in names}


def test_a_llama_with_its_own_plan():
    transformers = pytest.importorskip("transformers")

    def llama():
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes))

    def own_plan(model, mesh):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        plan = {name: styles[style]() for name, style in model.config.base_model_tp_plan.items()}
        parallelize_module(model.model, mesh, plan)
        return model

    passes(llama, "parallel", inputs=gradspec.randint(2, 6, high=11), parallel=own_plan)


# Entries and processes


@pytest.mark.parametrize("options", [{"ddp": True}, {"ddp": {"find_unused": True}}, {"parallel": {"up": "colwise"}}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(gradspec.UsageError, match=next(iter(options))):
        ModuleInfo(nn.Tanh, inputs=randn(3), **options)


def listening_addresses():
    """Of this process, as /proc spells them."""
    sockets = {os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@on_linux
def test_the_ranks_listen_on_loopback_alone_and_close_their_ports(tmp_path):
    def recording(h):
        if dist.get_world_size() > 1:
            (tmp_path / str(dist.get_rank())).write_text(" ".join(listening_addresses()))
        return h

    def open_files():
        return [call_in_worker(lambda: len(os.listdir("/proc/self/fd")), variables=each) for each in launch.VARIABLES]

    before = open_files()
    passes(weighted(recording), "ddp", **ROWS)
    passes(weighted(recording), "fsdp", **ROWS)
    addresses = {address for rank in "01" for address in (tmp_path / rank).read_text().split()}
    assert addresses and addresses <= {"0100007F", "00000000000000000000000001000000"}
    assert open_files() == before
    assert not dist.is_initialized()


def receiving(h):
    if dist.get_world_size() > 1:
        dist.recv(torch.ones(2), 1 - dist.get_rank())
    return h


def sleeping(h):
    time.sleep(600 * dist.get_rank())
    return summed(h)


@on_linux
@pytest.mark.parametrize(("hanging", "line"), [(receiving, (receiving, 2)), (sleeping, (summed_without_graph, 2))])
def test_a_hang_fails_with_the_last_collectives_and_ends_the_ranks(hanging, line, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 2.0)
    before = rank_ids()
    fails(weighted(hanging), "ddp", line_of(*line), "of rank 0", "of rank 1", kind="timeout", **ROWS)
    assert not any(map(is_running, before))


def test_an_entry_that_cannot_be_sent_is_unsupported():
    lock = threading.Lock()
    expect("unsupported", lambda: lock and nn.Linear(5, 3), "ddp", **ROWS)


@on_linux
def test_the_command_survives_a_crash_of_a_rank_and_leaves_no_process(folder):
    layer = """
        import os, pathlib, torch, gradspec
        class Layer(torch.nn.Linear):
            def forward(self, x):
                pathlib.Path(f"pid{os.getpid()}").touch()
                if self.bias is None and torch.distributed.get_rank() == 1:
                    os.abort()
                return super().forward(x)
        rows = {"inputs": gradspec.randn(4, 5), "batch_dim": 0}
        entries = [
            gradspec.ModuleInfo(Layer, name=name, init=(5, 3, name == "sound"), **rows)
            for name in ("crashing", "sound")
        ]
    """
    cli("run", write("layers.py", layer), "--check", "ddp", "--device", "cpu", "-n", "1", "--json", "report.json")
    found = {result.entry: result for result in gradspec.Report.load("report.json").results}
    assert_facts(found["crashing"], status="error", kind="crash")
    assert re.search(r"rank 1.*layers.py:7", found["crashing"].message, re.S)
    assert_facts(found["sound"], status="passed")
    pids = [path.name.removeprefix("pid") for path in folder.glob("pid*")]
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) >= 4 and not any(map(is_running, pids))
