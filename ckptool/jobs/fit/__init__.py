"""Finds, from headers alone, what would make transformers' `from_pretrained` fail or fill in random weights.

`job.py` says which checkpoints are judged, `wrappers.py` judges what stands around the model's names, and
`rules.py` its tensors. A rule speaks only where the config promises something and it knows the names' form.
"""

from ckptool.jobs.fit.job import find_misfits, list_misfits, list_shapes
from ckptool.jobs.fit.misfit import Misfit

__all__ = ["Misfit", "find_misfits", "list_misfits", "list_shapes"]
