"""An exponential moving average (EMA) of the weights, which is kept on the device."""

from __future__ import annotations

from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from transformer.kernels import cpu_operators
from transformer.runtime.graph_ops import graph_ops
from transformer.training.step.state_parameter import state_parameter


class MovingAverage(nn.Cell):
    """Keep a moving average of each model weight. Each call updates the averages once.

    For the first 1 / (1 - `decay`) calls, the average is the plain mean of the weights so far.
    After that, it is an exponential moving average with `decay`.
    """

    def __init__(self, weights: dict[str, Parameter], decay: float, kernel: str) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(weights.values())
        self.min_fraction = 1 - decay
        self.averages = ParameterTuple(
            state_parameter(f"average.{name}", weight.asnumpy().copy())
            for name, weight in weights.items()
        )
        self.age = state_parameter("average_age", 0.0)  # The number of updates in the average.
        self.graph_ops = graph_ops()
        self.is_fused = kernel == "fused"
        if self.is_fused:
            self.operator = cpu_operators.optimizer_step("MoveAverages")

    def construct(self) -> Tensor:
        age = self.age + 1
        self.graph_ops.assign(self.age, age)
        fraction = ops.maximum(1.0 / age, self.min_fraction)
        if self.is_fused:
            return self.operator(fraction, *(self.weights + self.averages))
        for index in range(len(self.weights)):
            average = self.averages[index]
            self.graph_ops.assign(average, average + (self.weights[index] - average) * fraction)
        return fraction
