"""A slice of the random models that tests/many_models.py runs by the thousand."""

import pytest

import dropcast
import random_models
from harness import MOCK_PROGRAM, PROGRAM, Lab
from random_judge import RefusedError, Truth, judge, keeps_its_draws_in_eval_mode

WAYS = list(random_models.WAYS)


@pytest.mark.parametrize(("seed", "way"), [(seed, WAYS[seed % 6]) for seed in range(1000, 1030)])
def test_a_random_model_is_sampled_as_in_pytorch(tmp_path, monkeypatch, seed, way):
    monkeypatch.setenv("DROPCAST_TEST_VERIFY", "1")
    lab = Lab(tmp_path, MOCK_PROGRAM if MOCK_PROGRAM.exists() else PROGRAM)
    model, rows = random_models.make_model(seed, tmp_path)
    path = random_models.save(way, model, rows, lab.path(".pt2"), seed)

    def run(*options, ranks=1):
        out = lab.path()
        process = lab.call(path, rows, "--device", "cpu", *options, ranks=ranks, out=out)
        if process.returncode == 2:
            raise RefusedError(process.stderr)
        assert process.returncode == 0, process.stderr
        return dropcast.Results(out)

    source = (tmp_path / f"model_{seed}.py").read_text()
    verdict = judge(run, Truth(model, rows), way, keeps_its_draws_in_eval_mode(source))
    assert verdict != "refused" or way == "eval"
