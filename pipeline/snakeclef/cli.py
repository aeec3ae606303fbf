"""The command line: run a command, and turn what goes wrong into a message and an exit code."""

import io
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NoReturn

from snakeclef.commands.parser import create_parser
from snakeclef.console import is_first_rank, under_torchrun
from snakeclef.errors import InputError, RunError, Stopped
from snakeclef.stopping import interrupting_on_sigterm

# Known by their text, since torch, gloo and safetensors wrap the system's error in their own.
SYSTEM_FAILURES = {
    "</torch_": "Shared memory (/dev/shm) is full: give Docker --shm-size=8g, or a run --set hardware.workers=0.",
    "No space left": "The disk is full: make room.",
    "Disk quota exceeded": "The disk quota is used up: make room.",
    "CUDA out of memory": "A GPU is out of memory: free it, or train with a smaller size or backbone.",
    "MPS backend out of memory": "Apple's GPU is out of memory: free it, or give a run a lower hardware.card_batch.",
    "Timed out waiting": "A rank hangs, and the others have given up waiting for it.",
    "closed by peer": "Another rank has stopped: see its message.",
    ": Broken pipe": "Another rank has stopped: see its message.",
    "reset by peer": "Another rank has stopped: see its message.",
}
GOES_ON = "All that was saved is whole, and the same command goes on from there."
WITHOUT_TORCH = "{} needs {}, which this install lacks. In a clone and a new environment: pip install ."


def run_script(method: Callable[[Any], object]) -> NoReturn:
    """Run the stage that this method belongs to, with its inputs from the flags and from the stages before it."""
    if method.__module__ != f"snakeclef.stages.{method.__name__}":  # torchrun's ranks would not know of another.
        sys.exit("snakeclef: to change a stage, edit its function in snakeclef/stages/, and do not wrap it.")
    sys.exit(main([method.__name__, *sys.argv[1:]]))


def main(arguments: Sequence[str] | None = None) -> int:
    options = create_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows writes to a file or a pipe in an 8-bit code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", ".* could be decompression bomb")  # `imaging` has a limit of its own.
    resumes = options.command not in ("identify", "explain", "serve")
    try:
        with interrupting_on_sigterm():
            return int(options.action(options) or 0)
    except KeyboardInterrupt:
        if getattr(options, "lock_is_held", False):
            # Our torchrun ends a rank this way when another has crashed, which must not pass for a clean stop.
            signal.raise_signal(signal.SIGTERM)
        failure: RunError = Stopped() if resumes else RunError("Stopped.")
    except RunError as error:
        failure = error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and not find_spec("torch"):
            print(f"snakeclef: {WITHOUT_TORCH.format(options.command, error.name)}", file=sys.stderr)
            return InputError.exit_code
        told = f"{error} {error.__context__}"
        if not (advice := next((advice for sign, advice in SYSTEM_FAILURES.items() if sign in told), None)):
            if under_torchrun():
                traceback.print_exc()
                os._exit(1)
            raise
        failure = RunError(f"{advice} {GOES_ON}" if resumes else advice)
    if not is_first_rank():
        time.sleep(5)  # If the first rank has the same news, torchrun ends this one before it repeats it.
    is_our_rank_stopped = isinstance(failure, Stopped) and getattr(options, "lock_is_held", False)
    if str(failure) and not is_our_rank_stopped:  # The process that started the rank says that itself.
        # A loader's worker puts its traceback before the message.
        print(f"snakeclef: {str(failure).rpartition('errors.InputError: ')[2].strip()}", file=sys.stderr, flush=True)
    if under_torchrun():
        # An orderly exit would wait for the other ranks, which may wait for this one.
        os._exit(Stopped.rank_exit_code if is_our_rank_stopped else failure.exit_code)
    return failure.exit_code
