"""The Python package."""

import copy
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import dropcast
import zoo
from harness import Function, assert_close, assert_same_distribution, mlp


def test_export_leaves_the_model_and_the_generator_as_they_were(lab):
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12)), mlp()).train()
    model[1][3].eval()
    x = torch.randn(1, 12)
    before, modes, generator = (
        copy.deepcopy(model.state_dict()),
        [m.training for m in model.modules()],
        torch.get_rng_state(),
    )
    path = lab.export(model, x)
    assert [m.training for m in model.modules()] == modes
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(lab.run(path, x, "--no-dropout").mean, model.eval()(x))


def test_the_file_holds_none_of_the_example(lab):
    x = torch.full((2, 12), 1234.5678)
    with zipfile.ZipFile(lab.export(mlp(), x)) as archive:
        assert not any(x[0].numpy().tobytes() in archive.read(name) for name in archive.namelist())


def test_dropout_that_only_training_calls_is_kept_and_an_auxiliary_head_is_not(lab):
    inner = Function(lambda m, x: m.drop(x) if m.training else x, drop=nn.Dropout())
    model = Function(
        lambda m, x: (m.inner(x), m.aux(x)) if m.training else m.inner(x), inner=inner, aux=mlp()
    )
    x = torch.randn(3, 12)
    results = lab.run(lab.export(model, x), x, "--samples", 1000)
    assert_same_distribution(results, zoo.sample_in_pytorch(inner, {"x": x}, 1000))


def test_export_refuses_other_training_behaviour(lab):
    model = Function(lambda m, x: nn.functional.dropout(x, 0.5) * 2 if m.training else x)
    with pytest.raises(dropcast.ExportError, match="differs from eval"):
        lab.export(model, torch.randn(2, 4))
    assert not list(lab.folder.iterdir())


def test_run_returns_mapped_arrays(lab):
    model, x, y = mlp(), torch.randn(20, 12), torch.randint(5, (20,))
    results = dropcast.run(
        model,
        x.double().numpy(),
        labels=y,
        task="classification",
        samples=12,
        save_samples=True,
        ranks=2,
        device="cpu",
    )
    assert isinstance(results.mean, np.memmap)
    assert_close(
        results.samples, lab.samples(lab.export(model, x), x, 12, "--task", "classification")
    )
    assert results.summary["metrics"]["accuracy"] == np.mean(results.prediction == y.numpy())
    assert len(results.summary["ranks"]) == 2


def test_run_takes_named_inputs_and_raises_the_programs_message(lab):
    model, inputs = zoo.bert()
    assert dropcast.run(model, inputs, out=lab.path()).mean.shape == (3, 4)
    with pytest.raises(dropcast.RunError, match="matches no dropout site") as error:
        dropcast.run(mlp(), torch.randn(2, 12), sites="head")
    assert error.value.exit_code == 2
