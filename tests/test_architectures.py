"""Real architectures against PyTorch."""

import pytest
import torch

import zoo
from harness import assert_close, assert_same_distribution


def check_against_pytorch(lab, path, model, inputs, *options):
    files = {name: lab.array(x) for name, x in inputs.items()}
    options = ("--output", "0", *options)
    expected = zoo.first_output(model.eval()(**inputs))
    assert_close(lab.run(path, files, "--no-dropout", *options).mean, expected, 1e-3)
    results = lab.run(path, files, "--samples", 600, "--save-samples", *options)
    assert_same_distribution(results, zoo.sample_in_pytorch(model, inputs, 600))
    assert results.summary["work"]["tile_samples"] > 1
    divided = lab.samples(path, files, 5, "--batch-size", 1, *options, ranks=2)
    assert_close(divided, results.samples[:5], 1e-3)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_export(lab, name):
    model, inputs = zoo.MODELS[name]()
    check_against_pytorch(lab, lab.export(model, inputs), model, inputs)


@pytest.mark.parametrize(
    ("name", "n_rows"),
    [
        ("vit", 1),
        ("swin", 2),
        ("bert", 1),
        ("convnext", 3),
        ("encoder, sequence first", 1),
        ("multihead attention alone", 2),
        ("lstm", 1),
    ],
)
def test_fixed_batch_in_train_mode(lab, name, n_rows):
    model, inputs = zoo.MODELS[name]()
    program = torch.export.export(model.train(), (), {key: x[:n_rows] for key, x in inputs.items()})
    check_against_pytorch(lab, lab.save(program), model, inputs)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["encoder", "multihead attention alone", "lstm"])
def test_scripted(lab, name, is_training):
    model, inputs = zoo.MODELS[name]()
    check_against_pytorch(lab, lab.save(torch.jit.script(model.train(is_training))), model, inputs)


@pytest.mark.parametrize(
    ("name", "is_training"),
    [("unet", False), ("unet", True), ("encoder", True), ("gru, both ways", False)],
)
def test_traced(lab, name, is_training):
    model, inputs = zoo.MODELS[name]()
    traced = torch.jit.trace(model.train(is_training), inputs["x"], check_trace=False)
    check_against_pytorch(
        lab, lab.save(traced), model, inputs, *([] if is_training else ["--sites=*"])
    )


@pytest.mark.parametrize("name", ["unet", "encoder"])
def test_decomposed_in_train_mode(lab, name):
    model, inputs = zoo.MODELS[name]()
    program = torch.export.export(model.train(), (inputs["x"],)).run_decompositions()
    check_against_pytorch(lab, lab.save(program), model, inputs)


@pytest.mark.parametrize(
    "name", ["bert", "bert, eager attention alone", "encoder", "multihead attention alone"]
)
def test_eval_mode_attention_needs_its_rate(lab, name):
    model, inputs = zoo.MODELS[name]()
    path = lab.save(torch.export.export(model.eval(), (), inputs))
    assert "--attention-dropout" in lab.refusal(path, inputs)
    rate = {"encoder": 0.2, "multihead attention alone": 0.4}.get(name, 0.3)
    assert "no dropout rate" in lab.refusal(path, inputs, "--sites=*")
    sites = ["--sites=*"]
    if name == "bert":  # The result of this dropout has several uses.
        assert "It has several" in lab.refusal(path, inputs, *sites, "--attention-dropout", rate)
        sites.append("--skip-sites=bert.embeddings.dropout")
    given = lab.samples(path, inputs, 8, *sites, "--attention-dropout", rate)
    assert_close(given, lab.samples(lab.export(model, inputs), inputs, 8, *sites), 1e-3)


@pytest.mark.parametrize("name", ["bert", "encoder"])
def test_attention_that_was_left_in_eval_mode_is_refused(lab, name):
    model, inputs = zoo.MODELS[name]()
    for module in model.modules():
        module.training = isinstance(module, torch.nn.Dropout)
    assert "--attention-dropout" in lab.refusal(
        lab.save(torch.export.export(model, (), inputs)), inputs
    )


class AttentionWithoutDropout(torch.nn.Dropout):
    def forward(self, x):
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return torch.nn.functional.dropout(attended, 0.5, self.training)


def test_attention_that_never_had_dropout_needs_no_rate(lab):
    model, x = AttentionWithoutDropout(), torch.randn(2, 5, 4)
    expected = lab.samples(lab.export(model, x), x, 4)
    for path in (
        lab.torch_export(model, x),
        lab.save(torch.jit.trace(model, x, check_trace=False)),
    ):
        assert_close(lab.samples(path, x, 4), expected)
