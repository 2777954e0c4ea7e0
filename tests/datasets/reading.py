"""Reads data through a tokenizer that can be undone, so that tests compare texts."""

import numpy as np

from paddle_quant_plugin.datasets.records import Columns
from paddle_quant_plugin.datasets.sampler import Sampler
from paddle_quant_plugin.datasets.samples import take_samples


class Characters:
    """One token a character, so that a sample can be read back."""

    has_chat_template = True

    def encode(self, text, pair=None, special=True, limit=None):
        return [*map(ord, text + (pair or ""))][:limit], ([0] * len(text) + [1] * len(pair or ""))[:limit]

    def render_chat(self, messages):
        return "".join(f"<{each['role']}>{each['content']}" for each in messages)


def samples(data, causal=False, length=100, count=None, encoding=None, **columns):
    sampler = Sampler(Characters(), causal, 0x110000, length, 0, Columns(**columns), encoding=encoding)
    return take_samples(sampler.read(data), count, np.inf, 1000)


def text_of(sample):
    return "".join(map(chr, sample.ids))


def read(data, **options):
    """Each sample's text and label. A table spells a class number as a string, which is made a number again."""
    rows = []
    for sample in samples(data, **options):
        label = int(sample.label) if str(sample.label).isdecimal() else sample.label
        rows.append((text_of(sample), label))
    return rows


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path
