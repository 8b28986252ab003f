"""Every layer in `keras.layers` that has weights or random state, and small backbones of keras-hub."""

import functools
import inspect

import pytest
import tensorflow as tf
from conformance import Case, check, draws_anew, floats, forms
from support import KERAS_3, keras

pytestmark = pytest.mark.conformance
layers = keras.layers


def built(layer, shape):
    with tf.init_scope():
        layer.build(shape)
    return layer


# What a constructor gets for each parameter that has no default.
REQUIRED = {
    **dict.fromkeys(["units", "filters", "output_dim", "num_heads", "key_dim", "head_dim", "num_query_heads"], 2),
    **dict.fromkeys(["kernel_size", "num_key_value_heads", "n", "pool_size", "axes"], 1),
    **dict.fromkeys(["height", "width", "input_dim", "num_bins", "output_size"], 3),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.3),
    "value_range": (0, 1),
}
SPECIAL = {
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2)),
    "EinsumDense": lambda: layers.EinsumDense("ab,bc->ac", 2, bias_axes="c"),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "AugMix": lambda: layers.AugMix((0, 1), num_chains=1, chain_depth=1, all_ops=False),
    "RandAugment": lambda: layers.RandAugment((0, 1), num_ops=1),
    "Attention": lambda: layers.Attention(use_scale=True),
    "Normalization": lambda: built(layers.Normalization(), (2, 4)),  # Keras 3 cannot build it in a trace.
    "Pipeline": lambda: layers.Pipeline([layers.RandomFlip()]),
    "RandomPosterization": lambda: layers.RandomPosterization((1, 4), (0, 1)),
    "RNN": lambda: layers.RNN(layers.GRUCell(2)),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "StackedRNNCells": lambda: layers.RNN(layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(2)])),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram(frame_length=2, frame_step=1, fft_length=2, trainable=True),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "RandomColorJitter": lambda: layers.RandomColorJitter((0, 1), 0.3, 0.3),
}
# These wrap a user's code or another framework's, or have no state, and none of the inputs below fits them.
WITHOUT_STATE = {
    *("Layer", "Wrapper", "InputLayer", "Lambda", "AbstractRNNCell", "DenseFeatures", "Activation"),
    *("FlaxLayer", "JaxLayer", "TorchModuleWrapper", "TFSMLayer", "Permute", "Reshape", "Discretization"),
    *("CategoryEncoding", "TextVectorization", "StringLookup", "HashedCrossing", "MaxNumBoundingBoxes"),
    *("Cropping3D", "Dot", "Hashing", "IntegerLookup", "MelSpectrogram"),
}
SHAPES = [(2, 4), (2, 4, 4), (2, 8, 1), (2, 6, 6, 3), (2, 4, 4, 4), (2, 3, 4, 4, 2), (1, 2, 3, 3, 3, 2)]
CLASSES = {cls.__name__: cls for _, cls in inspect.getmembers(layers, inspect.isclass) if issubclass(cls, layers.Layer)}


def maker(name):
    if name in SPECIAL:
        return SPECIAL[name]
    parameters = inspect.signature(CLASSES[name].__init__).parameters.values()
    needed = [
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    options = {parameter: REQUIRED[parameter] for parameter in needed[1:]}
    if name.endswith("Cell"):
        return lambda: layers.RNN(CLASSES[name](**options))
    return lambda: CLASSES[name](**options)


def call(arguments, layer, training):
    takes_training = "training" in inspect.signature(layer.call).parameters
    return layer(*arguments, **({"training": training} if takes_training else {}))


def case_for(name):
    """With the first inputs that the plain layer takes."""
    tensors = [floats(*shape) for shape in SHAPES]
    for arguments in [*([x] for x in tensors), *([x, x] for x in tensors[1:2]), *([[x, x]] for x in tensors[1:2])]:
        case = Case(maker(name), functools.partial(call, arguments))
        try:
            case.use(layer := case.make(), True)
        except Exception:
            continue
        return case, layer
    pytest.fail(f"{name} takes none of the inputs. Add it to SPECIAL or WITHOUT_STATE.")


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - WITHOUT_STATE))
def test_layer(name, tmp_path):
    case, layer = case_for(name)
    if layer.variables or draws_anew(functools.partial(case.use, layer)):
        for form in ("inline", "once"):
            check(case, form, tmp_path)


def text_model(name, **options):
    sizes = {"vocabulary_size": 8, "num_layers": 2, "hidden_dim": 4, "intermediate_dim": 8}
    return f"{name}Backbone", sizes | options


BACKBONES = dict(
    [
        text_model("GPT2", num_heads=2, max_sequence_length=4),
        text_model("Bert", num_heads=2, max_sequence_length=4),
        text_model("Llama", num_query_heads=2, num_key_value_heads=1),
        text_model("Gemma", num_query_heads=2, num_key_value_heads=1, head_dim=2),
        text_model("T5", num_heads=2),
        (
            "ResNetBackbone",
            {
                **{"input_conv_filters": [64], "input_conv_kernel_sizes": [3], "block_type": "basic_block"},
                **{"stackwise_num_filters": [64], "stackwise_num_blocks": [2], "stackwise_num_strides": [1]},
            },
        ),
    ]
)


@pytest.mark.skipif(not KERAS_3, reason="keras-hub needs Keras 3")
@forms
@pytest.mark.parametrize("name", BACKBONES)
def test_backbone(name, form, tmp_path):
    import keras_hub

    def use(model, training):
        if not isinstance(model.input, dict):
            return model(floats(2, 8, 8, 3), training=training)
        ids = {key: tf.constant([[1, 2, 3] if "token" in key else [1, 1, 1]]) for key in model.input}
        return model(ids, training=training)

    check(Case(lambda: getattr(keras_hub.models, name)(**BACKBONES[name]), use), form, tmp_path)
