"""Lightning's trainer: the options of it that apply, and running it without noise or side effects."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from scvi.train import Trainer

from mufacet._model.options import check_known, defaults_of

# Lightning sees a shard of steps as one batch, with no validation and no optimiser, so its other options cannot work.
APPLICABLE = (
    "strategy",
    "num_nodes",
    "plugins",
    "callbacks",
    "logger",
    "profiler",
    "default_root_dir",
    "max_time",
    "min_epochs",
    "early_stopping",
    "early_stopping_monitor",
    "early_stopping_min_delta",
    "early_stopping_patience",
    "early_stopping_warmup_epochs",
    "early_stopping_mode",
    "enable_progress_bar",
    "progress_bar_refresh_rate",
    "simple_progress_bar",
)


def check_trainer_options(call: str, options: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse options that are neither among a call's ``own`` nor have an effect on this trainer."""
    defaults = defaults_of(*Trainer.__bases__, Trainer)
    check_known(call, options, {**own, **defaults})
    for name, value in options.items():
        if name not in own and name not in APPLICABLE and value != defaults[name]:
            raise ValueError(
                f"{name}={value!r} does not apply, because scMCs takes its own steps, at its own precision and with "
                "its own held-out cells. Leave it out: max_epochs, max_time and early_stopping limit training, and "
                "model.save keeps a model."
            )
    if any(isinstance(callback, Checkpoint) for callback in _callbacks(options)):
        raise ValueError("A checkpoint would lack the clusters and imputation. Leave it out, and call model.save.")


def run_trainer(
    plan: LightningModule, device: torch.device, n_epochs: int, n_shards: int, options: Mapping[str, Any]
) -> Trainer:
    """Train a plan. An interrupt ends training early, and not the program."""
    settings = {"logger": False, "early_stopping_monitor": "train_loss", **options, "callbacks": _callbacks(options)}
    settings.setdefault("enable_progress_bar", False)
    if settings.get("devices") == 1 and not {"strategy", "num_nodes", "plugins"} & set(options):
        # One device is one process, also inside a SLURM job of several tasks, which Lightning would try to join.
        settings["plugins"] = [LightningEnvironment()]
    # With a validation due in each epoch, and none to run, callbacks act at the end of the training epoch.
    settings |= {"check_val_every_n_epoch": 1, "benchmark": None, "use_distributed_sampler": False}
    with _quiet_lightning(), _own_interrupt_handler():
        if not options.get("early_stopping"):
            warnings.filterwarnings("ignore", "early_stopping was automatically disabled")
        trainer = Trainer(accelerator=device.type, max_epochs=n_epochs, **settings)
        try:
            trainer.fit(plan, train_dataloaders=range(n_shards))
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
    return trainer


def _callbacks(options: Mapping[str, Any]) -> list[Callback]:
    """Give a new list, because scvi-tools appends to the one that it gets."""
    given = options.get("callbacks") or []
    return [given] if isinstance(given, Callback) else list(given)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.pytorch.{name}") for name in ("utilities.rank_zero", "accelerators.cuda")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def _own_interrupt_handler() -> Iterator[None]:
    """Undo Lightning's ignoring of all interrupts after the first, which would leave a notebook deaf to them."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)
