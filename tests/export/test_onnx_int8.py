"""Test the ONNX export with `--precision int8`, which must multiply in 8 bits."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.export.variants import SENTENCES, exported, saved_variant
from transformer import Translator
from transformer.export.onnx import int8
from transformer.export.onnx.builder import Builder, Value
from transformer.model.quantization import outlier_columns
from transformer.model.saved_model import open_model, save_model


def run_linear(inputs, weight, outlier_columns=()):
    """Run the nodes of one int8 linear layer with ONNX Runtime."""
    builder = Builder("int8", "int8")
    builder.outlier_columns = np.array(outlier_columns, np.int64)
    output = int8.output_projection(builder, Value("inputs", inputs.dtype, 2), weight)
    ports = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)]
        for name in ("inputs", output)
    ]
    graph = onnx.helper.make_graph(builder.nodes, "linear", *ports, builder.initializers)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"inputs": inputs})[0]


def test_a_linear_layer_gives_exact_integer_sums_with_a_scale_for_each_row():
    rng = np.random.RandomState(0)
    integer_inputs = rng.randint(-127, 128, (9, 300))
    integer_weight = rng.randint(-127, 128, (37, 300))
    for integers in (integer_inputs, integer_weight):
        integers[:, 0] = 127
        integers[:2] = [[127], [-127]]  # Two such products overflow a sum of 16 bits.
    inputs = integer_inputs * 2.0 ** rng.randint(-20, 20, (9, 1))
    weight = integer_weight * 2.0 ** rng.randint(-8, 8, (37, 1))
    # Rounding must remove this noise. A matmul in fp32 would keep it.
    noise = np.abs(inputs[:, :1]) / 127 * rng.uniform(-0.4, 0.4, inputs.shape)
    noisy_inputs = inputs + noise * (np.abs(integer_inputs) < 127)
    actual = run_linear(noisy_inputs.astype(np.float32), weight.astype(np.float32))
    np.testing.assert_allclose(actual, inputs @ weight.T, rtol=1e-6)


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden():
    inputs = np.array([[0, 0, 0], [np.inf, 1, 2], [np.nan] * 3, [1, 1, 1]], np.float32)
    outputs = run_linear(inputs, np.array([[1, 1, 1], [0, 0, 0]], np.float32))
    assert not np.isfinite(outputs[1:3]).any()
    np.testing.assert_allclose(outputs[[0, 3]], [[0, 0], [3, 0]], rtol=1e-4)


def test_the_columns_with_a_large_gain_are_multiplied_in_fp32():
    rng = np.random.RandomState(0)
    gain = rng.uniform(0.5, 2, 256)
    assert not len(outlier_columns(gain))
    gain[[7, 100]] = 200, -90
    states = (rng.randn(5, 256) * gain).astype(np.float32)
    table = rng.randn(50, 256).astype(np.float32)

    def error(columns):
        return np.abs(run_linear(states, table, columns) - states @ table.T).mean()

    assert outlier_columns(gain).tolist() == [7, 100]
    assert error([7, 100]) < 0.3 and error([]) > 3


@pytest.fixture(scope="module")
def int8_folder(trained_run, tmp_path_factory):
    return exported(trained_run, "--format onnx --precision int8", tmp_path_factory.mktemp("int8"))


@pytest.mark.slow
def test_the_optimized_graphs_multiply_integers_and_hold_no_weight_in_fp32(int8_folder, tmp_path):
    spec = open_model(int8_folder).card.spec
    # An encoder layer has 4 linear layers. A decoder layer has 7, of which the encoder graph runs
    # the one for the memory. The step graph also has the output projection.
    counts = {
        "encoder": 4 * spec.encoder_layers + spec.decoder_layers,
        "decoder_step": 6 * spec.decoder_layers + 1,
    }
    for name, count in counts.items():
        onnx.checker.check_model(int8_folder / f"{name}.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / f"{name}.onnx")
        onnxruntime.InferenceSession(int8_folder / f"{name}.onnx", options)
        graph = onnx.load(options.optimized_model_filepath).graph
        constants = {
            constant.name: onnx.numpy_helper.to_array(constant) for constant in graph.initializer
        }
        matrices = {
            name: array
            for name, array in constants.items()
            if array.ndim == 2 and min(array.shape) >= spec.hidden_size
        }
        assert {array.dtype for array in matrices.values()} == {np.dtype(np.uint8)}
        users = [node.op_type for node in graph.node if set(node.input) & set(matrices)]
        assert set(users) == {"MatMulInteger", "Gather"}
        assert users.count("MatMulInteger") == count


@pytest.mark.slow
def test_results_are_near_those_of_fp32(int8_folder, translator):
    export = Translator.load(int8_folder, precision="int8")
    expected = translator.translate(SENTENCES)
    assert sum(map(str.__eq__, export.translate(SENTENCES), expected)) >= 194
    differences = np.subtract(*(model.score(SENTENCES, expected) for model in (export, translator)))
    assert 0 < np.abs(differences).mean() < 0.02


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_few_large_columns_do_not_ruin_the_output_projection(trained_run, tmp_path):
    # As in GPT-2, two columns of the final states are large and add almost nothing to a softmax.
    stored = open_model(trained_run)
    weights = {name: np.array(weight) for name, weight in stored.read_weights().items()}
    weights["decoder.norm.gamma"][[3, 40]] = 15
    weights["decoder.norm.beta"][[3, 40]] = 300
    weights["target_embedding"][:, [3, 40]] = 0.01
    save_model(tmp_path / "model", stored.card, weights)
    model = Translator.load(tmp_path / "model")
    export = Translator.load(exported(tmp_path / "model", "--format onnx --precision int8"))
    pairs = SENTENCES, model.translate(SENTENCES)
    assert np.abs(np.subtract(export.score(*pairs), model.score(*pairs))).mean() < 0.03


def assert_independent_of_the_batch(folder, lines):
    export = Translator.load(folder)
    alone, together = (
        [best for (best,) in export.translate_n_best(lines, 1, batch_size=size)] for size in (1, 64)
    )
    assert [best.text for best in alone] == [best.text for best in together]
    # One scale for a whole batch would change almost every log-probability by more than this.
    differences = [first.log_prob - second.log_prob for first, second in zip(alone, together)]
    assert np.quantile(np.abs(differences), 0.9) < 1e-5


@pytest.mark.slow
def test_results_do_not_depend_on_the_batch(int8_folder):
    assert_independent_of_the_batch(int8_folder, SENTENCES[:64])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bart", "rotary", "alibi gpt"])
def test_each_family_scores_near_fp32_in_any_batch(translator, tmp_path, name):
    model = saved_variant(name, translator, tmp_path)
    folder = exported(model, "--format onnx --precision int8")
    lines = [" ".join(line.split()[: 1 + index % 5]) for index, line in enumerate(SENTENCES[:40])]
    assert_independent_of_the_batch(folder, lines)
    pairs = ["We", "We meet"], ["Wir treffen uns", "Wir"]
    expected = Translator.load(model).score(*pairs)
    assert Translator.load(folder).score(*pairs) == pytest.approx(expected, rel=0.01)
