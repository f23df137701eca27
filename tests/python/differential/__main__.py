"""Runs seeded differential cases, and sums them up. `--first SEED --cases 1` shows one failure in full."""

import argparse
import multiprocessing
import re
import sys
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from differential.worker import Outcome, work  # noqa: E402

MOST_GROUPS = 12


class Job:
    """A process, and the seeds that it has yet to answer for."""

    def __init__(self, context, seeds, device):
        self.seeds, self.heard = seeds, time.monotonic()
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(seeds, device, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def next_outcome(self, patience):
        """Returns it, or None if there is none yet, and whether the process can go on."""
        if not self.pipe.poll():
            if time.monotonic() - self.heard < patience:
                return None, True
            return Outcome(self.seeds[0], failure="the worker hung"), False
        self.heard = time.monotonic()
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            return Outcome(self.seeds[0], failure=f"the worker died with status {self.process.exitcode}"), False


def outcomes(options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    seeds, end = range(options.first, options.first + options.cases), time.monotonic() + options.seconds
    jobs = [Job(context, seeds[job :: options.jobs], options.device) for job in range(min(options.jobs, len(seeds)))]
    while jobs and time.monotonic() < end:
        wait([job.pipe for job in jobs], timeout=1)
        for job in list(jobs):
            outcome, goes_on = job.next_outcome(options.patience)
            if outcome:
                job.seeds = job.seeds[1:]
                yield outcome
            if not (goes_on and job.seeds):
                job.process.kill()
                jobs.remove(job)
                jobs += [Job(context, job.seeds, options.device)] if job.seeds else []
    for job in jobs:
        job.process.kill()
        if (silence := time.monotonic() - job.heard) > 10:
            print(f"seed {job.seeds[0]} had run for {silence:.0f} s when the time was up")


def _tally(names):
    return ", ".join(f"{name} {count}" for name, count in Counter(names).most_common()) or "none"


def summarise(done, seconds):
    failed, groups = sorted(outcome for outcome in done if outcome.failure), defaultdict(list)
    refusals = sum(outcome.is_refusal for outcome in failed)
    print(f"{len(done)} cases in {seconds:.0f} s: {len(failed)} failed, of which {refusals} were refused")
    print("operations:", _tally(outcome.operation for outcome in done))
    algorithms = [outcome.algorithm.split("_") for outcome in done if outcome.algorithm]
    print("families:", _tally(family for family, *_ in algorithms))
    words = (re.match("bf16|[a-z]*", part)[0] for _, *parts in algorithms for part in parts)
    print("variants:", _tally(word for word in words if word not in ("", "then")))
    for outcome in failed:
        message = re.sub(r"\[.*\]|\b\d[\w.+-]*", "#", re.sub(r": \d+ of .*", "", outcome.failure.splitlines()[0]))
        groups[message, (outcome.algorithm or str(outcome.operation)).split("_")[0]].append(outcome)
    for number, ((message, family), members) in enumerate(sorted(groups.items(), key=lambda group: -len(group[1]))):
        print(f"{len(members)} x {family}: {message[:120]}: seeds", *(outcome.seed for outcome in members[:8]))
        if number < MOST_GROUPS:
            first = members[0]
            print(f"    {first.description[:420]}\n    {first.failure.splitlines()[0][:240]}")
    if len(done) == len(failed) == 1:
        print(failed[0].description, failed[0].failure, sep="\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a case has hung")
    parser.add_argument("--log", type=Path, help="a file for every failure in full")
    options, start = parser.parse_args(), time.monotonic()
    done = list(outcomes(options))
    failed = summarise(done, time.monotonic() - start)
    if options.log:
        options.log.write_text("".join(f"{o.description or f'seed {o.seed}'}\n{o.failure}\n" for o in failed))
    return 1 if failed or not done else 0


if __name__ == "__main__":
    sys.exit(main())
