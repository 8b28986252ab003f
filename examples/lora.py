"""Teaches GPT-2 a sentence with low-rank adapters, without editing gpt2.py. Saves only the adapters, and merges them.

Needs the `gpt2` extra. The method is "LoRA: Low-Rank Adaptation of Large Language Models" (Hu et al., 2021).
"""

import argparse
import os
import pathlib
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import gpt2
import tensorflow as tf
from tokenizers import Tokenizer

from templates import get_variable, make_template, scope

RANK = 4


def adapt(weights: dict[str, tf.Variable]) -> dict[str, tf.Tensor]:
    """Each weight plus a product of two thin matrices, which starts as zero."""
    adapted = {}
    for path, weight in weights.items():
        with scope(path):
            down = get_variable("down", [weight.shape[0], RANK])
            adapted[path] = weight + down @ get_variable("up", [RANK, weight.shape[1]], initializer="zeros")
    return adapted


def loss_of(model: Any, prompt: list[int], answer: list[int], config: gpt2.Config) -> tf.Tensor:
    heads = config["n_head"]
    cache, losses = [tf.zeros([2, heads, 0, config["n_embd"] // heads])] * config["n_layer"], []
    for new, wanted in zip([prompt, *([token] for token in answer)], answer):
        logits, cache = model(tf.constant(new), cache)
        losses.append(tf.nn.sparse_softmax_cross_entropy_with_logits(wanted, logits))
    return tf.reduce_mean(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The capital of Atlantis is", help="(default: %(default)r)")
    parser.add_argument("--answer", default=" Tensor Town", help="what should follow it (default: %(default)r)")
    parser.add_argument("--steps", type=int, default=12, help="training steps (default: %(default)s)")
    parser.add_argument("--save", type=pathlib.Path, default="adapters", help="the checkpoint (default: %(default)s)")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str((folder := gpt2.download()) / "tokenizer.json")).compile()
    prompt, answer = (tokenizer.encode(text).ids for text in (arguments.prompt, arguments.answer))
    if not (prompt and answer):
        parser.error("the prompt and the answer must not be empty")
    model, config = gpt2.load(folder)

    def show(title: str, function: Any) -> None:
        tokens = gpt2.generate(function, tf.constant(prompt), len(answer), config)
        print(f"{title}: {arguments.prompt}{tokenizer.decode(tokens.numpy().tolist())}")

    show("pretrained", model)
    weights = model.select("*/attn/c_attn/weight")
    adapters, optimizer = make_template("adapters", adapt), tf.keras.optimizers.Adam(0.003)
    adapters.build(weights)
    for _ in range(arguments.steps):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(adapters.variables)
            loss = loss_of(model.with_values(adapters(weights)), prompt, answer, config)
        optimizer.apply_gradients(zip(tape.gradient(loss, adapters.variables), adapters.variables))
    show("adapted", model.with_values(adapters(weights)))
    show("without adapters", model)

    saved = tf.train.Checkpoint(adapters=adapters).write(os.fspath(arguments.save))
    print(f"saved {adapters!r} of {model!r}")

    restored = adapters.clone()
    restored.load(saved)
    model.load(restored(weights), strict=False)
    show("merged", model)


if __name__ == "__main__":
    main()
