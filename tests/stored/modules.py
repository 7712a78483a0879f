"""The stored files name these classes, so they must keep their names, place and meaning."""

import torch
import torch.nn.functional as F
from torch import nn


class Caller(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return torch.tanh(super().forward(x, x, x, need_weights=False)[0])
