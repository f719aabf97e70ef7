"""Run jobs in a child process, and keep a results file that is true at every moment.

A job is a generator that yields a dict for each result, with a "failure" if the result is wrong.
It also fails if it raises, crashes, runs out of time or gives a RuntimeWarning, which is how
torchimpute says that a kernel fell back on torch. The next job then gets a new process.
"""

import json
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

STARTING = 30  # extra seconds for a job that has to start a new process and import torch


class Job(NamedTuple):
    function: Callable
    seconds: float  # until it is stopped

    @property
    def name(self):
        return self.function.__name__


class Worker:
    """A child process that runs one job after another."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end,))
        self.process.start()
        other_end.close()  # so that a crash reads as the end of the pipe

    def results(self, function, argument, seconds):
        deadline = time.monotonic() + seconds
        try:
            self.pipe.send((function, argument))
            while time.monotonic() < deadline and self.pipe.poll(deadline - time.monotonic()):
                if (result := self.pipe.recv()) is None:
                    return
                yield result
            yield {"failure": f"stopped after {seconds:.0f} s"}
        except (EOFError, ConnectionError):
            self.process.join(5)
            yield {"failure": f"its process ended with status {self.process.exitcode}"}

    def stop(self):
        self.process.kill()
        self.process.join(5)


def serve(pipe):
    def report(message, category, *_):
        kind = "failure" if issubclass(category, RuntimeWarning) else "warning"
        pipe.send({kind: str(message)})

    warnings.showwarning = report
    while True:
        function, argument = pipe.recv()
        try:
            for result in function(argument):
                pipe.send(result)
        except Exception:
            pipe.send({"failure": traceback.format_exc()})
        pipe.send(None)


def run(jobs, argument, path, seconds):
    """Call each job with `argument`, for `seconds` in all. Returns whether every one passed.

    A job is on file as failed until it has passed, so the file is right even if this process dies.
    """
    deadline, worker = time.monotonic() + seconds, None
    records = {job.name: {"status": "FAILED: not started", "results": []} for job in jobs}
    save(records, path)
    try:
        for job in jobs:
            start, record = time.monotonic(), records[job.name]
            if start >= deadline:
                break
            limit = min(job.seconds + (0 if worker else STARTING), deadline - start)
            worker = worker or Worker()
            record["status"] = "FAILED: not finished"
            save(records, path)
            for result in worker.results(job.function, argument, limit):
                record["results"].append(result)
                save(records, path)
                print(f"{job.name}: {describe(result)}", flush=True)
            failures = [result["failure"] for result in record["results"] if "failure" in result]
            record["status"] = f"FAILED: {last_line(failures[0])}" if failures else "passed"
            record["seconds"] = round(time.monotonic() - start, 1)
            save(records, path)
            if failures:
                worker.stop()
                worker = None
    finally:
        if worker:
            worker.stop()
    print()
    for name, record in records.items():
        print(f"{name:10}{record.get('seconds', 0):6.1f} s  {record['status']}")
    return all(record["status"] == "passed" for record in records.values())


def save(records, path):
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(records, indent=1) + "\n")
    draft.replace(path)


def describe(result):
    words = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result.items()
    )
    return ", ".join(words).removeprefix("what ")


def last_line(text):
    return text.strip().rpartition("\n")[2]
