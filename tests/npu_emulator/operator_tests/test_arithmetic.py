"""The emulated operators give what PyTorch gives, and leave their inputs as they were."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.npu_emulator.operators import ACLNN, ACLOP, TensorInfo
from tests.npu_emulator.operators.dtypes import round_to
from tests.npu_emulator.operators.float_status import STATUS

RANDOM = np.random.default_rng(0)
X, Y, DY = RANDOM.normal(size=(3, 2, 3, 4)).astype(np.float32)
WEIGHT, BIAS = RANDOM.normal(size=(2, 4)).astype(np.float32)
MATRICES = RANDOM.normal(size=(2, 4, 4)).astype(np.float32)
POSITIVE = np.abs(X) + 0.5
WHOLE = RANDOM.integers(-9, 9, (2, 3, 4), np.int32)
TIES = np.array([[1, 3, 3, 2, 3], [2, 2, 0, 5, 5]], np.float32)
COLUMNS = np.argsort(Y, -1)[:, :2, :3]
ROWS = np.array([2, 0, 2])
IDS = np.array([[1, 4, 1], [0, 1, 3]])
FLOAT32, INT32 = 0, 3  # ACL's numbers for these dtypes


def gradient(function):
    """Return a function of the output's gradient and the inputs that gives their gradients."""

    def backward(dy, *inputs):
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*inputs), inputs, dy)

    return backward


def tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensors(item) for item in value]
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def flattened(value):
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in flattened(item)]
    if value is None:
        return []
    return [np.asarray(value.detach() if isinstance(value, torch.Tensor) else value)]


def assert_same(actual, expected):
    actual, expected = flattened(actual), flattened(expected)
    assert [array.shape for array in actual] == [array.shape for array in expected]
    for result, reference in zip(actual, expected):
        np.testing.assert_allclose(result, reference, rtol=2e-5, atol=2e-6)


def compute(name, *inputs, **attributes):
    originals = copy.deepcopy(inputs)
    results = {**ACLNN, **ACLOP}[name].compute(*inputs, **attributes)
    for value, original in zip(flattened(inputs), flattened(originals)):
        np.testing.assert_array_equal(value, original, "The operator changed an input.")
    return results


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


def layer_norm(x, weight, bias):
    return torch.native_layer_norm(x, [4], weight, bias, 1e-5)


def rms_norm(x, weight):
    return functional.rms_norm(x, [4], weight, 1e-5), (x.square().mean(-1, True) + 1e-5).rsqrt()


# Each case has a name, its inputs, and a PyTorch function of those inputs.
# fmt: off
ACLNN_CASES = [
    ("Rsqrt", (POSITIVE,), torch.rsqrt),
    ("Reciprocal", (np.abs(WHOLE) + 1,), torch.reciprocal),
    ("Sigmoid", (X * 100,), torch.sigmoid),
    ("Erf", (X,), torch.erf),
    ("Round", (TIES / 2,), torch.round),
    ("Add", (X, WEIGHT, 0.5), lambda x, y, alpha: torch.add(x, y, alpha=alpha)),
    ("InplaceSub", (X, Y, 2), lambda x, y, alpha: x.sub_(y, alpha=alpha)),
    ("InplaceAdds", (X, 3.0, 2), lambda x, y, alpha: x.add_(y, alpha=alpha)),
    ("Muls", (WHOLE, 2654435761), torch.mul),
    ("Mul", (WHOLE * 10**8, WHOLE * 10**8), torch.mul),
    ("Divs", (WHOLE.astype(np.int8), 1000), torch.div),
    ("DivMods", (WHOLE, 4, 1), lambda x, y, mode: torch.div(x, y, rounding_mode="trunc")),
    ("DivMod", (X, Y, 1), lambda x, y, mode: torch.div(x, y, rounding_mode="trunc")),
    ("DivMods", (WHOLE, -4, 2), lambda x, y, mode: torch.div(x, y, rounding_mode="floor")),
    ("RemainderTensorScalar", (WHOLE, -4), torch.remainder),
    ("RemainderScalarTensor", (7, np.abs(WHOLE) + 1), torch.remainder),
    ("FmodScalar", (WHOLE, 4), torch.fmod),
    ("BitwiseXorScalar", (WHOLE, 0x9E3779B1), lambda x, y: (x.long() ^ y).int()),
    ("Clamp", (X, None, 0.5), torch.clamp),
    ("ClampMin", (X, 0.5), torch.clamp_min),
    ("ClampTensor", (X, Y, DY), torch.clamp),
    ("Addcmul", (X, Y, DY, 0.3), lambda x, y, z, value: torch.addcmul(x, y, z, value=value)),
    ("Addcdiv", (X, Y, POSITIVE, 0.3), lambda x, y, z, value: torch.addcdiv(x, y, z, value=value)),
    ("Lerp", (X, Y, DY), torch.lerp),
    ("Lerps", (X, Y, 0.1), torch.lerp),
    ("InplaceMaskedFillScalar", (X, WEIGHT > 0, -3e4), torch.masked_fill),
    ("InplaceFillTensor", (X, np.array(2.0)), torch.Tensor.fill_),
    ("Arange", (1, 8, 3), torch.arange),
    ("Arange", (1.0, -1.0, -0.25), torch.arange),
    ("Expand", (X[:, :1], [5, -1, 3, 4]), torch.Tensor.expand),
    ("Repeat", (X, [2, 1, 2, 1]), torch.Tensor.repeat),
    ("Flip", (X, [0, -1]), torch.flip),
    ("Cat", ([X, np.zeros(0, np.float32), Y], 1), torch.cat),
    ("SplitTensor", (X, 3, -1), torch.split),
    ("SplitWithSize", (X, [1, 2], 1), torch.split),
    ("Slice", (X, -1, -3, 99, 2), torch.ops.aten.slice),
    ("ConstantPadNd", (X, [1, -2, -1, 2], 7.0), torch.constant_pad_nd),
    ("ReduceSum", (X, [], False, FLOAT32), lambda x, *_: x.sum()),
    ("ReduceSum", (X * 3, [0, -1], True, INT32), lambda x, *_: x.int().sum((0, -1), True)),
    ("Mean", (X, [1], False, FLOAT32), lambda x, *_: x.mean(1)),
    ("Amin", (X, [], True), torch.amin),
    ("Any", (X > 1, [1], False), torch.any),
    ("MaxDim", (TIES, 1, True), torch.max),
    ("MinDim", (TIES, 1, False), torch.min),
    ("ArgMax", (TIES, -1, False), torch.argmax),
    ("LogSumExp", (X * 100, [1], False), torch.logsumexp),
    ("Norm", (X, 2.0, [], False), lambda x, *_: x.norm()),
    *[("LinalgVectorNorm", (X, order, [1], True, FLOAT32),
       lambda x, order, *_: torch.linalg.vector_norm(x, order, 1, True))
      for order in (0, 1, 3, np.inf, -np.inf)],
    ("Cumsum", (X > 0, 1, INT32), lambda x, *_: x.cumsum(1)),
    ("Cummax", (TIES, 1), torch.cummax),
    ("Cummax", (X, 0), torch.cummax),
    ("AllFinite", (X,), lambda x: False),
    ("AllFinite", (np.array([1, np.inf]),), lambda x: True),
    ("Gather", (X, -1, COLUMNS), torch.gather),
    ("IndexSelect", (X, 1, ROWS), torch.index_select),
    ("Index", (X, [np.zeros(0, int), ROWS, -ROWS]), lambda x, index: x[:, index[1], index[2]]),
    ("Embedding", (X.reshape(6, 4), IDS), lambda table, ids: functional.embedding(ids, table)),
    ("EmbeddingDenseBackward", (DY, IDS, 6, -1, False), torch.ops.aten.embedding_dense_backward),
    ("EmbeddingDenseBackward", (DY, IDS, 6, 4, True), torch.ops.aten.embedding_dense_backward),
    ("IndexAdd", (X, 1, ROWS, Y, 0.5), lambda *inputs: torch.index_add(*inputs[:4], alpha=0.5)),
    ("InplaceIndexCopy", (X, 1, ROWS[:2], Y[:, :2]), torch.index_copy),
    ("Scatter", (X, 2, COLUMNS, Y, 0), lambda *inputs: torch.scatter(*inputs[:4])),
    ("InplaceScatter", (X, 2, COLUMNS // 2, Y, 2),
     lambda *inputs: torch.scatter_reduce(*inputs[:4], "prod")),
    ("ScatterValue", (X, 2, COLUMNS, 5.0, 0), lambda *inputs: torch.scatter(*inputs[:4])),
    ("ScatterAdd", (X, 1, COLUMNS // 2, Y), torch.scatter_add),
    ("OneHot", (IDS, 5, np.ones(1), np.zeros(1), 1), lambda ids, *_: functional.one_hot(ids).mT),
    ("Sort", (TIES, True, 1, True), lambda x, *_: x.sort(stable=True, descending=True)),
    ("Topk", (X, 2, 1, True, True), torch.topk),
    ("Topk", (X, 3, -1, False, True), torch.topk),
    ("Addmm", (BIAS, X[0], MATRICES[0], 0.5, 2, 0),
     lambda *inputs: torch.addmm(*inputs[:3], beta=0.5, alpha=2)),
    ("Baddbmm", (Y * np.nan, X, MATRICES, 0, 2, 0),
     lambda *inputs: torch.baddbmm(*inputs[:3], beta=0, alpha=2)),
    ("Gelu", (X,), tanh_gelu),
    ("GeluV2", (X, 0), lambda x, _: functional.gelu(x)),
    ("GeluBackward", (DY, X), gradient(tanh_gelu)),
    ("GeluBackwardV2", (DY, X, "none"), lambda dy, x, _: gradient(functional.gelu)(dy, x)),
    ("Silu", (X,), functional.silu),
    ("SiluBackward", (DY, X), gradient(functional.silu)),
    ("SigmoidBackward", (DY, X), torch.ops.aten.sigmoid_backward),
    ("TanhBackward", (DY, X), torch.ops.aten.tanh_backward),
    ("ThresholdBackward", (DY, X, 0.5), torch.ops.aten.threshold_backward),
    ("Softmax", (X * 50, 1), torch.softmax),
    ("LogSoftmax", (X, -1), torch.log_softmax),
    ("SoftmaxBackward", (DY, X, 1),
     lambda *inputs: torch._softmax_backward_data(*inputs, torch.float)),
    ("LogSoftmaxBackward", (DY, X, 1),
     lambda *inputs: torch._log_softmax_backward_data(*inputs, torch.float)),
    ("LayerNorm", (X, [4], WEIGHT, BIAS, 1e-5), torch.native_layer_norm),
    ("LayerNorm", (X, [3, 4], None, None, 1e-5), torch.native_layer_norm),
    ("AddLayerNorm", (X, Y, WEIGHT, BIAS, DY, 1e-5, True),
     lambda x, y, weight, bias, z, *_: (layer_norm(x + y + z, weight, bias), x + y + z)),
    ("RmsNorm", (X, WEIGHT, 1e-5), lambda x, weight, _: rms_norm(x, weight)),
    ("AddRmsNorm", (X, Y, WEIGHT, 1e-5), lambda x, y, weight, _: (rms_norm(x + y, weight), x + y)),
]

# These have their attributes too.
BEGIN, END, STRIDES = np.array([[1, 0, 3], [2, 0, 0], [1, 1, -2]])
MASKS = {"shrink_axis_mask": 1, "ellipsis_mask": 2, "end_mask": 4}
LEGACY_CASES = [
    ("BiasAdd", (X, WEIGHT), {}, torch.add),
    ("BiasAdd", (X, WEIGHT[:3]), {"data_format": "NCHW"}, lambda x, bias: x + bias[:, None]),
    ("BiasAddGrad", (DY,), {"data_format": "NCHW"}, lambda dy: dy.sum((0, 2))),
    ("ReduceSum", (X, np.zeros(0, int)), {}, lambda x, _: x),
    ("ReduceSum", (X, np.zeros(0, int)), {"noop_with_empty_axes": False}, lambda x, _: x.sum()),
    ("ReduceMax", (X, np.array(1)), {"keep_dims": True}, lambda x, _: x.amax(1, True)),
    ("RsqrtGrad", (POSITIVE**-0.5, DY), {}, lambda y, dy: gradient(torch.rsqrt)(dy, y**-2)),
    ("SqrtGrad", (POSITIVE**0.5, DY), {}, lambda y, dy: gradient(torch.sqrt)(dy, y**2)),
    ("GeluGrad", (DY, X, Y), {}, lambda dy, x, _: gradient(tanh_gelu)(dy, x)),
    ("Slice", (X, np.array([1, 0, 1]), np.array([1, -1, 2])), {}, lambda x, *_: x[1:, :, 1:3]),
    ("StridedSlice", (X, BEGIN, END, STRIDES), MASKS, lambda x, *_: x[1, :, [3, 1]]),
    ("StridedSliceGrad", (np.array(X.shape), BEGIN, END, STRIDES, DY[0, :, :2]), MASKS,
     lambda *inputs: gradient(lambda x: x[1, :, [3, 1]])(inputs[-1], torch.zeros(X.shape))),
    ("GatherV2", (X, -ROWS, np.array(1)), {"negative_index_support": True},
     lambda x, rows, _: x[:, rows]),
    ("ScatterUpdate", (X[0], ROWS[:2], Y[0, :2]), {},
     lambda x, index, updates: x.index_copy(0, index, updates)),
    ("ScatterElements", (X, COLUMNS // 2, Y[:, :2, :3]), {"axis": 2, "reduction": "add"},
     lambda x, index, updates: x.scatter_add(2, index, updates)),
    ("UnsortedSegmentSum", (X, IDS - 1, np.array(4)), {},
     lambda x, ids, _: torch.ops.aten.embedding_dense_backward(x, ids + 1, 5, -1, False)[1:]),
    ("TopK", (X, np.array(2)), {}, lambda x, _: x.topk(2)),
    ("Unpack", (X,), {"num": 3, "axis": 1}, lambda x: x.unbind(1)),
    ("Split", (np.array(2), X), {"num_split": 2}, lambda _, x: x.chunk(2, 2)),
]
# fmt: on


@pytest.mark.parametrize(
    ("name", "inputs", "reference"), ACLNN_CASES, ids=[case[0] for case in ACLNN_CASES]
)
def test_an_aclnn_operator_matches_pytorch(name, inputs, reference):
    assert_same(compute(f"aclnn{name}", *inputs), reference(*tensors(inputs)))


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "reference"),
    LEGACY_CASES,
    ids=[case[0] for case in LEGACY_CASES],
)
def test_a_legacy_operator_matches_pytorch(name, inputs, attributes, reference):
    assert_same(compute(name, *inputs, **attributes), reference(*tensors(inputs)))


def test_the_gradients_of_layer_norm_match_pytorch():
    _, mean, rstd = compute("aclnnLayerNorm", X + Y, [4], WEIGHT, BIAS, 1e-5)
    backward = gradient(lambda *inputs: layer_norm(*inputs)[0])
    dx, dweight, dbias = backward(*tensors([DY, X + Y, WEIGHT, BIAS]))
    inputs = (DY, X + Y, [4], mean, rstd, WEIGHT, BIAS)
    assert_same(compute("aclnnLayerNormBackward", *inputs, [1, 1, 1]), (dx, dweight, dbias))
    assert compute("aclnnLayerNormBackward", *inputs, [1, 0, 1])[1] is None
    fused = compute("aclnnAddLayerNormGrad", DY, X, Y, rstd, mean, WEIGHT, POSITIVE)
    assert_same(fused, (dx + tensors(POSITIVE), dweight, dbias))


def test_the_gradients_of_rms_norm_match_pytorch():
    _, rstd = compute("aclnnRmsNorm", X, WEIGHT, 1e-5)
    expected = gradient(lambda *inputs: rms_norm(*inputs)[0])(*tensors([DY, X, WEIGHT]))
    assert_same(compute("aclnnRmsNormGrad", DY, X, rstd, WEIGHT), expected)


@pytest.mark.parametrize("flag", [False, True])
def test_adamw_matches_pytorch_when_its_step_starts_from_zero(flag):
    parameter = torch.tensor(X, requires_grad=True)
    optimizer = torch.optim.AdamW([parameter], 0.1, (0.8, 0.9), 1e-3, 0.2, flag, maximize=flag)
    state = (X, X * 0, X * 0, X * 0)
    for step, values in enumerate([DY, Y, DY / 10]):
        parameter.grad = torch.tensor(values)
        optimizer.step()
        options = (0.1, 0.8, 0.9, 0.2, 1e-3, flag, flag)
        state = compute("aclnnApplyAdamWV2", *state, values, np.array([step]), *options)
    assert_same(state[0], parameter)


def test_the_legacy_adam_matches_pytorch_once_the_bias_correction_has_faded():
    parameter = torch.tensor(X, requires_grad=True)
    parameter.grad = torch.tensor(DY)
    optimizer = torch.optim.AdamW([parameter], 0.1, (0.8, 0.9), 1e-3, 0.2)
    state = {"step": torch.tensor(1e4), "exp_avg": tensors(Y), "exp_avg_sq": tensors(POSITIVE)}
    optimizer.state[parameter] = state
    optimizer.step()
    options = (0.1, 0.8, 0.2, 0.9, 0.1, 0.2, 1e-3)
    results = compute("AdamApplyOneWithDecayAssign", DY, POSITIVE, Y, X, *options)
    assert_same(results, (state["exp_avg_sq"], state["exp_avg"], parameter))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_to_half_precision_matches_pytorch(dtype):
    values = np.append(X, np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e5, 0, np.inf]))
    expected = torch.tensor(values).to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(round_to(dtype, values), expected)


def compute_on(chip, operator, dtype, *values):
    inputs = [
        TensorInfo(dtype, value.shape) if isinstance(value, np.ndarray) else value
        for value in values
    ]
    return operator.compute_on(chip, inputs, values)


@pytest.mark.parametrize(
    ("chip", "math_type", "expected"),
    [("a2", 0, 2**-11 + 2**-14), ("a2", 1, 2**-11), ("a3", 2, 2**-10), ("910a", 1, 2**-10)],
)
def test_the_cube_math_type_decides_how_float32_operands_are_rounded(chip, math_type, expected):
    left, right = np.float32([[[1 + 2**-11 + 2**-14]], [[1]]])
    assert compute_on(chip, ACLNN["aclnnMm"], "float32", left, right, math_type) == 1 + expected


def test_an_operand_that_a_910a_casts_down_saturates_and_sets_the_status(monkeypatch):
    monkeypatch.setattr(STATUS, "saturates", True)
    monkeypatch.setattr(STATUS, "is_set", False)
    left, right = np.float32([[[1e6]], [[1]]])
    assert compute_on("910a", ACLNN["aclnnMm"], "float32", left, right, 1) == 65504
    assert compute("NPUGetFloatStatusV2").any()
    compute("NPUClearFloatStatusV2")
    assert not compute("NPUGetFloatStatusV2").any()


def test_a_910a_finds_the_top_values_in_float16():
    x, topk = np.float32([1 + 2**-12, 0]), ACLNN["aclnnTopk"]
    assert compute_on("910a", topk, "float32", x, 1, 0, True, True)[0] == 1
    assert compute_on("a2", topk, "float32", x, 1, 0, True, True)[0] == x[0]


def test_a_scalar_factor_is_rounded_for_float16_but_not_for_bfloat16():
    ones = np.ones(1, np.float32)
    assert compute_on("a2", ACLNN["aclnnMuls"], "float16", ones, 1e-9) == 0
    assert compute_on("a2", ACLNN["aclnnMuls"], "bfloat16", ones, 1e-9) == np.float32(1e-9)


@pytest.mark.parametrize("index", [-1, 6])
def test_an_embedding_index_out_of_range_is_an_error(index):
    with pytest.raises(ValueError, match="outside the range from 0 to 5"):
        compute("aclnnEmbedding", X.reshape(6, 4), np.array([index]))
