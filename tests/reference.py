"""The model and the optimizers in plain PyTorch. They share no code with the package.

This model does not pack sentences: each row holds one pair. The benchmarks also compare with it.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

BOS = 2


def apply_positions(spec, query, key):
    """Return the queries and keys [B, heads, T, D] with any rotation, and ALiBi's bias or None."""
    positions = torch.arange(query.shape[2])
    size = query.shape[3]
    if spec.positions == "rotary":  # The rotation is a multiplication of complex numbers.
        angles = torch.outer(positions, spec.rotary_base ** -(torch.arange(0, size, 2) / size))
        rotated = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) for x in (query, key))
        query, key = (torch.cat([x.real, x.imag], -1) for x in rotated)
    if spec.positions != "alibi":
        return query, key, None
    power = 2 ** math.floor(math.log2(spec.heads))  # This is the rule of the ALiBi paper.
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    slopes += [2 ** (-4 * (2 * head + 1) / power) for head in range(spec.heads - power)]
    return query, key, -torch.tensor(slopes)[:, None, None] * (positions - positions[:, None]).abs()


class Attention(nn.Module):
    def __init__(self, spec, cross):
        super().__init__()
        width, bias = spec.hidden_size, spec.attention_bias
        inner = spec.attention_size or width
        self.spec = spec
        self.cross = cross
        self.size = inner // spec.heads
        self.widths = [inner, *[self.size * (spec.kv_heads or spec.heads)] * 2]
        self.norm = make_norm(spec)
        if cross:
            self.query = nn.Linear(width, inner, bias)
            self.kv = nn.Linear(width, sum(self.widths[1:]), bias)
        else:
            self.qkv = nn.Linear(width, sum(self.widths), bias)
        self.output = nn.Linear(inner, width, bias)

    def forward(self, x, memory, allowed):
        if self.cross:
            parts = (self.query(x), *self.kv(memory).chunk(2, -1))
        else:
            parts = self.qkv(x).split(self.widths, -1)
        query, key, value = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        bias = None
        if not self.cross:
            query, key, bias = apply_positions(self.spec, query, key)
        options = {"is_causal": True} if isinstance(allowed, str) else {"attn_mask": allowed}
        if bias is not None:
            visible = (
                torch.ones(bias.shape[1:], dtype=torch.bool).tril()
                if isinstance(allowed, str)
                else allowed
            )
            options = {"attn_mask": torch.where(visible, bias, -math.inf)}
        if self.spec.kv_heads:
            options["enable_gqa"] = True
        context = F.scaled_dot_product_attention(query, key, value, **options)
        return self.output(context.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.norm = make_norm(spec)
        self.up = nn.Linear(spec.hidden_size, spec.ffn_size)
        self.gate = nn.Linear(spec.hidden_size, spec.ffn_size) if spec.gated_ffn else None
        self.down = nn.Linear(spec.ffn_size, spec.hidden_size)
        self.activation = getattr(F, spec.activation)

    def forward(self, x):
        if self.gate:
            return self.down(self.up(x) * self.activation(self.gate(x)))
        return self.down(self.activation(self.up(x)))


class Layer(nn.Module):
    def __init__(self, spec, is_decoder):
        super().__init__()
        self.spec = spec
        self.self_attention = Attention(spec, cross=False)
        self.cross_attention = Attention(spec, cross=True) if is_decoder else None
        self.feed_forward = FeedForward(spec)

    def residual(self, block, x, *arguments):
        if self.spec.norm_position == "pre":
            return x + F.dropout(block(block.norm(x), *arguments), self.spec.dropout, self.training)
        return block.norm(x + F.dropout(block(x, *arguments), self.spec.dropout, self.training))

    def forward(self, x, allowed, memory, memory_allowed):
        x = self.residual(self.self_attention, x, None, allowed)
        if self.cross_attention:
            x = self.residual(self.cross_attention, x, memory, memory_allowed)
        return self.residual(self.feed_forward, x)


class Stack(nn.Module):
    def __init__(self, spec, depth, is_decoder):
        super().__init__()
        self.spec = spec
        self.embedding = nn.Module()
        if spec.positions == "learned":
            self.embedding.positions = make_table(spec.max_positions, spec.hidden_size)
        elif spec.positions in ("alibi", "rotary"):
            self.embedding.positions = torch.zeros(spec.max_positions, 1)
        else:
            steps = spec.hidden_size // 2 - (spec.positions == "sinusoidal_inclusive")
            rates = torch.exp(-math.log(1e4) * torch.arange(spec.hidden_size // 2) / steps)
            angles = torch.outer(torch.arange(spec.max_positions), rates)
            self.embedding.positions = torch.cat([angles.sin(), angles.cos()], 1)
        self.layers = nn.ModuleList(Layer(spec, is_decoder) for _ in range(depth))
        self.norm = make_norm(spec) if spec.norm_position == "pre" else nn.Identity()

    def forward(self, table, ids, allowed, memory=None, memory_allowed=None):
        x = F.embedding(ids, table) * math.sqrt(table.shape[1])
        x = F.dropout(
            x + self.embedding.positions[: ids.shape[1]], self.spec.dropout, self.training
        )
        for layer in self.layers:
            x = layer(x, allowed, memory, memory_allowed)
        return self.norm(x)


class ReferenceTransformer(nn.Module):
    def __init__(self, spec, weights=None):
        super().__init__()
        self.spec = spec
        shape = (spec.vocab_size, spec.hidden_size)
        shared = self.target_embedding = make_table(*shape)
        self.source_embedding = shared if spec.share_embeddings else make_table(*shape)
        self.output_embedding = shared if spec.tie_output else make_table(*shape)
        self.encoder = Stack(spec, spec.encoder_layers, is_decoder=False)
        self.decoder = Stack(spec, spec.decoder_layers, is_decoder=True)
        if weights is not None:
            assert weights.keys() == self.named_weights().keys()
            for name, parameter in self.named_weights().items():
                parameter.data = torch.tensor(weights[name])

    def named_weights(self):
        """Return the weights by the names that a model folder uses."""
        return {
            name.replace("norm.weight", "norm.gamma").replace("norm.bias", "norm.beta"): parameter
            for name, parameter in self.named_parameters()
        }

    def logits(self, pairs):
        """Return the logits and the label of each target token. Each sentence must end with EOS."""
        sources, source_real = padded([source for source, _ in pairs])
        labels, target_real = padded([target for _, target in pairs])
        inputs = F.pad(labels[:, :-1], (1, 0), value=BOS)
        source_allowed = source_real[:, None, None, :]
        memory = self.encoder(self.source_embedding, sources, source_allowed)
        states = self.decoder(self.target_embedding, inputs, "causal", memory, source_allowed)
        logits = states[target_real] @ self.output_embedding.T
        logits = scale_and_cap(logits, self.spec.logit_scale, self.spec.logit_soft_cap)
        return logits, labels[target_real]

    def loss(self, pairs, smoothing):
        logits, labels = self.logits(pairs)
        # PyTorch spreads the smoothing over all V tokens, but mindseq over the V - 1 wrong ones.
        vocab_size = self.spec.vocab_size
        return F.cross_entropy(
            logits, labels, label_smoothing=smoothing * vocab_size / (vocab_size - 1)
        )

    def log_prob(self, source, target):
        return -self.loss([(source, target)], 0.0).item() * len(target)


class ReferenceMuon(torch.optim.Optimizer):
    """Works like `torch.optim.Muon` with `match_rms_adamw`, but in fp32 and on each block.

    A block is one of the matrices that a weight stacks, such as Q, K or V.
    """

    def __init__(self, named_matrices, lr, weight_decay, momentum=0.95):
        def blocks(name, rows, columns):
            kinds = {"qkv": [columns, *[(rows - columns) // 2] * 2], "kv": [rows // 2] * 2}
            return kinds.get(name.split(".")[-2], [rows])

        groups = [
            {"params": [matrix], "blocks": blocks(name, *matrix.shape)}
            for name, matrix in named_matrices.items()
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (matrix,) = group["params"]
            velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
            velocity.lerp_(matrix.grad, 1 - group["momentum"])
            direction = matrix.grad.lerp(velocity, group["momentum"])
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            for part, change in zip(
                matrix.split(group["blocks"]), direction.split(group["blocks"])
            ):
                part.sub_(newton_schulz(change), alpha=group["lr"] * 0.2 * max(part.shape) ** 0.5)


class ReferenceLion(torch.optim.Optimizer):
    """Lion with a weight decay that follows the schedule.

    It also handles outliers as `clip_lion` and `adalr_lion` do.
    """

    def __init__(self, groups, options):
        super().__init__(groups, {"lr": options.learning_rate})
        self.options = options
        self.outliers = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.update_weight(weight, self.state[weight], group["lr"], group["weight_decay"])

    def update_weight(self, weight, state, rate, decay):
        options = self.options
        gradient = weight.grad
        beta1, beta2 = options.betas
        momentum = state.get("momentum", torch.zeros_like(weight))
        if options.name in ("clip_lion", "adalr_lion"):
            watched = (
                gradient if options.name == "clip_lion" else momentum.lerp(gradient, 1 - beta2)
            )
            norms, flags = state.setdefault("norms", []), state.setdefault("flags", [])
            norms.append(watched.norm().item())
            earlier_norms = norms[-2 * options.delay : -options.delay]
            limit = (
                options.outlier_threshold * sum(earlier_norms) / len(earlier_norms)
                if earlier_norms
                else math.inf
            )
            flags.append(norms[-1] > limit)
            self.outliers += flags[-1]
            if options.name == "clip_lion":
                gradient = gradient * min(1, limit / norms[-1])
            else:
                rate *= max(
                    options.min_scale, options.lr_penalty ** sum(flags[-options.timeout - 1 :])
                )
        weight.mul_(1 - rate / options.learning_rate * decay)
        weight.sub_(momentum.lerp(gradient, 1 - beta1).sign(), alpha=rate)
        state["momentum"] = momentum = momentum.lerp(gradient, 1 - beta2)
        if options.name == "lion_8bit":
            for block in momentum.view(-1).split(64):
                step = block.abs().max() / 127
                block.copy_((block / step).round() * step)


def newton_schulz(x):
    if x.shape[0] > x.shape[1]:
        return newton_schulz(x.T).T
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return x


def reference_optimizers(model, options):
    """Return the PyTorch optimizers that together implement the config section `options`."""
    weights = model.named_weights()
    matrices = {}
    if options.name == "muon":
        matrices = {name: weight for name, weight in weights.items() if name.endswith(".weight")}
    others = [weight for name, weight in weights.items() if name not in matrices]
    decay = getattr(options, "weight_decay", 0.0)
    groups = [
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in others if weight.ndim == 1], "weight_decay": 0.0},
    ]
    rate = options.learning_rate
    if "lion" in options.name:
        return [ReferenceLion(groups, options)]
    if options.name == "adafactor":
        return [torch.optim.Adafactor(groups, rate)]
    if options.name == "decoupled_adamw":
        groups[0]["weight_decay"] /= rate
    adam = torch.optim.AdamW(groups, rate, options.betas, options.epsilon)
    return [adam, ReferenceMuon(matrices, rate, decay, options.momentum)] if matrices else [adam]


def scale_and_cap(logits, scale, cap):
    return cap * torch.tanh(logits * scale / cap) if cap else logits * scale


def make_norm(spec):
    norm_class = nn.LayerNorm if spec.norm == "layer" else nn.RMSNorm
    return norm_class(spec.hidden_size, spec.norm_epsilon)


def make_table(rows, width):
    return nn.Parameter(torch.randn(rows, width) * width**-0.5)


def padded(sentences):
    """Return the sentences as one padded tensor, and a mask that is True for real tokens."""
    lengths = torch.tensor([len(sentence) for sentence in sentences])
    ids = [torch.tensor(list(sentence), dtype=torch.long) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(ids, True), torch.arange(lengths.max()) < lengths[:, None]
