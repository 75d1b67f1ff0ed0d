"""Runs the training epochs with Keras's `fit`."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from tf_nlm.data.batches import Batch
from tf_nlm.distribute import collectives
from tf_nlm.training.checkpoint import Checkpoint, TrainerState
from tf_nlm.training.logs import MetricsLog
from tf_nlm.training.optimizer import create_optimizer, create_schedule
from tf_nlm.training.task_adapters import TaskAdapter
from tf_nlm.zoo.manifest import format_score
from tf_nlm.zoo.weights import Arrays, assign_weights, get_weight_values

SAVE_EVERY_SECONDS = 60.0
MAX_SAVE_TIME_FRACTION = 0.03
LOG_EVERY_STEPS = 50


class Trainer(keras.callbacks.Callback):
    """Trains a model, from the checkpoint if there is one, and keeps the best epoch's weights.

    In a cluster, only the chief writes files and prints progress.
    """

    def __init__(
        self,
        adapter: TaskAdapter,
        checkpoint: Checkpoint,
        save_every: float | None,
        quiet: bool,
        is_chief: bool,
    ) -> None:
        super().__init__()
        model, training = adapter.model, adapter.config
        self.adapter = adapter
        self.training = training
        self.checkpoint = checkpoint
        self.save_every = save_every
        self.quiet = quiet or not is_chief
        self.is_chief = is_chief
        self.steps_per_epoch = len(self._create_batches(epoch=0))
        learning_rate = training.learning_rate or model.learning_rate
        training = dataclasses.replace(training, learning_rate=learning_rate)
        weights = model.trainable_weights
        is_replicated = bool(collectives.get_strategy(model))
        model.compile(create_optimizer(training, self.steps_per_epoch, weights, is_replicated))
        self._schedule = create_schedule(training, self.steps_per_epoch)
        self._last_save_time = time.monotonic()
        self._save_duration = 0.0
        parameter_count = sum(math.prod(weight.shape) for weight in weights)
        self._log_message(f"training {parameter_count:,} parameters on {adapter.describe_data()}")
        self._must_restore = checkpoint.path.exists()
        self.progress = checkpoint.restore(model) if self._must_restore else TrainerState()
        columns = ["epoch", "seconds", "learning_rate", "loss", adapter.monitor.name]
        columns.append(f"val_{adapter.monitor.name}")
        self._log = MetricsLog(checkpoint.output.path, columns, self.progress.log_size)

    def run(self, on_best: Callable[[], None]) -> None:
        if self._must_restore:
            self._resume()
        try:
            for epoch in range(len(self.progress.valid_scores), self.training.epochs):
                if self._run_epoch(epoch) and self.is_chief:
                    on_best()
        except FloatingPointError as error:
            path = self.checkpoint.path
            checkpoint_note = f". {path} holds the last good state" if path.exists() else ""
            raise ValueError(
                f"training diverged at step {self.progress.step}, where {error}; start a run with "
                f"a lower learning_rate{checkpoint_note}"
            ) from error
        finally:
            self._log.close()

    def _resume(self) -> None:
        adapter = self.adapter
        steps = self.steps_per_epoch * self.training.epochs
        self._log_message(
            f"resuming from {self.checkpoint.path} at step {self.progress.step} of {steps}"
        )
        if self.training.vary_windows:
            # The first window length gets a separate trace, whose rounding differs.
            adapter.model.fit(adapter.create_dataset(self._create_batches(epoch=0)[:1]), verbose=0)
            self.checkpoint.restore(adapter.model)

    def _run_epoch(self, epoch: int) -> bool:
        """Trains and validates one epoch, and returns whether it is the best so far."""
        history, adapter = self.progress.valid_scores, self.adapter
        title = f"epoch {epoch + 1}/{self.training.epochs}"
        logs, seconds = self._train_epoch(epoch, title)
        weights, score = self._validate_epoch(epoch)
        _check_finite(f"the validation {adapter.monitor.name}", score)
        history.append(score)
        is_best = adapter.monitor.find_best_index(history) == len(history) - 1
        if is_best:
            self.progress.best = weights
        self._write_log({**logs, f"val_{adapter.monitor.name}": score})
        self._save_checkpoint(adapter.model)
        name, report = adapter.monitor.name, [f"{seconds:,.0f} s"]
        if logs:
            training_name = self._get_displayed_name(logs)
            report.append(f"training {training_name} {format_score(logs[training_name])}")
        report.append(f"validation {name} {format_score(score)}")
        if is_best:
            report.append("the best so far")
        self._log_message(f"{title}: {', '.join(report)}")
        return is_best

    def _validate_epoch(self, epoch: int) -> tuple[Arrays, float]:
        """Returns the epoch's weights, averaged once averaging has begun, and their score."""
        variables = self.adapter.model.get_stored_weights()
        weights = current = get_weight_values(variables)
        averaged_count = epoch + 1 - max(0, self.training.epochs - self.training.averaged_epochs)
        if averaged_count > 0:
            mean = self.progress.average or current
            weights = {
                name: mean[name] + (current[name] - mean[name]) / averaged_count for name in mean
            }
            self.progress.average = weights
            assign_weights(variables, weights, "the average")
        score = self.adapter.compute_validation_score()
        if averaged_count > 0:
            assign_weights(variables, current, "the epoch")
        return weights, score

    def _create_batches(self, epoch: int) -> Sequence[Batch]:
        return self.adapter.create_batches(np.random.default_rng([self.training.seed, epoch]))

    def _train_epoch(self, epoch: int, title: str) -> tuple[dict[str, float], float]:
        """Returns the epoch's logs and its duration in seconds."""
        steps = self.steps_per_epoch
        completed = self.progress.step - epoch * steps
        if completed == steps:
            self._must_restore = False
            return {}, 0.0
        start_time = time.monotonic()
        adapter = self.adapter
        dataset = adapter.create_dataset(self._create_batches(epoch)[completed:])
        disable = self.quiet or None  # None shows the bar on a terminal only.
        with tqdm(
            desc=title, total=steps, initial=completed, leave=False, disable=disable
        ) as self._progress_bar:
            history = adapter.model.fit(dataset, verbose=0, callbacks=[self]).history
        logs = {name: history[name][0] for name in ("loss", self._get_displayed_name(history))}
        return logs, time.monotonic() - start_time

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._must_restore:  # Again, because `fit` has just cleared the recurrent state.
            self.checkpoint.restore(self.adapter.model)
            self._must_restore = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        _check_finite("the loss", logs["loss"])
        self.progress.step += 1
        metric_name = self._get_displayed_name(logs)
        self._progress_bar.set_postfix_str(
            f"{metric_name} {format_score(logs[metric_name])}", refresh=False
        )
        self._progress_bar.update()
        if self.progress.step % LOG_EVERY_STEPS == 0 and self.progress.step % self.steps_per_epoch:
            self._write_log({name: logs[name] for name in ("loss", metric_name)})
        interval = self.save_every
        if interval is None:
            interval = max(SAVE_EVERY_SECONDS, self._save_duration / MAX_SAVE_TIME_FRACTION)
        if time.monotonic() - self._last_save_time >= interval:
            # On JAX, `self.model` fetches the weights from the compiled step.
            self._save_checkpoint(self.model)

    def _get_displayed_name(self, logs: dict[str, Any]) -> str:
        """A monitored score, such as a correlation, need not be a training metric."""
        name: str = self.adapter.monitor.name
        return name if name in logs else "loss"

    def _write_log(self, values: dict[str, float]) -> None:
        if not self.is_chief:
            return
        step = self.progress.step
        seconds = self.progress.seconds + time.monotonic() - self._last_save_time
        step_values = {"epoch": step / self.steps_per_epoch, "seconds": seconds}
        step_values["learning_rate"] = float(self._schedule(step - 1))
        self._log.write(step, step_values | values)
        self.progress.log_size = self._log.size

    def _save_checkpoint(self, model: keras.Model) -> None:
        if not self.is_chief:
            return
        now = time.monotonic()
        self.progress.seconds += now - self._last_save_time
        self._last_save_time = now
        self.checkpoint.save(model, self.progress)
        self._save_duration = time.monotonic() - now

    def _log_message(self, message: str) -> None:
        if not self.quiet:
            print(message, file=sys.stderr, flush=True)


def _check_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise FloatingPointError(f"{name} is {value}")
