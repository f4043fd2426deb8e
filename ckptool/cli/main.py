"""The start and the end of the `ckptool` process."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and end the process with its exit code."""
    # Our own threads share out the work, so those of BLAS would only cost time to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Listings make many objects and few cycles. With the default thresholds, the collector would sweep them all
    # again and again.
    gc.set_threshold(1_000_000, 20, 100)
    # These come only now, so that the collector does not sweep what they define either.
    from ckptool.cli import signals
    from ckptool.cli.program import run_named_command
    from ckptool.render.messages import install_log_handler
    from ckptool.storage import standard_streams

    signals.install_handlers()
    standard_streams.use_utf8()
    standard_streams.outlive_terminal()
    install_log_handler()
    exit_code = run_named_command()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # All files are closed by now. A normal exit would tear down every object, and wait for any thread that still reads.
    os._exit(exit_code)
