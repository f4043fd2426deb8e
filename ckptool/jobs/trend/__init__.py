"""Follows a training run's loss and norms from step to step, and tells when and where the run went wrong.

A step takes four forms on its way, which `job.py` leads it along:

- a `RunStep` is its files and its place in the run (`discovery/run_steps.py`);
- an `OpenedStep` has its headers read;
- a `Reading` is what a scan of it found and the trainer logged (`log.py`). A state keeps that (`history.py`);
- a `TrendStep` has rows with alerts (by the rules in `loss.py` and `growth.py`), which `verdict.py` sums up.

With `follow`, `follower.py` decides when a step is ready to be read. In this package a *run* is a training run, and
its *series* is the text that tells it from other runs. The `Run` that says how to run the job is `run_options`.
"""
