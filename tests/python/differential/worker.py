"""Runs cases in a process of its own, as a fault in a kernel spoils all that follows it."""

import traceback
from typing import NamedTuple


class Outcome(NamedTuple):
    seed: int
    operation: str | None = None
    algorithm: str | None = None
    failure: str | None = None
    """Its first line is the message."""
    description: str = ""
    is_refusal: bool = False


def work(seeds, device, pipe):
    """Sends the outcome of each seed in turn, and whether this process can go on."""
    import torch

    from .case import Case

    torch.set_num_threads(1)
    for seed in seeds:
        case = Case(seed, device)
        try:
            case.run()
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            failure, is_refusal = f"{message}\n{traceback.format_exc()}", isinstance(error, (ValueError, TypeError))
            outcome = Outcome(seed, case.operation, case.algorithm, failure, str(case), is_refusal)
            try:
                torch.ones(1, device=device).item()
            except RuntimeError:
                pipe.send((outcome, False))
                return
        else:
            outcome = Outcome(seed, case.operation, case.algorithm)
        pipe.send((outcome, True))
