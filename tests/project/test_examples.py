"""Each example runs, and prints what it claims."""

import importlib
import os
import re
import runpy
import sys

import pytest
import tensorflow as tf
from support import ROOT, python

from templates import get_variable, scope, stacked, template

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "name, printed",
    [
        ("auto_reuse.py", "plain function shares: False\ntemplate shares: True\n"),
        ("two_towers.py", "net B has net A's weights: True\na clone has them: False\n"),
        ("variable_per_name.py", "a True [2. 2.]\nb True [1. 1.]\n"),
        ("same_name.py", "{'var1': 1.0, 'var1_1': 2.0}\n"),
    ],
)
def test_short_examples(run, name, printed):
    assert run(name) == printed


def test_controller(run):
    assert [line.partition(": ")[2] for line in run("controller.py").splitlines()] == [
        "3 weights, 3 with gradients"
    ] * 9


def test_char_rnn_beats_the_baseline_and_samples(run):
    printed = run("char_rnn.py", "--steps", 80)
    loss, baseline = map(float, re.findall(r"\d\.\d\d", printed)[:2])
    assert loss < 0.85 * baseline
    assert len(printed.partition("\n\n")[2]) > 300


TEXT = "“Déjà vu”, said the café\u2019s owner.\n" + "A line of plain text.\n" * 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_char_rnn_reads_files_as_they_are_saved(tmp_path, encoding, newline):
    file = tmp_path / "text.txt"
    file.write_text(TEXT, encoding=encoding, newline=newline)
    assert runpy.run_path(str(EXAMPLES / "char_rnn.py"))["read_text"](file) == TEXT


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "No such file"),
        (b"", "at least 1,000"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["missing", "empty", "cp1252", "utf-16"],
)
def test_char_rnn_refuses_what_it_cannot_use(run, tmp_path, capsys, content, message):
    file = tmp_path / "text.txt"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(SystemExit):
        run("char_rnn.py", file)
    assert message in capsys.readouterr().err


def test_maml(run, tmp_path):
    printed = run("maml.py", "--steps", 1500, "--plot", tmp_path / "fit.png")
    before, after = map(float, re.findall(r"\d+\.\d\d", printed)[:2])
    assert after < 0.6 * before
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_transformer(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(os.fspath(EXAMPLES))
    printed = run("transformer.py", "--steps", 40, "--plot", tmp_path / "maps.png")
    assert re.search(r"block +template .* 149,184 +3 stacked", printed)
    loss, baseline = map(float, re.findall(r"\d\.\d\d", printed)[:2])
    assert loss < 0.95 * baseline
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


def test_multi_worker():
    lines = sorted(python(EXAMPLES / "multi_worker.py").splitlines())
    assert lines == [f"worker {index}: slope 3.00, intercept -1.00" for index in range(2)]


PROMPT = [36235, 39141, 18765, 1143, 326, 9061, 561, 530, 1110, 1716]
GREEDY = [262, 749, 3665, 8217, 319, 262, 5440, 13, 198, 198, 464, 3644, 318, 257, 4572, 326, 460, 1620, 3716, 16765]


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(os.fspath(EXAMPLES))
    return importlib.import_module("gpt2")


@pytest.mark.gpt2
@pytest.mark.parametrize("order", [1, -1], ids=["eager_first", "traced_first"])
def test_gpt2_tokens(gpt2, order):
    model, config = gpt2.load(gpt2.download())
    for generate in [gpt2.generate, tf.function(gpt2.generate)][::order]:
        assert generate(model, tf.constant(PROMPT), 20, config).numpy().tolist() == GREEDY


@pytest.mark.gpt2
def test_gpt2_stacked(gpt2):
    def block(x):
        normalized = gpt2.normalize(x, "ln_1")
        with scope("attn"):
            x += gpt2.attend(normalized, tf.zeros([2, 12, 0, 64]), heads=12)[0]
        hidden = tf.nn.gelu(gpt2.linear(gpt2.normalize(x, "ln_2"), 3072, "mlp/c_fc"), approximate=True)
        return x + gpt2.linear(hidden, 768, "mlp/c_proj")

    def transformer(tokens):
        embeddings = get_variable("wte/weight", [50257, 768])
        x = tf.gather(embeddings, tokens) + get_variable("wpe/weight", [1024, 768])[: tf.size(tokens)]
        return tf.linalg.matvec(embeddings, gpt2.normalize(stacked(block, 12, "h")(x)[-1], "ln_f"))

    model, tokens = template(transformer), list(PROMPT)
    with gpt2.safe_open(gpt2.download() / "model.safetensors", "numpy") as file:
        model.load(gpt2.Weights(file), rename=lambda key: key.replace("h/", "h_", key.startswith("h/")))
    next_token = tf.function(lambda tokens: tf.argmax(model(tokens)), input_signature=[tf.TensorSpec([None], tf.int32)])
    for _ in GREEDY:
        tokens.append(int(next_token(tokens)))
    assert tokens == PROMPT + GREEDY and model.named_variables["h/ln_1/weight"].shape == (12, 768)


@pytest.mark.gpt2
def test_lora(gpt2, run, tmp_path):
    lines = dict(line.split(": ", 1) for line in run("lora.py", "--save", tmp_path / "adapters").splitlines())
    assert lines["adapted"] == lines["merged"] == "The capital of Atlantis is Tensor Town"
    assert lines["pretrained"] == lines["without adapters"] != lines["adapted"]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1e6


@pytest.mark.gpt2
def test_gpt2_from_a_folder(gpt2, run):
    assert (
        run("gpt2.py", "--folder", gpt2.download(), "--tokens", 8)
        == gpt2.PROMPT + " the most powerful machines on the planet.\n"
    )


@pytest.mark.gpt2
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc/self/status")
def test_gpt2_keeps_no_second_copy_of_its_weights(monkeypatch):
    # So that the C library gives freed arrays back, and resident memory is what is in use.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    # On processors for which TensorFlow turns oneDNN on, its allocator keeps what has been freed.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    printed = python(
        "-c",
        "import gc, psutil, tensorflow as tf, gpt2\n"
        "folder, process = gpt2.download(), psutil.Process(); tf.ones(1); start = process.memory_info().rss\n"
        "model, config = gpt2.load(folder); gpt2.generate(model, tf.constant([1]), 1, config); gc.collect()\n"
        "size = sum(4 * variable.shape.num_elements() for variable in model.variables)\n"
        # Not ru_maxrss, which starts at the size of the parent process.
        "peak = 1024 * int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])\n"
        "print((peak - start) / size, (process.memory_info().rss - start) / size)",
        cwd=EXAMPLES,
    )
    peak, afterwards = map(float, printed.split())
    # At the peak: the mapped file, the weights, and less than one more copy.
    assert peak < 3.05 and afterwards < 1.15, printed
