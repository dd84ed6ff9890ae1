"""The CPU's own layers, on seeded random shapes, against the file's graph on the same masks."""

import random

import pytest
import torch
from torch import nn

from harness import Function, assert_close, call


def check(lab, model, x, *ops):
    path = lab.export(model, x)
    plan = call("inspect", path, "--graph").stdout if ops else ""
    assert all(f"dropcast::{op}(" in plan for op in ops)
    options = "--device", "cpu", "--no-audit"
    assert_close(
        lab.samples(path, x, 3, *options), lab.samples(path, x, 3, *options, "--no-rewrites")
    )


class SideBySide(nn.ModuleList):
    """Each layer on its own channels of one input."""

    def forward(self, x):
        dropped = nn.functional.dropout(x, 0.2, self.training)
        return torch.cat([layer(dropped[:, : layer.in_channels]).flatten(1) for layer in self], 1)


@pytest.mark.parametrize("n_axes", [1, 2, 3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_convolutions(lab, n_axes, is_transposed):
    chance, layers = random.Random(n_axes), []
    for _ in range(24):

        def sizes(*choices):
            return [chance.choice(choices) for _ in range(n_axes)]

        stride, groups = sizes(1, 1, 2, 3), chance.choice([1, 1, 1, 2])
        options = {"dilation": sizes(1, 1, 2), "groups": groups, "bias": chance.random() < 0.7}
        if is_transposed:
            options["output_padding"] = [chance.randrange(step) for step in stride]
        kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{n_axes}d")
        channels = [groups * chance.choice([1, 2, 3, 5, 9, 18]) for _ in range(2)]
        layers.append(kind(*channels, sizes(1, 2, 3, 4), stride, sizes(0, 1, 2), **options))
    check(lab, SideBySide(layers), torch.randn(2, 36, *[7, 9, 23][-n_axes:]), "convolve_lines")


@pytest.mark.parametrize("n_axes", [1, 2, 3])
def test_stacks_of_light_convolutions(lab, n_axes):
    chance, stacks = random.Random(n_axes), []
    plain, transposed = (getattr(nn, f"Conv{kind}{n_axes}d") for kind in ("", "Transpose"))
    for _ in range(14):
        n_in = n_first = chance.choice([3, 16, 24, 36])
        layers = []
        for _ in range(chance.randint(2, 4)):
            n_out = chance.choice([1, 5, 16, 24, 70])
            size, stride, dilation = chance.choice([(3, 1, 1), (3, 2, 1), (5, 1, 1), (2, 1, 3)])
            window = size, stride, chance.choice([2, 3]), dilation
            layers.append(
                chance.choice(
                    [
                        plain(n_in, n_out, 1),
                        plain(n_in, n_out, 1, chance.choice([1, 2]), chance.choice([0, 0, 1])),
                        plain(n_in, n_in, *window, groups=n_in),
                        plain(n_in, n_in, *window, groups=n_in, bias=False),
                        plain(n_in, 3, *window),
                        transposed(n_in, 2, 3, stride, 1),
                    ]
                )
            )
            n_in = layers[-1].out_channels
            layers += chance.choices([nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.GELU()], k=n_in % 3)
        stacks.append(nn.Sequential(*layers))
        stacks[-1].in_channels = n_first
    check(lab, SideBySide(stacks), 4 * torch.randn(2, 36, *[4, 9, 29][-n_axes:]), "convolve_lines")


@pytest.mark.parametrize("shape", [(1, 7), (9, 50)])
def test_an_inverted_residual_block_is_one_op(lab, shape):
    model = nn.Sequential(
        *(nn.Dropout(0.2), nn.Conv2d(8, 40, 1), nn.BatchNorm2d(40), nn.ReLU6()),
        *(nn.Conv2d(40, 40, 3, 1, 1, groups=40), nn.Hardswish(), nn.Conv2d(40, 8, 1)),
    )
    x = torch.randn(3, 8, *shape)
    plan = call("inspect", lab.export(model, x), "--graph").stdout
    assert plan.count("dropcast::convolve_lines(") == 1
    check(lab, model, x)


@pytest.mark.parametrize("fill", [0, 1e6])
def test_winograds_method_on_volumes(lab, fill):
    shapes = [
        (8, 8, 3, 1),
        (9, 20, (3, 5, 5), (0, 2, 1)),
        (17, 16, (2, 3, 3), 2),
        (24, 9, (1, 3, 3), 0),
    ]
    layers = [nn.Conv3d(n_in, n_out, kernel, 1, padding) for n_in, n_out, kernel, padding in shapes]
    x = torch.randn(2, 24, 27, 12, 15)
    x[1, :, 3, 4, 5] += fill
    path, options = lab.export(SideBySide(layers), x), ("--device", "cpu", "--no-audit")
    assert call("inspect", path, "--graph").stdout.count("dropcast::winograd(") == len(layers)
    ours, expected = (
        torch.tensor(lab.samples(path, x, 2, *options, *more)) for more in ([], ["--no-rewrites"])
    )
    assert ((ours - expected).abs() <= 1e-4 + 1e-2 * expected.abs()).all()
    assert_close(ours[:, 0], expected[:, 0])


@pytest.mark.parametrize("shape", [(3, 700), (8, 5, 61), (40, 3, 4, 5), (6, 9, 9, 9)])
def test_group_and_instance_norms_far_from_zero(lab, shape):
    instance = getattr(nn, f"InstanceNorm{len(shape) - 1}d")(shape[0], affine=True)
    group = nn.GroupNorm(2 - shape[0] % 2, shape[0])
    for weight in (*instance.parameters(), *group.parameters()):
        nn.init.normal_(weight)
    model = nn.Sequential(instance, nn.Dropout(0.1), nn.PReLU(), group)
    check(lab, model, torch.randn(3, *shape) + 30, "group_scales")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("seed", range(4))
def test_recurrent_layers_with_their_states(lab, kind, seed):
    n_layers, is_both_ways, is_batch_first = seed % 3 + 1, seed % 2 == 1, seed < 2
    # So many weights on the inputs are applied to all steps at once.
    n_inputs = 1400 if seed == 3 else 5
    rnn = kind(
        n_inputs, 7 + 9 * seed, n_layers, seed != 2, is_batch_first, 0.3 * (seed == 1), is_both_ways
    )

    def run(m, x):
        first = x[:, 0, :1].expand(n_layers * (1 + is_both_ways), -1, rnn.hidden_size).contiguous()
        x = m.drop(x) if is_batch_first else m.drop(x).transpose(0, 1)
        steps, last = m.rnn(x, (first, -first) if kind is nn.LSTM else first)
        parts = [
            steps.transpose(0, 1) if is_batch_first else steps,
            *(last if kind is nn.LSTM else [last]),
        ]
        return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1)

    check(lab, Function(run, rnn=rnn, drop=nn.Dropout()), torch.randn(41, 6, n_inputs), "recur")


LATER = torch.ones(19, 19, dtype=torch.bool).triu(1)
SCORES = {
    "scaled": lambda s: s / 3,
    "with a bias": lambda s: s * 0.5 + torch.arange(19.0),
    "filled": lambda s: s.masked_fill(LATER, -torch.inf),
    "chosen": lambda s: torch.where(~LATER, s, -torch.inf),
}


def written_attention(change):
    def run(m, x):
        query, key, value = x.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return m.drop(change(query @ key.mT).softmax(3)) @ value

    return Function(run, drop=nn.Dropout(0.2))


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("width", [7, 16])
def test_attention_that_is_written_out(lab, name, width):
    def run(m, x):
        return m.attend(m.drop(x))

    model = Function(run, drop=nn.Dropout(0.1), attend=written_attention(SCORES[name]))
    check(lab, model, torch.randn(3, 19, 6 * width), "written_attention")


def test_a_written_query_that_sees_nothing_stays_an_error(lab):
    attend = written_attention(lambda s: s.masked_fill(~LATER, -torch.inf))
    x = torch.randn(2, 19, 12)
    path = lab.torch_export(nn.Sequential(nn.Dropout(), attend), x)
    assert "NaN" in lab.refusal(path, x, "--no-audit")
