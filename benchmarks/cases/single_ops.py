"""Forward and backward passes of one op each, on operands large enough for any copy to show.

In an expression, `h` is an 8×16×32×32 activation; `t`, `c` and `m` are it transposed, channels-last and as a matrix;
`x` is an input of that shape on [0, 1), and `i` one of integers below 16.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

EXPRESSIONS = """
F.mse_loss(h, x)
F.mse_loss(h, x, reduction="sum")
F.smooth_l1_loss(h, x)
F.huber_loss(h, x)
F.l1_loss(h, x)
F.binary_cross_entropy(h.sigmoid(), x)
F.binary_cross_entropy_with_logits(h, x)
F.binary_cross_entropy_with_logits(h, x, pos_weight=x[0, 0, 0])
F.kl_div(h.log_softmax(1), x, reduction="batchmean")
F.soft_margin_loss(h, x)
F.poisson_nll_loss(h, x)
F.gaussian_nll_loss(h, x, h.exp())
F.cross_entropy(h, i[:, 0])
F.cross_entropy(h, i[:, 0], label_smoothing=0.1)
F.cross_entropy(h, x.softmax(1))
F.cross_entropy(m, i.view(-1, 32)[:, 0], label_smoothing=0.1, ignore_index=0)
F.cross_entropy(h.flatten(2), i[:, 0].flatten(1))
F.cross_entropy(h.flatten(2).mT.contiguous().mT, i[:, 0].flatten(1))
F.multi_margin_loss(m, i.view(-1, 32)[:, 0])
F.multilabel_soft_margin_loss(m, x.view(-1, 32))
F.hinge_embedding_loss(h, x)
F.margin_ranking_loss(h, h * 2, x)
F.cosine_embedding_loss(m, m * 2, x.view(-1, 32)[:, 0])
F.triplet_margin_loss(m, m * 2, m * 3)
F.cosine_similarity(h, x)
F.pairwise_distance(m, m * 2)
F.pdist(m[:256])
torch.cdist(m[:512], m[:512])
torch.cdist(m[:256], m[:256], p=1)
F.normalize(h)
F.elu(h)
F.selu(h)
F.celu(h)
F.glu(h)
F.silu(h)
F.mish(h)
F.softplus(h)
F.softsign(h)
F.logsigmoid(h)
F.hardswish(h)
F.hardsigmoid(h)
F.hardtanh(h)
F.relu6(h, True)
F.silu(h, True)
F.leaky_relu(h)
F.rrelu(h, training=True)
F.prelu(h, h[0, :, 0, 0])
F.softshrink(h)
F.tanhshrink(h)
F.gumbel_softmax(h, hard=True)
F.gelu(h, approximate="tanh")
F.gelu(t)
t.softmax(-1)
t.log_softmax(1)
h.logsumexp(1)
h.logcumsumexp(1)
h.cumsum(1)
h.cumprod(1)
h.cummax(1)[0]
h.prod(1)
h.prod()
h.std(1)
h.var()
torch.var_mean(h, 1)[0]
h.norm(dim=1)
h.norm(p=1)
h.norm(p=3, dim=1)
h.norm(p=float("inf"), dim=1)
h.amax(1)
h.max()
h.max(1)[0]
h.median(1)[0]
h.median()
h.quantile(0.5, 1)
h.kthvalue(2, 1)[0]
h.topk(4, 1)[0]
h.sort(1)[0]
h.nanmean(1)
h.nan_to_num()
h.clamp(0, 1)
h.clamp(min=x)
torch.maximum(h, x)
h.pow(x)
2**h
h % 2
h.atan2(x)
torch.xlogy(x, h)
torch.lerp(h, x, h)
torch.addcmul(h, h, x)
torch.where(x > 0.5, h, 0)
h.masked_fill(x > 0.5, 0)
h.masked_fill(x > 0.5, h[0, 0, 0, 0])
h.masked_scatter(x > 0.5, h)
h[x > 0.5]
h.masked_select(x > 0.5)
h.gather(1, i)
h.take_along_dim(i, 1)
h.take(i)
h.scatter(1, i, h)
h.scatter_add(1, i, h)
h.scatter_reduce(1, i, h, "mean")
h.index_select(1, i[0, :, 0, 0])
h.index_add(1, i[0, :, 0, 0], h)
h.index_copy(1, i[0, :, 0, 0], h)
h.index_fill(1, i[0, :, 0, 0], 0)
h[:, i[0, :, 0, 0]]
m.index_put((i.view(-1, 32)[:, 0],), m, accumulate=True)
F.embedding(i[:, 0], m)
F.one_hot(i[:, 0], 16) * h.movedim(1, -1)
h.roll((2, 2), (2, 3))
h.flip(2)
h.rot90(1, (2, 3))
h.repeat(1, 2, 1, 2)
h.repeat_interleave(2, 1)
h.tile(2)
h.tril()
h.diagonal(0, 2, 3)
h[..., 0].diag_embed()
m[:256].trace()
h.unfold(2, 4, 2) * 1
h.as_strided((100, 100), (10, 1)) * 1
torch.stack(h.unbind(1))
torch.cat(h.chunk(3, 1)[:2], 1)
torch.cat([t, t], 1)
torch.einsum("bchw,bdhw->bcd", h, h)
torch.einsum("bchw,bcwv,bcvu->bchu", h, h, h)
h @ h[0, 0]
h[0, 0] @ h
t @ h
t @ h[0, 0]
F.linear(t, h[0, 0], h[0, 0, 0])
F.linear(h[:, :, ::2], h[0, 0], h[0, 0, 0])
torch.baddbmm(h[0], h[1], h[2])
torch.kron(h[0, 0], h[0, 0, :8, :8])
torch.outer(m[:512, 0], m[:512, 1])
torch.tensordot(h, h, ([1, 2], [1, 2]))
torch.cross(h[:, :3], h[:, 3:6], dim=1)
torch.linalg.inv(h)
torch.linalg.det(h)
torch.linalg.slogdet(h)[1]
torch.linalg.qr(h)[0]
torch.linalg.matrix_exp(h)
torch.linalg.pinv(h)
torch.linalg.solve_triangular(h, h, upper=True)
torch.fft.fft2(h).real
torch.fft.rfft(t).abs()
torch.view_as_real(torch.polar(h, h))
torch.view_as_real(torch.view_as_complex(h.view(-1, 2)) * 1j)
F.pad(h, (2, 2, 2, 2))
F.pad(h, (2, 2, 2, 2), "reflect")
F.pad(h, (2, 2, 2, 2), "replicate")
F.pad(h, (2, 2, 2, 2), "circular")
F.pad(c, (2, 2, 2, 2), "reflect").contiguous()
F.interpolate(h, scale_factor=2)
F.interpolate(c, scale_factor=2).contiguous()
F.interpolate(h, scale_factor=2, mode="bilinear")
F.interpolate(c, scale_factor=2, mode="bilinear").contiguous()
F.interpolate(h, scale_factor=2, mode="bicubic")
F.interpolate(h, scale_factor=0.5, mode="bilinear", antialias=True)
F.interpolate(h, scale_factor=0.5, mode="area")
F.interpolate(h[None], scale_factor=2, mode="trilinear")
F.interpolate(h[None], scale_factor=2, mode="nearest-exact")
F.interpolate(h[0], scale_factor=4, mode="linear")
F.max_pool1d(h.flatten(2), 2)
F.max_pool2d(c, 2).contiguous()
F.avg_pool2d(c, 3, 1).contiguous()
F.avg_pool3d(h, 2)
F.adaptive_max_pool2d(h, 20)
F.adaptive_avg_pool2d(h, 20)
F.lp_pool2d(h, 2, 2)
F.fractional_max_pool2d(h, 2, 20)
F.pixel_shuffle(c, 2).contiguous()
F.pixel_unshuffle(h, 2)
F.channel_shuffle(h, 2)
F.local_response_norm(h, 3)
F.layer_norm(t, (32,))
F.layer_norm(t, (32,), h[0, 0, 0], h[0, 0, 1])
F.rms_norm(h, (32,), h[0, 0, 0])
F.group_norm(t, 4)
F.group_norm(c, 4).contiguous()
F.instance_norm(c)
F.batch_norm(t, None, None, training=True)
F.batch_norm(h, x[0, :, 0, 0], x[0, :, 0, 1], h[0, :, 0, 0])
F.dropout(h)
F.dropout(h, inplace=True)
F.dropout2d(h)
F.alpha_dropout(h, training=True)
F.grid_sample(h, h[:, :2].permute(0, 2, 3, 1))
F.scaled_dot_product_attention(h, h, h, dropout_p=0.1)
F.scaled_dot_product_attention(h, h, h, h)
F.scaled_dot_product_attention(h, h, h, x > 0.5, dropout_p=0.1)
F.scaled_dot_product_attention(t, t, t, is_causal=True)
F.scaled_dot_product_attention(h, h[:, :4], h[:, :4], enable_gqa=True)
F.conv1d(h.flatten(2), h[0, :, :16, :3], padding="same")
F.conv2d(h, h[:, :, :4, :4], padding="same")
F.conv_transpose2d(c, h[0, :, :4, :4, None].expand(16, 4, 4, 4), stride=2).contiguous()
F.unfold(h, 3)
h.diff()
torch.gradient(h, dim=2)[0]
h.erf() * h.lgamma()
h.sinc()
torch.renorm(h, 2, 0, 1.0)
torch.fake_quantize_per_tensor_affine(h, 0.1, 0, 0, 255)
h * torch.bucketize(x, x[0, 0, 0].sort()[0])
h * torch.multinomial(x.view(-1, 32), 32).view_as(h)
h * torch.isin(i, i[0, 0, 0])
h * torch.bernoulli(x)
torch.normal(h, x)
h * h.argsort(1)
h * (x > 0.5).sum(1, True)
h * (x > 0.5).cumsum(1)
h.half().sum(1, dtype=torch.float32)
h.bfloat16() * x
h.double() + h
nn.utils.rnn.pad_sequence(list(m.split(100)))
torch.block_diag(*h[0])
torch.meshgrid(m[:400, 0], m[:400, 1])[0] * 1
torch.cov(m[:400])
h.clone().copy_(t)
h.clone().mul_(h)
torch.slice_scatter(h, h[:, :4], 1, 0, 4)
""".strip().splitlines()


class Expression(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.gain, self.code = nn.Parameter(torch.ones(())), compile(text, "<expression>", "eval")

    def forward(self, x, i):
        h = x * self.gain
        c = h.contiguous(memory_format=torch.channels_last) if "c" in self.code.co_names else None
        operands = {"h": h, "t": h.mT, "c": c, "m": h.view(-1, 32), "x": x, "i": i}
        return eval(self.code, {"torch": torch, "nn": nn, "F": F}, operands)


def _build(text):
    torch.manual_seed(0)
    return Expression(text), (torch.rand(8, 16, 32, 32), torch.randint(16, (8, 16, 32, 32))), {}


SINGLE_OPS = {text: functools.partial(_build, text) for text in EXPRESSIONS}
