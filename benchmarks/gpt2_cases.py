"""The rows for GPT-2."""

import functools
from typing import Any

import tensorflow as tf

from .rows import THEIRS, Peer, on

v1 = tf.compat.v1


def gpt2_token(in_trace: bool) -> list[Any]:
    from examples import gpt2

    ours, config = gpt2.load(gpt2.download())
    theirs = v1.make_template("theirs", gpt2.transformer, config=config)
    inputs = tf.constant([1]), [tf.zeros([2, config["n_head"], 20, 64])] * config["n_layer"]
    ours(*inputs), theirs(*inputs)
    wrap = tf.function if in_trace else lambda model: model
    return [on(wrap(ours), *inputs), Peer(THEIRS, on(wrap(theirs), *inputs))]


CASES = {
    "GPT-2, one token, eager": functools.partial(gpt2_token, False),
    "GPT-2, one token, traced": functools.partial(gpt2_token, True),
}
