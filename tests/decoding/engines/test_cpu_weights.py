"""Compare the CPU's products of packed weights with NumPy, in each type of weight."""

import numpy as np
import pytest
import torch

from tests.kernels.cases import VARIANTS, random, sentences, variant
from tests.runtime.test_cpu_library import run_python
from tests.translation.tiny_models import save_tiny_model
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.cpu_weights import PackedMatrix, int8_weight_limit
from transformer.model.quantization import quantize_rows
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

pytestmark = pytest.mark.usefixtures("three_threads")

SIZES = [(1, 1, 1), (7, 5, 3), (203, 70, 131), (13, 700, 1100)]  # rows, inputs, outputs
NO_OUTLIERS = np.zeros(0, int)


def linear(x, weight, weight_type, bias=None, outliers=NO_OUTLIERS):
    library = cpu_library.library()
    y = np.empty((len(x), len(weight)), np.float32)
    packed = PackedMatrix(weight, weight_type, False, outliers).arguments(bias)
    library.run([(library.address("PanelLinear"), x, *packed, np.zeros(1, np.int32), y)])
    return y


def stored(weight, weight_type):
    if weight_type == "int8":
        return quantize_rows(weight, int8_weight_limit()).dequantize()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(weight_type, torch.float32)
    return torch.tensor(weight).to(dtype).float().numpy()


@pytest.fixture(params=["packed", "packed with AMX", "plain"])
def each_int8_routine(request, monkeypatch, three_threads):
    """Also test the routines of a processor with AMX, and of oneDNN before version 3."""
    library = cpu_library.library()
    blas = cpu_library.find_blas()
    monkeypatch.setattr(library, "has_amx", request.param == "packed with AMX")
    library.configure(blas._replace(packs_int8=blas.packs_int8 and request.param != "plain"), 3)


@pytest.mark.parametrize("weight_type", ["fp32", "bf16", "fp16", "unpacked"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_a_float_product_matches_numpy(rows, inputs, outputs, weight_type):
    x, weight, bias = random(rows, inputs), random(outputs, inputs), random(outputs)
    expected = x.astype(float) @ stored(weight, weight_type).T + bias
    np.testing.assert_allclose(linear(x, weight, weight_type, bias), expected, atol=2e-4)


def test_every_fp16_number_is_widened_exactly():
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)[:, None]
    np.testing.assert_array_equal(linear(np.ones((1, 1), np.float32), numbers, "fp16"), numbers.T)


@pytest.mark.usefixtures("each_int8_routine")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES[1:])
def test_an_int8_product_is_exact_for_inputs_on_its_grid(rows, inputs, outputs):
    rng = np.random.RandomState(0)
    steps = rng.randint(0, 255, (rows, inputs))
    steps[:, :2] = 0, 254
    x = ((steps - rng.randint(0, 255, (rows, 1))) * 2.0 ** rng.randint(-9, 9, (rows, 1))).astype(
        np.float32
    )
    weight = random(outputs, inputs)
    expected = x.astype(float) @ stored(weight, "int8").T
    np.testing.assert_allclose(linear(x, weight, "int8"), expected, rtol=1e-5, atol=1e-6)


def test_int8_is_also_exact_without_vnni():
    script = (
        "import numpy as np; from transformer.decoding.engines.cpu_weights import *\n"
        "library = cpu_library.library(); x, y = np.ones((2, 40, 256), np.float32)\n"
        "weight = PackedMatrix(np.ones((256, 256), np.float32), 'int8', False, np.zeros(0))\n"
        "mode = np.zeros(1, np.int32)\n"
        "library.run([(library.address('PanelLinear'), x, *weight.arguments(), mode, y)])\n"
        "print(int8_weight_limit(), np.allclose(y, 256, 1e-4))"
    )
    assert run_python("-c", script, DNNL_MAX_CPU_ISA="AVX2").stdout == "63 True\n"


def test_outlier_columns_do_not_coarsen_the_other_columns():
    x, weight = random(9, 256), random(300, 256)
    x[:, [7, 100]] *= 200
    errors = [
        np.abs(linear(x, weight, "int8", None, outliers) - x @ weight.T).mean()
        for outliers in (np.array([7, 100]), NO_OUTLIERS)
    ]
    assert errors[0] < 0.3 and errors[1] > 3


@pytest.mark.usefixtures("each_int8_routine")
@pytest.mark.parametrize("weight_type", ["fp32", "bf16", "fp16", "int8", "unpacked"])
@pytest.mark.parametrize("shape", [(3, 5), (1100, 70), (300, 700)])
def test_rows_are_looked_up_in_the_packed_table(shape, weight_type):
    library = cpu_library.library()
    table = random(*shape)
    packed = PackedMatrix(table, weight_type, True, NO_OUTLIERS)
    ids = np.arange(len(table), dtype=np.int32)
    rows = np.empty_like(table)
    inputs = (ids, ids, *packed.arguments(), packed.offsets, np.ones(1, np.float32), ABSENT)
    library.run([(library.address("Embed"), *inputs, rows)])
    np.testing.assert_array_equal(rows, stored(table, weight_type))


@pytest.mark.parametrize("name", VARIANTS)
def test_int8_scores_are_near_those_of_fp32(name):
    pairs = (sentences(9), sentences(9)[::-1])
    exact, rounded = (
        np.concatenate(CpuEngine(*variant(name), 2, weight_type).token_log_probs(*pairs))
        for weight_type in ("fp32", "int8")
    )
    assert 0 < np.abs(exact - rounded).mean() < 0.05 * exact.std()


@pytest.mark.parametrize(("weight_type", "share"), [("int8", 0.3), ("bf16", 0.52), ("fp16", 0.52)])
def test_the_weights_of_a_narrow_folder_stay_narrow(
    trained_run, translator, tmp_path, weight_type, share
):
    folder = str(tmp_path / "model")
    assert main(["import", str(trained_run), "--weights", weight_type, "--output", folder]) == 0
    narrow = Translator.load(folder)
    sizes = [model.searcher.weights.byte_count() for model in (narrow, translator)]
    assert sizes[0] < (share + 0.05) * sizes[1]
    lines = ["We meet on Monday.", "4"]
    assert narrow.translate(lines) == translator.translate(lines)


def test_a_cpu_without_int8_products_names_the_onnx_export(tmp_path):
    cpu_library.library().configure(cpu_library.find_openblas(), 1)
    with pytest.raises(UserError, match="--format onnx --precision int8"):
        Translator.load(save_tiny_model(tmp_path), precision="int8")
