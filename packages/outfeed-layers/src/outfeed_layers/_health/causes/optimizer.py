"""The learning rate, its schedule, the optimizer's other settings, and the length of the run."""

import math
from collections.abc import Iterator

import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause, strong_if
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.verdict import Verdict

# By what share of their size a step changes the weights of the median layer.
LARGE_UPDATE = 0.1
SMALL_UPDATE = 1e-3
TINY_UPDATE = 1e-4
FINE_TUNING_SHARE = 0.02  # Of the usual rates, for layers that were trained before.
SHORT_RUN = 200  # Steps.
_FAILURES_OF_TRAINING = ("constant", "poor")


def settings(case: Case, verdict: Verdict) -> Iterator[Cause]:
    optimizer = case.optimizer
    run = case.run
    if optimizer is None or not case.progress.rates:
        return
    rate = case.progress.highest_rate
    is_slow = run.typical_update < SMALL_UPDATE

    def found(level: Level, message: str, remedy: str) -> Cause:
        return cause(level, "optimizer", None, message, remedy)

    for name in "momentum", "beta_1":
        if (momentum := optimizer.option(name)) >= 0.98:
            yield found(
                strong_if(momentum > 0.99),
                f"The optimizer's momentum is too high: with `{name}={momentum:g}` old gradients "
                "hardly fade, so the weights overshoot.",
                f"Use `{name}=0.9`.",
            )
    decay = optimizer.option("weight_decay")
    if decay * rate * case.progress.steps > 1 and (run.weight_growth < 0.7 or decay * rate > 0.01):
        yield cause(
            strong_if(run.weight_growth < 0.4),
            "regularizer",
            None,
            f"The weight decay is too strong: `weight_decay={decay:g}` takes {decay * rate:.1%} "
            f"off the weights in each step, and they are at {run.weight_growth:.0%} of their "
            "initial size.",
            "Lower it to about 0.01.",
            weight_decay=decay,
        )
    if (epsilon := optimizer.option("epsilon")) >= 0.01 and is_slow:
        yield found(
            Level.LIKELY,
            f"The optimizer's `epsilon={epsilon:g}` is too large. It outweighs the gradients that "
            f"{optimizer.name} divides by, so the steps are tiny.",
            "Leave `epsilon` at its default of 1e-7.",
        )
    for name in "clipvalue", "clipnorm", "global_clipnorm":
        limit = optimizer.option(name)
        if 0 < limit < (0.002 if name == "clipvalue" else 0.05 * run.typical_gradient) and is_slow:
            yield found(
                Level.LIKELY,
                f"The gradient clipping is too tight: `{name}={limit:g}` cuts off nearly all of a "
                f"gradient whose norm is {run.typical_gradient:.2g}, so the steps are tiny.",
                f"Use `{name}=1.0`, or no clipping.",
            )


def schedule(case: Case, verdict: Verdict) -> Iterator[Cause]:
    rates = case.progress.rates
    steps = case.progress.steps
    if case.optimizer is None or len(rates) < 2 or not steps:
        return
    low, high = case.optimizer.usual_rates
    first = rates[0][1]
    last = rates[-1][1]
    peak_at, peak = max(rates, key=lambda point: point[1])
    faded = [(at, rate) for at, rate in rates if at > peak_at and rate < min(peak / 20, low / 5)]
    if faded and faded[0][0] <= steps / 2 and peak <= high and verdict.failure != "rose":
        at, rate = faded[0]
        yield cause(
            Level.LIKELY,
            "learning_rate",
            None,
            f"The learning rate schedule decays too fast: the rate fell from {peak:.2g} to "
            f"{rate:.2g} by step {at} of {steps}, and is too low to learn with from there on.",
            "Make it decay over the whole run. `decay_steps` counts batches, not epochs."
            if case.optimizer.has_schedule
            else "Make the callback that lowers it do so later, or by less.",
            rates=rates,
        )
    elif peak > 5 * first and peak > high and verdict.failure:
        yield cause(
            Level.STRONG,
            "learning_rate",
            None,
            f"The learning rate schedule raises the rate too high: it grew from {first:.2g} to "
            f"{peak:.2g} by step {peak_at}.",
            f"Keep the rate at or below {max(first, 2 * low):.2g}, and let it fall.",
            rates=rates,
        )
    elif last == peak > 1.5 * first and peak < low and case.optimizer.has_schedule:
        yield cause(
            Level.LIKELY,
            "learning_rate",
            None,
            f"The schedule's warm-up is longer than the run: after all {steps} steps, the learning "
            f"rate is still rising and too low, at {last:.2g}.",
            f"Shorten the warm-up to about {max(steps // 10, 1)} steps.",
            rates=rates,
        )


def rate_too_high(case: Case, verdict: Verdict) -> Iterator[Cause]:
    optimizer = case.optimizer
    run = case.run
    losses = case.progress.step_losses
    if optimizer is None or not case.progress.rates:
        return
    rate = case.progress.highest_rate
    low, high = optimizer.usual_rates
    usual_loss = np.nanmax([abs(losses[0]), case.constant_loss]) if losses else math.inf
    has_spiked = case.has_stock_step and max(losses, default=0) > 5 * usual_loss
    signs = []
    if run.largest_update > LARGE_UPDATE / 3:
        signs.append(f"one step changed the weights by {run.largest_update:.2g} times their size")
    if has_spiked:
        signs.append(f"the loss jumped from {losses[0]:.3g} to {max(losses):.3g}")
    elif run.weight_growth > 3:
        signs.append(f"the weights have grown {run.weight_growth:.3g}-fold")
    if not signs and verdict.failure == "rose":
        signs.append("the loss went back up")
    if not signs or rate < low:
        return

    is_plain = run.largest_update > LARGE_UPDATE or has_spiked or run.weight_growth > 5
    if is_plain and rate > high and verdict.is_weak:
        level = Level.STRONG
    elif is_plain and (rate > high / 2 or verdict.failure in ("non_finite", "rose")):
        level = Level.LIKELY
    elif verdict.failure == "poor" and case.has_frozen_layers:
        return  # A new head on a frozen base takes large steps, and the base is what limits it.
    elif (rate > high / 2 and case.had_time) or verdict.failure in ("non_finite", "rose"):
        level = Level.REMAINING
    else:
        return
    message = f"The learning rate of {rate:.3g} is too high for {optimizer.name}: "
    message += f"{', and '.join(signs)}."
    remedy = f"Lower it to about {min(rate / 10, high / 10):.1g}."
    if optimizer.name == "SGD" and case.head and case.head.loss.function.reduction == "sum":
        message += f" The loss is a sum over the batch, which multiplies it by {case.batch_size}."
        remedy = "Leave the loss's `reduction` at its default, the mean."
    yield cause(
        level,
        "learning_rate",
        None,
        message,
        remedy,
        is_too_high=True,
        rate=rate,
        update_ratio=run.largest_update,
    )


def tiny_batches(case: Case, verdict: Verdict) -> Iterator[Cause]:
    optimizer = case.optimizer
    if optimizer is None or not case.progress.rates or not case.run.samples or case.batch_size > 2:
        return
    rate = case.progress.highest_rate
    is_long = case.progress.steps >= SHORT_RUN
    if is_long and case.run.accumulation_steps == 1 and rate >= optimizer.usual_rates[1] / 5:
        yield cause(
            Level.LIKELY,
            "learning_rate",
            None,
            f"The learning rate of {rate:.3g} is too high for a batch size of {case.batch_size}, "
            "whose gradients are mostly noise.",
            "Use a batch size of 32.",
            rate=rate,
            batch_size=case.batch_size,
        )


def rate_too_low(case: Case, verdict: Verdict) -> Iterator[Cause]:
    optimizer = case.optimizer
    update = case.run.typical_update
    steps = case.progress.steps
    if optimizer is None or not case.progress.rates or not _trained_too_little(verdict):
        return
    rate = case.progress.highest_rate
    low = optimizer.usual_rates[0] * (FINE_TUNING_SHARE if case.trains_pretrained_layers else 1)
    is_low = rate < 0.99 * low
    if not is_low and case.trains_pretrained_layers:
        return  # A higher rate could undo the earlier training.
    if not is_low and (update > SMALL_UPDATE or steps < SHORT_RUN or rate > 5 * low):
        return
    better = 2 * low if optimizer.name != "SGD" else 10 * low
    other = "" if optimizer.name.startswith("Adam") else ", or use the optimizer Adam"
    amount = f"by only {update:.1g} of their size" if update else "by nothing"
    yield cause(
        Level.LIKELY if rate < low / 5 and update < SMALL_UPDATE else Level.REMAINING,
        "learning_rate",
        None,
        f"The learning rate of {rate:.3g} is too low for {optimizer.name} in a run of {steps} "
        f"steps: a step changes the weights {amount}.",
        f"Raise it to about {max(better, 5 * rate):.1g}{other}.",
        rate=rate,
        update_ratio=update,
    )


def too_few_steps(case: Case, verdict: Verdict) -> Iterator[Cause]:
    progress = case.progress
    losses = [loss for _, loss in case.curve]
    if not _trained_too_little(verdict) or not progress.ended:
        return
    updates = progress.steps // case.run.accumulation_steps
    earlier = losses[len(losses) * 2 // 3 - 1] if len(losses) > 2 else math.inf
    is_falling = bool(losses) and min(losses) == losses[-1] < 0.98 * earlier
    update = case.run.typical_update
    fine_tunes_slowly = case.trains_pretrained_layers and update < SMALL_UPDATE
    if case.had_time and not is_falling and not fine_tunes_slowly:
        return
    epochs = max(len(progress.epoch_ends), 1)
    detail = ""
    if case.model.stop_training:
        detail = " A callback such as `EarlyStopping` stopped it early."
        remedy = "Check that callback's `monitor`, `mode` and `patience`, so that it trains longer."
    elif fine_tunes_slowly:
        detail = f" Each moves the pretrained weights by {update:.1g} of their size."
        remedy = "Fine-tune for more epochs. Train a new head first, with the other layers frozen."
    elif progress.steps <= 3 * epochs and case.batch_size >= 256:
        remedy = "Use a smaller batch size, such as 32, or train for many more epochs."
    elif progress.steps <= 3 * epochs:
        remedy = "Train for more epochs, and leave out `steps_per_epoch` if you have set it."
    else:
        remedy = f"Train for more epochs, such as {10 * epochs}."
    yield cause(
        Level.REMAINING,
        "too_few_steps",
        None,
        f"Training was too short: {epochs} epoch{'s' * (epochs > 1)} with a batch size of "
        f"{case.batch_size} made only {updates} update step{'s' * (updates != 1)}"
        f"{', and the loss was still falling' if is_falling and len(losses) > 2 else ''}.{detail}",
        remedy,
        updates=updates,
    )


def _trained_too_little(verdict: Verdict) -> bool:
    return verdict.failure in _FAILURES_OF_TRAINING
