"""Compiles one chip's graphs with the real Ascend operators, and prints their operators' types.

Run as `simulate.py CHIP PRECISION [families]` with MS_SIMULATION_LEVEL=0. Nothing is executed.
"""

import json
import sys

import mindspore as ms
from mindspore import nn
from mindspore.train import anf_ir_pb2

import transformer.training.step.update
from tests.helpers import tiny_config
from transformer import TransformerTrainOneStepCell, TransformerTrainOneStepWithLossScaleCell
from transformer.config.registry import builder_of
from transformer.decoding.engines.device_engine import placeholder
from transformer.decoding.graph_signatures import signatures
from transformer.decoding.graphs import EncoderGraph, ScoreGraph, StepGraph
from transformer.model.transformer import Transformer
from transformer.runtime.backend import inference_backend
from transformer.runtime.device import assume_chip, start_device, zeros
from transformer.training.optimizers.lr_schedules import build_schedule
from transformer.training.optimizers.optimizer import Optimizer
from transformer.training.step.train_step import TrainStep

FLOATS = {"DT_FLOAT32": "fp32", "DT_FLOAT16": "fp16", "DT_BFLOAT16": "bf16"}


def compiled(cell, inputs):
    """For each kind of operator, the float types of its first output. Branches are not entered."""
    cell.compile(*inputs)
    types = {}
    for node in anf_ir_pb2.ModelProto.FromString(cell.get_func_graph_proto()).graph.node:
        output = (node.output_type.sequence_type.elem_types or [node.output_type])[0]
        name = FLOATS.get(anf_ir_pb2.DataType.Name(output.tensor_type.elem_type))
        types[node.op_type] = sorted({*types.get(node.op_type, []), name} - {None})
    stored = {str(parameter.dtype) for parameter in cell.get_parameters()}
    return {**types, "parameters": sorted(name for name in stored if "Float" in name)}


def decoding_inputs(spec, precision):
    sizes = {
        "sentences": 4,
        "hypotheses": 8,
        "cache_rows": 8,
        "source_length": 32,
        "cache_length": 32,
    }
    return (
        [
            placeholder(port._replace(shape=[sizes.get(size, size) for size in port.shape]))
            for port in signature.inputs
        ]
        for signature in signatures(spec, precision).values()
    )


def families(chip, precision):
    """The fields of T5 and GPT-2, with recomputation and the rarer options."""
    start_device("cpu")
    shapes = {
        "t5": "model={positions: relative, norm: rms, gated_ffn: true, wide_outputs: true}",
        "gpt2": "model={encoder_layers: 0, positions: rotary, kv_heads: 1, output_bias: true, "
        "low_precision_norm: true, logit_soft_cap: 30}",
    }
    usual = [
        "model={activation: gelu_tanh, dropout: 0.1}",
        "training={recompute: true, r_drop: 1, z_loss: 1e-4}",
    ]
    graphs = {}
    with assume_chip(chip):
        for name, shape in shapes.items():
            trainer = TrainStep(
                tiny_config(f"training.precision={precision}", shape, *usual), 1, 10
            )
            graphs[name] = compiled(trainer.cell, [zeros((4, 32), ms.int32)] * 6)
            inputs = decoding_inputs(trainer.model.spec, precision)
            for graph, graph_inputs in zip((EncoderGraph, StepGraph), inputs):
                graphs[f"{name} {graph.__name__}"] = compiled(graph(trainer.model), graph_inputs)
        for name in ("adafactor", "lion_8bit", "clip_lion", "adalr_lion"):
            config = tiny_config(f"training.optimizer.name={name}", "training.schedule.name=cosine")
            rule = builder_of(config.training.optimizer)(
                dict(list(trainer.model.named_weights().items())[:2]), config.training.optimizer
            )
            optimizer = Optimizer(
                [rule], build_schedule(config.training, trainer.units, 9), config.training.optimizer
            )
            optimizer.add_moving_average(0.9, "stock")
            graphs[name] = compiled(
                optimizer, [tuple(zeros(weight.shape, ms.float32) for weight in rule.weights)]
            )
    print(json.dumps(graphs))


def main(chip, precision):
    start_device("cpu")
    transformer.training.step.update.data_parallel_position = lambda: (1, 8)
    batch = [zeros((4, 32), ms.int32)] * 6
    graphs = {}
    with assume_chip(chip):
        variants = {
            "one step": ["model.norm=rms", "training.optimizer.name=muon"],
            "loss scale": [
                "runtime={dropout: hashed, optimizer: portable}",
                "runtime={norm: portable, attention: portable}",
            ],
            "accumulation": [],
        }
        for name, overrides in variants.items():
            config = tiny_config(f"training.precision={precision}", "model.dropout=0.1", *overrides)
            trainer = TrainStep(config, micro_batches=2, planned_updates=10)
            network, optimizer, cell = trainer.network, trainer.optimizer, trainer.cell
            if name == "one step":
                cell = TransformerTrainOneStepCell(network, optimizer)
            elif name == "loss scale":
                scaler = nn.DynamicLossScaleUpdateCell(1024.0, 2, 10)
                cell = TransformerTrainOneStepWithLossScaleCell(network, optimizer, scaler)
            graphs[name] = compiled(cell, batch)

        spec = trainer.model.spec
        encoder_inputs, step_inputs = decoding_inputs(spec, precision)
        models = {
            "validation": trainer.model,
            "translation": Transformer(spec, inference_backend(precision)),
        }
        for use, model in models.items():
            graphs[f"{use} encoder"] = compiled(EncoderGraph(model), encoder_inputs)
            graphs[f"{use} step"] = compiled(StepGraph(model), step_inputs)
            graphs[f"{use} scorer"] = compiled(ScoreGraph(model), batch[:5])
    print(json.dumps(graphs))


if __name__ == "__main__":
    (families if sys.argv[3:] else main)(*sys.argv[1:3])
