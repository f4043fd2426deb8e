"""`info` says what a checkpoint is: its model, its size, its training step, its files and its metadata."""

from ckptool.jobs.info.job import info
from ckptool.jobs.info.results import Adapter, Info, InfoRow, Model, OptimizerState, Training
from ckptool.jobs.ls import Totals

__all__ = ["Adapter", "Info", "InfoRow", "Model", "OptimizerState", "Totals", "Training", "info"]
