"""GPT-2 in TF1 style, as one template, with the weights that OpenAI published.

Needs the `gpt2` extra. The model is "Language Models are Unsupervised Multitask Learners" (Radford et al., 2019).
"""

import argparse
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer

from templates import make_template

v1 = tf.compat.v1
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
PROMPT = "Alan Turing theorized that computers would one day become"

Config = dict[str, Any]


def normalize(x: tf.Tensor, scope: str) -> tf.Tensor:
    with v1.variable_scope(scope):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        size = x.shape[-1:]
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * v1.get_variable("weight", size) + v1.get_variable(
            "bias", size
        )


def linear(x: tf.Tensor, units: int, scope: str) -> tf.Tensor:
    with v1.variable_scope(scope):
        return x @ v1.get_variable("weight", [x.shape[-1], units]) + v1.get_variable("bias", [units])


def attend(x: tf.Tensor, past: tf.Tensor, heads: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`x` is [time, width]. `past` has the earlier keys and values, as [2, heads, time, width / heads]."""
    width = x.shape[-1]
    mixed = tf.transpose(tf.reshape(linear(x, 3 * width, "c_attn"), [-1, 3, heads, width // heads]), [1, 2, 0, 3])
    present = tf.concat([past, mixed[1:]], axis=2)
    scores = tf.matmul(mixed[0], present[0], transpose_b=True) / (width // heads) ** 0.5
    positions = tf.range(tf.shape(present)[2])
    is_visible = positions <= positions[tf.shape(past)[2] :, None]
    attended = tf.nn.softmax(tf.where(is_visible, scores, -1e10)) @ present[1]
    return linear(tf.reshape(tf.transpose(attended, [1, 0, 2]), [-1, width]), width, "c_proj"), present


def transformer(tokens: tf.Tensor, cache: list[tf.Tensor], config: Config) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Logits for the token after `tokens`, and the cache with their keys and values added."""
    width = config["n_embd"]
    embeddings = v1.get_variable("wte/weight", [config["vocab_size"], width])
    positions = tf.shape(cache[0])[2] + tf.range(tf.size(tokens))
    x = tf.gather(embeddings, tokens) + tf.gather(
        v1.get_variable("wpe/weight", [config["n_positions"], width]), positions
    )
    presents = []
    for index, past in enumerate(cache):
        with v1.variable_scope(f"h/{index}"):
            normalized = normalize(x, "ln_1")
            with v1.variable_scope("attn"):
                attended, present = attend(normalized, past, config["n_head"])
            x += attended
            hidden = tf.nn.gelu(linear(normalize(x, "ln_2"), 4 * width, "mlp/c_fc"), approximate=True)
            x += linear(hidden, width, "mlp/c_proj")
        presents.append(present)
    # A product with a vector this way round does not transpose the embeddings.
    return tf.linalg.matvec(embeddings, normalize(x[-1], "ln_f")), presents


def generate(model: Any, prompt: tf.Tensor, count: int, config: Config) -> tf.Tensor:
    """The `count` most likely tokens, one after the other."""
    heads, size = config["n_head"], config["n_embd"] // config["n_head"]

    def step(new: tf.Tensor, cache: list[tf.Tensor], chosen: tf.Tensor) -> Any:
        logits, cache = model(new, cache)
        token = tf.argmax(logits, output_type=tf.int32)[None]
        return token, cache, tf.concat([chosen, token], 0)

    start = (prompt, [tf.zeros([2, heads, 0, size])] * config["n_layer"], tf.zeros([0], tf.int32))
    shapes = (
        tf.TensorShape([None]),
        [tf.TensorShape([2, heads, None, size])] * config["n_layer"],
        tf.TensorShape([None]),
    )
    return tf.while_loop(lambda _, __, chosen: tf.size(chosen) < count, step, start, shape_invariants=shapes)[2]


def download() -> pathlib.Path:
    return pathlib.Path(snapshot_download("openai-community/gpt2", allow_patterns=FILES))


class Weights(Mapping[str, Any]):
    """The file's arrays under the template's paths, read one at a time."""

    def __init__(self, file: Any) -> None:
        self.file = file
        # Without the attention masks, which are computed here.
        names = [name for name in file.keys() if not name.endswith((".attn.bias", ".attn.masked_bias"))]  # noqa: SIM118
        self.names = {name.removeprefix("transformer.").replace(".", "/"): name for name in names}

    def __getitem__(self, path: str) -> Any:
        return self.file.get_tensor(self.names[path])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def load(folder: pathlib.Path) -> tuple[Any, Config]:
    config = json.loads((folder / "config.json").read_bytes())
    model = make_template("gpt2", transformer, config=config)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        model.load(Weights(file))
    return model, config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--folder", type=pathlib.Path, help=f"with {', '.join(FILES)} (default: download them)")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate (default: %(default)s)")
    arguments = parser.parse_args()
    folder = arguments.folder or download()
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} lacks {', '.join(missing)}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    model, config = load(folder)
    if not prompt or len(prompt) + arguments.tokens > config["n_positions"]:
        parser.error(f"the prompt must not be empty, and with the new tokens must fit in {config['n_positions']}")
    tokens = tf.function(generate)(model, tf.constant(prompt), arguments.tokens, config)
    print(arguments.prompt + tokenizer.decode(tokens.numpy().tolist()))


if __name__ == "__main__":
    main()
