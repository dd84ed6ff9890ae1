"""Small builds of real architectures, with random weights. Each gives a model and its inputs."""

import torch
import transformers as hf
from torch import nn

from harness import Function

TEXT = {"vocab_size": 50, "max_position_embeddings": 32}
LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "initializer_range": 0.3,
}


def images(size=16):
    return {"pixel_values": torch.randn(3, 3, size, size)}


def tokens():
    mask = torch.arange(9) < torch.tensor([[9], [5], [7]])
    return {"input_ids": torch.randint(4, 50, (3, 9)) * mask, "attention_mask": mask.long()}


def with_statistics(model, inputs):
    """Gives the norms statistics that are not the defaults, and keeps activations near 1."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
    model.train()(**{name: torch.randn(32, *x.shape[1:]) for name, x in inputs.items()})
    return model, inputs


def resnet():
    model = hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=4)
    )
    model.resnet.encoder.stages[0].layers[0].activation = nn.Sequential(
        nn.ReLU(inplace=True), nn.Dropout2d(0.2)
    )
    model.classifier.insert(1, nn.Dropout(0.3))
    return with_statistics(model, images())


def efficientnet():
    config = hf.EfficientNetConfig(
        width_coefficient=0.25,
        depth_coefficient=1.0,
        hidden_dim=320,
        num_labels=4,
        initializer_range=0.2,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[2, 2],
        expand_ratios=[1, 4],
        drop_connect_rate=0.4,
    )
    return with_statistics(hf.EfficientNetForImageClassification(config), images())


def vit(hidden=0.1, attention="sdpa"):
    config = hf.ViTConfig(
        image_size=16,
        patch_size=4,
        num_labels=4,
        hidden_dropout_prob=hidden,
        attention_probs_dropout_prob=0.3,
        attn_implementation=attention,
        **LAYERS,
    )
    return hf.ViTForImageClassification(config), images()


def convnext():
    config = hf.ConvNextConfig(
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[2, 2],
        drop_path_rate=0.4,
        layer_scale_init_value=1.0,
        initializer_range=0.3,
        num_labels=4,
    )
    return hf.ConvNextForImageClassification(config), images()


def swin():
    config = hf.SwinConfig(
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
        drop_path_rate=0.3,
        attention_probs_dropout_prob=0.2,
        initializer_range=0.3,
        num_labels=4,
    )
    return hf.SwinForImageClassification(config), images()


def bert(hidden=0.1, attention="sdpa"):
    config = hf.BertConfig(
        hidden_dropout_prob=hidden,
        attention_probs_dropout_prob=0.3,
        num_labels=4,
        attn_implementation=attention,
        **TEXT,
        **LAYERS,
    )
    return hf.BertForSequenceClassification(config), tokens()


def bart():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    }
    config = hf.BartConfig(
        d_model=16,
        dropout=0.1,
        attention_dropout=0.2,
        activation_dropout=0.1,
        init_std=0.3,
        **sizes,
        **TEXT,
    )
    return hf.BartForConditionalGeneration(config), tokens()


def llama():
    config = hf.LlamaConfig(
        attention_dropout=0.3, **{**LAYERS, "num_attention_heads": 4}, num_key_value_heads=2, **TEXT
    )
    return hf.LlamaForCausalLM(config), tokens()


def unet():
    def block(n_in, n_out, rate):
        return nn.Sequential(
            nn.Conv2d(n_in, n_out, 3, padding=1),
            nn.BatchNorm2d(n_out),
            nn.ReLU(inplace=True),
            nn.Dropout(rate),
        )

    def forward(m, x):
        skip = m.down(x)
        low = m.middle(nn.functional.max_pool2d(skip, 2))
        return m.head(m.merge(torch.cat([m.up(low), skip], 1)))

    parts = {
        "down": block(3, 8, 0),
        "middle": block(8, 16, 0.3),
        "up": nn.ConvTranspose2d(16, 8, 2, 2),
        "merge": block(16, 8, 0.2),
        "head": nn.Conv2d(8, 3, 1),
    }
    return with_statistics(Function(forward, **parts), {"x": torch.randn(3, 3, 8, 8)})


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        if self.batch_first:
            return self.encoder(x)[:, 0]
        return self.encoder(x.transpose(0, 1))[0]


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.rnn = kind(8, 6, 3, dropout=0.4, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


class Attention(nn.Module):
    """Sequence-first, and with its weights wanted, which takes PyTorch's unfused path."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.4)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.attention(x, x, x)[0].transpose(0, 1)


def on_sequences(build):
    return lambda: (build(), {"x": torch.randn(3, 5, 8)})


MODELS = {
    "resnet": resnet,
    "efficientnet": efficientnet,
    "vit": vit,
    "vit, attention alone": lambda: vit(0.0),
    "convnext": convnext,
    "swin": swin,
    "unet": unet,
    "bert": bert,
    "bert, eager attention alone": lambda: bert(0.0, "eager"),
    "bart": bart,
    "llama, attention alone": llama,
    "encoder": on_sequences(lambda: Encoder(True)),
    "encoder, sequence first": on_sequences(lambda: Encoder(False)),
    "multihead attention alone": on_sequences(Attention),
    "lstm": on_sequences(Recurrent),
    "gru, both ways": on_sequences(lambda: Recurrent(nn.GRU, bidirectional=True)),
    "rnn": on_sequences(lambda: Recurrent(nn.RNN)),
}


def first_output(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@torch.no_grad()
def sample_in_pytorch(model, inputs, n_samples):
    """Training mode with the norms frozen, as [samples, rows, ...]."""
    for module in model.train().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    copies = {name: torch.cat([x] * n_samples) for name, x in inputs.items()}
    return first_output(model(**copies)).unflatten(0, (n_samples, -1))
