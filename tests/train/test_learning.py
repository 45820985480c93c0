"""Fast paths against their plain twins, and the rules of a step that the goldens do not reach."""

import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from benchmarks.coordinate_check import coordinate_check, spreads
from tests.train.training import GOLDEN
from tierserve.model.config import parse_spec
from tierserve.model.module import Supernet
from tierserve_train.config import Config, Objective, Optim, Schedule, System
from tierserve_train.learning import losses
from tierserve_train.learning.learner import Diverged, InitialWeights, Learner
from tierserve_train.learning.selection import select
from tierserve_train.learning.world import World

IDS = torch.randint(272, (4, 13), generator=torch.Generator().manual_seed(0))
BATCH = IDS[:, :-1], IDS[:, 1:].masked_fill(IDS[:, 1:] % 5 == 0, losses.IGNORED)
BATCH[1][1], BATCH[1][2, :9] = losses.IGNORED, losses.IGNORED  # as in chat tuning
FIVE_TIERS = parse_spec({})


def learner_for(case, model=(), dtype=torch.float32, teacher=None, **tables):
    spec = parse_spec(json.loads((GOLDEN / case / "model.json").read_text()) | dict(model))
    start = InitialWeights(load_file(GOLDEN / case / "model.safetensors"))
    learner = Learner(spec, Config(**tables), World(torch.device("cpu"), dtype), start, teacher=teacher)
    learner.initialise()
    return learner


def gradients(learner, sizes=None):
    learner.accumulate(BATCH, sizes or learner.spec.trained)
    return {name: p.grad for name, p in learner.parameters.items() if p.grad is not None}


def padded_teacher(ids):
    """Its table is longer than the student's."""
    table = torch.randn(280, 5, generator=torch.Generator().manual_seed(0))
    return losses.Head(table[ids.flatten()], table)


def plain_mixture(learner, logits, targets):
    objective = learner.config.objective
    if objective.distill == "ensemble":
        shares = [learner.loss.weights[size] if objective.ensemble_weights == "loss_weights" else 1 for size in logits]
        weights = torch.tensor([shares]) / sum(shares)
    else:
        own = torch.stack([-F.cross_entropy(each, targets, reduction="none") for each in logits.values()], dim=1)
        beta = learner._beta(BATCH, list(logits))
        weights = (beta * own).softmax(1)
        entropy = torch.special.entr(weights).sum(1).mean().item()
        assert beta == objective.oracle_beta or entropy == pytest.approx(0.7 * math.log(len(logits)), rel=1e-3)
    each = torch.stack([(own / objective.distill_temperature).softmax(-1) for own in logits.values()], dim=1)
    return (weights[..., None] * each).sum(1).clamp(min=1e-9).log().detach()


def plain_gradients(learner):
    """The objective as the paper writes it: a pass for each tier, whole logits, and autograd."""
    module, objective, total = Supernet(learner.spec), learner.config.objective, 0
    module.load_state_dict(learner.module.state_dict())
    counted, tau = BATCH[1] != losses.IGNORED, objective.distill_temperature
    logits = {tier.size: module(BATCH[0], tier)[counted] for tier in module.spec.tiers}
    teacher = (logits[max(logits)].detach() / tau).log_softmax(-1)
    students = {"none": [], "max": list(logits)[:-1]}.get(objective.distill, logits)
    if objective.distill in ("ensemble", "oracle"):
        teacher = plain_mixture(learner, logits, BATCH[1][counted])
    if learner.teacher:
        taught = learner.teacher(BATCH[0]).logits(slice(None))[counted.flatten(), :272]
        teacher, students = (taught / tau).log_softmax(-1), logits
    for size, own in logits.items():
        loss = F.cross_entropy(own, BATCH[1][counted]) + objective.z_loss * own.logsumexp(-1).square().mean()
        if size in students:
            student = (own / tau).log_softmax(-1)
            forward, reverse = (
                F.kl_div(*pair, log_target=True, reduction="batchmean")
                for pair in ((student, teacher), (teacher, student))
            )
            kinds = {"forward": forward, "reverse": reverse, "symmetric": (forward + reverse) / 2}
            loss = loss + tau**2 * kinds[objective.distill_kl]
        total = total + learner.loss.weights[size] * loss
    (total / sum(learner.loss.weights.values())).backward()
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("case", "model", "tables"),
    [
        ("shell_uneven", {"norm": "layer", "terminal_norm": "trunk"}, {}),
        ("shell", {"trunk_norm": "block", "readout_scaling": "multiplier"}, {"system": System(micro_batch=1)}),
        ("stairformer", {}, {"system": System(activation_checkpointing=True)}),
        ("standalone", {}, {}),
        ("fully_elastic", {}, {"system": System(activation_checkpointing=True)}),
        ("shell", {}, {"objective": Objective(distill="max", distill_kl="reverse", distill_temperature=2)}),
        ("stairformer", {}, {"objective": Objective(distill="max", distill_kl="symmetric")}),
        ("shell", {}, {"objective": Objective(distill="max"), "system": System(micro_batch=1)}),
        ("shell", {}, {"objective": Objective(distill="ensemble", distill_temperature=2)}),
        ("stairformer", {}, {"objective": Objective(distill="ensemble", ensemble_weights="loss_weights")}),
        ("shell", {}, {"objective": Objective(distill="oracle", oracle_beta=2, distill_temperature=2)}),
        ("shell", {}, {"objective": Objective(distill="oracle"), "system": System(micro_batch=1)}),
        ("shell", {}, {"teacher": padded_teacher, "system": System(micro_batch=1)}),
        ("matformer", {}, {"teacher": padded_teacher, "objective": Objective(distill_temperature=2)}),
    ],
)
def test_gradients_equal_those_of_the_plain_objective(case, model, tables, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 272 * 7)
    learner = learner_for(case, model, **tables)
    torch.testing.assert_close(gradients(learner), plain_gradients(learner), atol=5e-5, rtol=1e-3)


def test_a_batch_with_no_scored_target_changes_nothing():
    learner, blank = learner_for("shell"), (BATCH[0], torch.full_like(BATCH[1], losses.IGNORED))
    learner.step(50, BATCH, learner.spec.trained)
    before = {name: tensor.clone() for name, tensor in learner.state().items()}
    assert learner.step(51, blank, learner.spec.trained).skipped
    torch.testing.assert_close(learner.state(), before, atol=0, rtol=0)
    assert learner.validate([blank]) == {}


def test_no_logits_are_kept_for_the_backward_pass():
    learner, shapes = learner_for("shell"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        gradients(learner)
    assert shapes
    assert not [shape for shape in shapes if shape[-1:] == (272,)]


def test_bfloat16_keeps_float32_weights_and_nearly_the_same_gradients():
    reduced, full = (gradients(learner_for("shell", dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))
    reduced, full = (torch.cat([gradient.flatten() for gradient in each.values()]) for each in (reduced, full))
    assert reduced.dtype == torch.float32
    assert 0.99 < F.cosine_similarity(reduced, full, dim=0) < 1 - 1e-6


def test_compilation_traces_a_block_whole(monkeypatch):
    """With the tracing of autograd, but without code generation, which needs a compiler and a minute."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile(f, **options, backend="aot_eager", fullgraph=True)
    )
    compiled = gradients(learner_for("shell_uneven", system=System(compile=True, activation_checkpointing=True)))
    torch.testing.assert_close(compiled, gradients(learner_for("shell_uneven")), atol=5e-5, rtol=1e-3)


def test_stage_scaling_reaches_a_shared_gain_and_readout():
    scaled, plain = (gradients(learner_for("stairformer", {"stage_grad_scale": g}), [3]) for g in (0.25, 1.0))
    for name in ("final_norm.weight", "readout_delta"):
        torch.testing.assert_close(scaled[name][..., :32], 0.25 * plain[name][..., :32])
        torch.testing.assert_close(scaled[name][..., 32:], plain[name][..., 32:])
    torch.testing.assert_close(scaled["alpha"], plain["alpha"])


def test_a_spike_is_skipped_only_after_the_early_steps_and_too_many_end_the_run():
    learner = learner_for("standalone", optim=Optim(grad_clip=1e-3, skip_from=3, max_skips=2))
    assert not learner.step(2, BATCH, [1]).skipped
    before = {name: tensor.clone() for name, tensor in learner.state().items()}
    assert all(learner.step(step, BATCH, [1]).skipped for step in (3, 4))
    torch.testing.assert_close(learner.state(), before, atol=0, rtol=0)
    with pytest.raises(Diverged, match=r"lower optim\.lr"):
        learner.step(5, BATCH, [1])


def test_a_gradient_that_is_not_a_number_is_skipped_at_any_step():
    learner = learner_for("standalone")
    gradients(learner)["embed.weight"][0, 0] = torch.nan
    assert learner.update(1, 1.0)[1]
    assert all(tensor.isfinite().all() for tensor in learner.state().values())


@pytest.mark.parametrize(
    ("objective", "choices"),
    [
        (Objective(selection="max"), [[8]]),
        (Objective(selection="random"), [[4], [5], [6], [7], [8]]),
        (Objective(selection="random", loss_weights=(1, 0, 0, 1, 0)), [[4], [7]]),
        (Objective(selection="max_random"), [[4, 8], [5, 8], [6, 8], [7, 8]]),
        (Objective(selection="sandwich", loss_weights=(1, 0, 0, 0, 1)), [[4, 8]]),
        (Objective(selection="schedule", schedule=("2", "0", "0", "0", "0")), [[4], [8]]),
    ],
)
def test_selection_rules(objective, choices):
    counts = Counter(tuple(select(FIVE_TIERS, objective, 1, step)) for step in range(1, 401))
    assert sorted(map(list, counts)) == choices
    assert min(counts.values()) > 0.7 * 400 / len(choices)


def test_sampled_standalone_models_share_out_the_batches_as_random_selection_does():
    standalone = parse_spec({"supported": [1]})
    for step in range(1, 50):
        takers = [k for k in range(1, 6) if select(standalone, Objective(sampled=(k, 5)), 7, step)]
        assert [3 + k for k in takers] == select(FIVE_TIERS, Objective(selection="random"), 7, step)


def test_the_schedule_scales_and_ends_at_its_floor():
    schedule = replace(Schedule(100, 10, 80), min_ratio=0.5).scaled(10)
    assert [schedule.factor(step) for step in (1, 2, 9, 10, 11)] == [0, 1, 1, 0.75, 0.5]


def test_coordinates_stay_level_under_mu_elastic_and_drift_under_sp():
    mu, sp = (coordinate_check(name, widths=(8, 64), layers=1) for name in ("mu_elastic", "sp"))
    for name in mu:
        assert max(spreads(mu[name])) < 1.5, name
        assert spreads(sp[name])[0] > 2.5, name
    assert spreads(sp["residual change"])[1] > 1.5
