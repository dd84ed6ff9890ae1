"""Runs many random models, each saved in six ways, and counts what becomes of the files.

python tests/many_models.py FOLDER FIRST_SEED N_MODELS. Files that FOLDER has are used again.
"""

import collections
import logging
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

import dropcast
import random_models
from harness import PROGRAM
from random_judge import RefusedError, Truth, judge, keeps_its_draws_in_eval_mode

BUILD = PROGRAM.parents[1]


class Jobs:
    """Ranks that stay up, under mpirun, with the verifier on."""

    def __init__(self, ranks):
        self.ranks, self.process = ranks, None

    def run(self, words):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                [BUILD / "many/dropcast-mpirun", "-n", str(self.ranks)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env={**os.environ, "DROPCAST_TEST_VERIFY": "1" if self.ranks == 1 else ""},
            )
        print(*words, sep="\t", file=self.process.stdin, flush=True)
        code, _, message = self.process.stdout.readline().strip().partition(" ")
        if code == "2":
            raise RefusedError(message)
        if not code:
            self.process.wait()
        assert code == "0", message or "the job has crashed"


def try_model(seed, folder, jobs):
    model, rows = random_models.make_model(seed, folder)
    truth = Truth(model, rows)
    holds_all_draws = keeps_its_draws_in_eval_mode((folder / f"model_{seed}.py").read_text())
    for name, tensor in rows.items():
        np.save(folder / name, tensor)
    inputs = [f"--input={name}={folder / name}.npy" for name in rows]
    for way in random_models.WAYS:
        path = folder / f"{way}.pt2"

        def run(*options, ranks=1, path=path):
            out = folder.parent / f"out-{os.getpid()}-{ranks}"
            words = ["run", "--model", path, *inputs, "--out", out, "--overwrite", "--quiet"]
            jobs[ranks].run([*words, "--device", "cpu", "--threads", 1, *options])
            return dropcast.Results(out)

        try:
            if not path.exists():
                random_models.save(way, model, rows, path, seed)
        except Exception:
            yield "not saved"
            continue
        try:
            yield judge(run, truth, way, holds_all_draws)
        except (AssertionError, RefusedError):
            print(f"{seed} {way}: {traceback.format_exc(-2)[-1500:]}", flush=True)
            yield "FAILED"


def main(root, first, n_models):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    subprocess.run(["cmake", "--build", BUILD, "--target", "many_jobs"], check=True)
    jobs, counts = {ranks: Jobs(ranks) for ranks in (1, 2)}, collections.Counter()
    for seed in range(first, first + n_models):
        folder = root / str(seed)
        folder.mkdir(parents=True, exist_ok=True)
        counts.update(try_model(seed, folder, jobs))
    print(dict(counts))
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
