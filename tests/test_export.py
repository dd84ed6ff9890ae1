"""dropcast.export holds every draw of training mode, or says which module it can't."""

import copy
import random
import time
import zipfile

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import dropcast
import zoo
from harness import Function, assert_close, assert_same_distribution, call

X = torch.linspace(-3, 3, 30).view(5, 6)


def around(layer):
    """An ordinary dropout stands beside the layer, so that a lost draw would not show as none."""
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), layer, nn.Dropout(0.05), nn.Linear(16, 3))


def while_training(function, **parts):
    return Function(lambda m, h: function(m, h) if m.training else h, **parts)


def check(lab, model, one_pass=None, x=X, **options):
    """The model stays as it is, and the file has its distribution in training mode."""
    before = copy.deepcopy(model.state_dict())
    path = lab.export(model, x, **options)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    one_pass = one_pass or model.train()
    results = lab.run(path, x, "--samples", 1500)
    with torch.no_grad():
        assert_same_distribution(results, torch.stack([one_pass(x) for _ in range(1500)]))
    return results


class Adapter(nn.Module):
    """eval() folds the branch with dropout into the weights."""

    def __init__(self):
        super().__init__()
        self.base, self.drop = nn.Linear(16, 16), nn.Dropout(0.3)
        self.delta, self.is_folded = nn.Parameter(torch.randn(16, 16) / 2), False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.base.weight.data += -self.delta.data if mode else self.delta.data
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, h):
        return self.base(h) if self.is_folded else self.base(h) + F.linear(self.drop(h), self.delta)


class Bayesian(nn.Module):
    def __init__(self, scratch):
        super().__init__()
        self.centre, self.scratch = nn.Parameter(torch.randn(16, 16) / 4), scratch
        self.noise, self.weight = nn.Buffer(torch.zeros(16, 16)), None

    def forward(self, h):
        self.scratch(self.noise).normal_()
        self.weight = self.centre + 0.2 * self.noise
        return F.linear(h, self.weight)


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = lambda h: F.dropout(h, 0.5, self.training)

    def forward(self, h):
        return self.step(h)


class WeightDrop(nn.Dropout):
    pass


def dropped_weights():
    layer = nn.Linear(16, 16)
    return nn.utils.parametrize.register_parametrization(layer, "weight", WeightDrop(0.3))


def squared(_, h):
    h = F.dropout(h, 0.3) + 1
    h **= 2
    return h


LAYERS = {
    "folded by eval()": Adapter,
    "noise in a buffer": lambda: Bayesian(lambda noise: noise),
    "noise in its data": lambda: Bayesian(lambda noise: noise.data),
    "a closure": Closing,
    "a parametrisation": dropped_weights,
    "off in both modes": lambda: Function(lambda m, h: F.dropout(h, 0.5, m.training and False)),
    "a flag passed down": lambda: Function(
        lambda m, h: m.inner((h, m.training)),
        inner=Function(lambda m, x: F.dropout(x[0], 0.5, x[1])),
    ),
    "a rate by mode": lambda: Function(lambda m, h: F.dropout(h, 0.5 if m.training else 0.1)),
    "scaled while training": lambda: while_training(lambda m, h: 2 * h),
    "a random slope": lambda: nn.Sequential(nn.Linear(16, 16), nn.RReLU(0.1, 0.9)),
    "a power in place": lambda: Function(squared),
    "a power by len": lambda: Function(lambda m, h: h.view(len(h), 4, -1).softmax(2).flatten(1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_file_is_the_module_in_training_mode(lab, name):
    check(lab, around(LAYERS[name]()).eval())


def test_a_draw_for_a_loss_alone_is_left_out(lab):
    def forward(m, x):
        loss = torch.randperm(5).sum() + torch.randn_like(x).mean() if m.training else None
        return F.dropout(m.body(x), 0.2, m.training), loss

    model = Function(forward, body=around(nn.Identity()))
    results = check(lab, model, lambda x: model.train()(x)[0])
    assert [site["kind"] for site in results.summary["sites"]] == ["element"] * 2
    assert list(results.summary["output_files"]) == ["0"]


def test_the_outputs_are_those_of_eval(lab):
    body = around(nn.Identity())
    model = Function(lambda m, x: m.body(x) if m.training else m.body(x).softmax(1), body=body)
    check(lab, model, lambda x: body.train()(x).softmax(1))


def test_a_last_dropout_that_is_always_on(lab):
    check(lab, Function(lambda m, x: F.dropout(m.layer(x)), layer=nn.Linear(6, 3)))


def test_a_norm_of_the_users_own_is_frozen(lab):
    norm = Function(
        lambda m, h: F.batch_norm(h, m.mean, m.variance, training=m.training),
        mean=nn.Buffer(torch.rand(16)),
        variance=nn.Buffer(torch.rand(16) + 1),
    )
    model = around(norm).train()
    norm.eval()
    check(lab, model, model)


def test_a_model_that_wants_targets_while_training(lab):
    def forward(m, x):
        assert not m.training, "targets are needed"
        return m.body(x)

    model = Function(forward, body=around(nn.Identity()))
    results = check(lab, model, model.body.train())
    assert [kept["module"] for kept in results.summary["kept_in_eval"]] == [""]


def cached(m, h):
    if m.mask is None:
        m.mask = torch.empty(1, 16).bernoulli_(0.5) * 2
    return h * m.mask


def scheduled(m, h):
    m.step += 1
    return F.dropout(h, min(0.5, m.step / 1e6))


def seeding(_, h):
    torch.manual_seed(0)
    return F.dropout(h)


def by_the_clock():
    return np.random.default_rng(time.time_ns())


RARELY = np.random.default_rng(0)
UNHELD = {
    "Python or NumPy": lambda _, h: h * torch.from_numpy(np.random.rand(16) < 0.5),
    "draws with Python": lambda _, h: h * (0 if random.random() < 1e-9 else 1),
    "NumPy, which": lambda _, h: h * (0 if RARELY.random() < 1e-9 else 1),
    "generator does not decide": lambda _, h: h * by_the_clock().random(),
    "branches on a draw": lambda _, h: h if torch.rand([]) < 0.5 else h.tanh(),
    "keeps a draw": cached,
    "changes its step": scheduled,
    "draws with randperm": lambda _, h: h * (torch.randperm(16) < 8),
    "_standard_gamma": lambda _, h: h * torch.distributions.Gamma(h + 1, 1).sample(),
    "generator of its own": lambda _, h: h * torch.rand(16, generator=torch.Generator()),
    "sets the seed": seeding,
}


@pytest.mark.parametrize("cause", UNHELD)
def test_what_a_graph_cannot_hold_is_refused_with_a_remedy_that_works(lab, cause):
    model = around(while_training(UNHELD[cause], mask=None, step=0))
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        RARELY.bit_generator.state,
    )
    with pytest.raises(dropcast.ExportError) as error:
        lab.export(model, X)
    assert generators == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        RARELY.bit_generator.state,
    )
    what, where, remedy = str(error.value).splitlines()
    assert what.startswith("2 (Function) ")
    assert cause in what
    assert ".py:" in where
    assert remedy.endswith("keep_eval=['2']")
    assert not list(lab.folder.iterdir())
    model.train()[2].eval()
    results = check(lab, model, model, keep_eval=["2"])
    assert results.summary["kept_in_eval"] == [{"module": "2", "why": "keep_eval"}]


@pytest.mark.parametrize(
    "generator", [np.random.default_rng, np.random.RandomState, random.Random, random.SystemRandom]
)
def test_a_new_generator_is_refused_however_rarely_it_shows(lab, generator):
    model = around(while_training(lambda _, h: h * (0 if generator().random() < 1e-9 else 1)))
    with pytest.raises(dropcast.ExportError, match=r"2 \(Function\) draws with Python or NumPy"):
        lab.export(model, X)


def test_a_generator_seeded_by_the_clock_after_the_last_layer_is_refused(lab):
    model = around(nn.Identity()).append(while_training(lambda _, h: h * by_the_clock().random()))
    with pytest.raises(dropcast.ExportError, match=r"5 \(Function\) is random in a way"):
        lab.export(model, X)


def test_a_container_can_keep_only_its_own_code_in_eval_mode(lab):
    def forward(m, h):
        return h if m.training and random.random() < 0.2 else m.drop(h)

    model = around(Function(forward, drop=nn.Dropout()))
    with pytest.raises(dropcast.ExportError, match=r"keep_eval=\['2:own'\]"):
        lab.export(model, X)
    model.train()[2].training = False
    assert len(check(lab, model, model, keep_eval=["2:own"]).summary["sites"]) == 2
    assert (
        "kept in eval mode:\n  2  keep_eval"
        in call("inspect", lab.export(model, X, keep_eval=["2*"])).stdout
    )
    assert len(dropcast.run(model, X, keep_eval=["2"]).summary["sites"]) == 1
    with pytest.raises(dropcast.ExportError, match="matches no module"):
        lab.export(model, X, keep_eval=["encoder"])


FAILING = {
    "branches on a tensor's content": lambda _, h: h if h.sum() > 0 else -h,
    "fails in eval mode": lambda _, h: h.view(7, 7),
    "numpy": lambda _, h: torch.from_numpy(np.tanh(h.numpy())),
}


@pytest.mark.parametrize("cause", FAILING)
def test_any_other_failure_is_a_few_lines_with_the_users_own(lab, capfd, cause):
    with pytest.raises(dropcast.ExportError) as error:
        lab.export(around(Function(FAILING[cause])), X)
    what, where, _ = str(error.value).splitlines()
    assert cause in what
    assert "test_export.py" in where
    assert "lambda _, h" in where
    assert capfd.readouterr().err == ""


def test_a_batch_size_in_the_arithmetic_is_refused(lab):
    with pytest.raises(dropcast.ExportError, match="depends on its batch"):
        lab.export(around(Function(lambda _, h: h / int(h.shape[0]))), X)


def test_no_message_sends_our_own_file_back_to_export(lab):
    assert "export" not in lab.refusal(lab.export(nn.Linear(6, 2), X), X)


def test_the_file_holds_no_path_and_no_source(lab):
    def forward(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            telltale_name = m.body(x)
        return telltale_name + 1

    with zipfile.ZipFile(lab.export(Function(forward, body=around(Adapter())), X)) as archive:
        text = b"".join(map(archive.read, archive.namelist()))
    for part in (b"telltale", b".py", b"site-packages", bytes(lab.folder)):
        assert part not in text


class Packing(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(3, 6, 2, dropout=0.3, batch_first=True, **options)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, state = self.rnn(packed)
        outputs, _ = pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))
        states = state if isinstance(state, tuple) else (state,)
        return torch.cat([outputs.flatten(1), *(s.transpose(0, 1).flatten(1) for s in states)], 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_packed_sequences_run_as_padded_rows(lab, kind, options):
    model, data = (
        Packing(kind, **options),
        {"x": torch.randn(5, 7, 3), "lengths": torch.tensor([3, 7, 1, 5, 4])},
    )
    path = lab.export(model, data)
    assert_close(lab.run(path, data, "--no-dropout").mean, model.eval()(**data))
    results = lab.run(path, data, "--samples", 1000)
    assert_same_distribution(results, zoo.sample_in_pytorch(model, data, 1000))
    assert results.summary["work"]["rewrites"] == "all"
    assert nn.utils.rnn.pack_padded_sequence is pack_padded_sequence
    assert "len" not in globals()


def wav2vec2():
    config = hf.Wav2Vec2Config(
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        vocab_size=5,
        layerdrop=0.4,
        mask_time_prob=0.5,
        mask_time_length=2,
        **zoo.LAYERS,
    )
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(3, 100)}


def bart():
    model, inputs = zoo.bart()
    model.model.encoder.layerdrop = model.model.decoder.layerdrop = 0.4
    return model, inputs


@pytest.mark.parametrize(
    ("build", "tricks"), [(wav2vec2, ["SpecAugment", "LayerDrop"]), (bart, ["LayerDrop"] * 2)]
)
def test_tricks_that_are_no_dropout_are_left_out_and_listed(lab, build, tricks):
    model, inputs = build()
    results = lab.run(lab.export(model, inputs), inputs, "--samples", 600, "--output", 0)
    assert [kept["why"] for kept in results.summary["kept_in_eval"]] == tricks
    model.config.layerdrop, model.config.apply_spec_augment = 0.0, False
    for module in model.modules():
        module.layerdrop = 0.0
    assert_same_distribution(results, zoo.sample_in_pytorch(model, inputs, 600))


@pytest.mark.parametrize(
    "name", ["folded by eval()", "a flag passed down", "scaled while training", None]
)
def test_a_large_model_is_checked_quickly_and_as_strictly(lab, monkeypatch, name):
    monkeypatch.setattr("dropcast._export._LARGE_MODEL", 0)
    layer = LAYERS[name]() if name else Function(lambda _, h: h * by_the_clock().random())
    model = nn.Sequential(around(layer), nn.Linear(3, 300), nn.Dropout(0.1), nn.Linear(300, 2))
    if name:
        check(lab, model.eval())
    else:
        with pytest.raises(dropcast.ExportError, match=r"0\.2 \(Function\) is random"):
            lab.export(model, X)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.edges = (
            nn.Buffer(torch.randn(40, 5)),
            nn.Buffer(torch.randint(40, (2, 90))),
        )
        self.first, self.drop, self.second = nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 2)

    def forward(self, nodes):
        h = self.drop(self.first(self.features).relu())
        return self.second(h.index_add(0, self.edges[0], h[self.edges[1]]))[nodes]


def test_a_graph_network_runs_once_for_all_its_nodes(lab):
    results = check(lab, Graph(), x=torch.arange(40))
    assert results.summary["work"]["tile_rows"] >= 40
