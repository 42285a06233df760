"""Decoding over the NPU emulator gives the CPU's results, and a step asks little of the host.

Each test runs this module as a program.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.decoding.paged_cases import assert_matches_the_cpu, search_with_set_backs
from tests.helpers import ROOT, tiny_config
from tests.kernels.cases import variant
from tests.npu_emulator import mark, read_log, run_on_emulator, unavailable_reason
from tests.npu_emulator.log import tensors_in
from transformer import Translator
from transformer.config.loading import load_config, recipes_folder
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.runner import NewSentence
from transformer.doctor.decoding_checks import check_paged_attention, check_top_k
from transformer.model.narrow_transformer import NarrowTransformer
from transformer.model.spec import ModelSpec
from transformer.runtime import device
from transformer.runtime.backend import decoding_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]

FUSED = "aclnnFusedInferAttentionScoreV2"
TRAINED_MODEL = ROOT / "tests/fixtures/format_1/joint"
SOURCES = [source for source, _ in sample_pairs("valid")[:6]]
# The heads of size 16 suit the fused attention, unless the model has a position bias.
SIZES = {"hidden_size": 64, "heads": 4, "decoder_layers": 1}
FAMILIES = {
    "plain": {"encoder_layers": 1},
    "rotary": {"encoder_layers": 1},  # This one and the next have grouped heads.
    "rotary gpt": {},
    "qwen": {},
    "t5": {"encoder_layers": 1},
    "t5, per layer": {"encoder_layers": 2, "positions": "relative_per_layer"},
    "alibi gpt": {},
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def run(chip, program, *arguments, cwd, **options):
    """Run a function of this module over the emulator. Return its result and the log."""
    command = ("python", "-m", __name__, program.__name__, *arguments)
    done = run_on_emulator(chip, *command, cwd=cwd, log=cwd / "calls", **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((cwd / "result.json").read_text()), read_log(cwd / "calls")


def family_model(family):
    return variant(family.partition(",")[0], **SIZES, **FAMILIES[family])


def new_engine(spec, weights):
    return ModelEngine(NarrowTransformer(spec, decoding_backend(spec), weights=weights), 2)


def translate():
    translator = Translator.load(TRAINED_MODEL, device="ascend")
    beams = translator.translate(SOURCES, beam=4)
    # Sampling without top_k needs the whole distributions.
    return [beams, translator.translate(SOURCES[:2], sample=True, temperature=0.2, seed=1)]


@pytest.mark.parametrize("chip", [exhaustive(chip) for chip in ("910a", "a2", "a3", "310p")])
def test_a_trained_model_translates_as_on_the_cpu(chip, tmp_path):
    (beams, samples), _ = run(chip, translate, cwd=tmp_path)
    translator = Translator.load(TRAINED_MODEL, device="cpu")
    assert beams == translator.translate(SOURCES, beam=4)
    assert samples == translator.translate(SOURCES[:2], sample=True, temperature=0.2, seed=1)


def search_family(family):
    engine = new_engine(*family_model(family))
    engine.limit_cache(128 * engine.bytes_per_block / 2**20)  # The emulator is slow on large pools.
    if not engine.spec.has_encoder:  # Such a model has the fewest shapes to compile.
        engine.warm_up(8)
    results = search_with_set_backs(engine)
    return [[{"ids": found.ids, "log_prob": found.log_prob} for found in beam] for beam in results]


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("a2", "rotary"),
        exhaustive("a2", "t5"),
        exhaustive("a2", "t5, per layer"),
        exhaustive("a3", "rotary gpt"),
        exhaustive("a2", "qwen"),
        exhaustive("910a", "qwen"),
        exhaustive("910a", "t5"),
        exhaustive("910a", "rotary gpt"),
        exhaustive("310p", "rotary"),
        exhaustive("310p", "alibi gpt"),
    ],
)
def test_a_family_is_searched_as_on_the_cpu(chip, family, tmp_path):
    results, log = run(chip, search_family, family, cwd=tmp_path)
    results = [[SimpleNamespace(**found) for found in beam] for beam in results]
    spec, weights = family_model(family)
    is_atlas = chip in ("a2", "a3")
    assert_matches_the_cpu(spec, weights, results, 2e-2 if is_atlas else 3e-3)
    assert (FUSED in log.histogram()) == (is_atlas and not spec.biases_attention)


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", ["910a", "a2"])
def test_the_portable_kernels_that_the_doctor_suggests_work_too(chip, tmp_path):
    variables = {"MINDSEQ_KERNELS": "portable"}
    (beams, _), log = run(chip, translate, cwd=tmp_path, variables=variables)
    assert beams == Translator.load(TRAINED_MODEL, device="cpu").translate(SOURCES, beam=4)
    assert "ScatterUpdate" in log.histogram() and FUSED not in log.histogram()


def run_checks():
    config = tiny_config()
    return [check_paged_attention(config), check_top_k(config)]  # A check raises if it fails.


@pytest.mark.exhaustive
@pytest.mark.parametrize(("chip", "kernel"), [("a3", "fused"), ("310p", "portable")])
def test_the_doctor_checks_the_kernel_of_the_chip(chip, kernel, tmp_path):
    (attention, _), log = run(chip, run_checks, cwd=tmp_path)
    assert f"the {kernel} kernel" in attention and "aclnnTopk" in log.histogram()


def run_steps(layers):
    """Decode 32 sentences of 30 tokens with a beam of 4. The third step is between markers."""
    overrides = [f"model.{stack}_layers={layers}" for stack in ("encoder", "decoder")]
    spec = ModelSpec.from_config(load_config(recipes_folder() / "wmt14_base.yaml", overrides))
    shapes = spec.weight_shapes()
    engine = new_engine(spec, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    engine.limit_cache(1200 * engine.bytes_per_block / 2**20)
    rows = np.arange(128).reshape(32, 4)
    with engine.runner() as runner:
        for beam in rows:
            runner.add(NewSentence([5] * 30, beam, dict.fromkeys(beam.tolist(), ()), 32))
            runner.queue_prefill(beam, budget=9999)
        runner.prefill()
        for step in range(3):
            mark(f"step {step}")
            runner.step(rows.ravel(), np.full(128, 5, np.int32), 8, np.zeros(0, int))
            runner.reorder(rows.ravel(), rows[:, [0, 0, 1, 1]].ravel())
        mark("end")
        return runner.cache[0].shape


@pytest.mark.parametrize(
    ("chip", "layers", "launches"),
    [
        ("a2", 1, 49),
        exhaustive("a2", 6, 199),
        exhaustive("a3", 1, 49),
        exhaustive("910a", 6, 322),
        exhaustive("310p", 6, 466),
    ],
)
def test_a_step_waits_once_moves_little_and_copies_no_cache(chip, layers, launches, tmp_path):
    pool_shape, log = run(chip, run_steps, str(layers), cwd=tmp_path, compute=False)
    step = log.between("step 2", "end")
    assert len(step.waits) == 1
    assert 0 < len(step.launches) <= launches
    assert not step.legacy_launches and not step.ai_cpu_launches
    transfers = [copy for copy in step.copies if "host" in copy["direction"]]
    assert sum(copy["bytes"] for copy in transfers) < 64_000
    assert all(copy["bytes"] < 64_000 for copy in step.copies)

    def names_with_a_pool(side):
        return {
            launch["name"]
            for launch in step.launches
            for tensor in tensors_in(launch[side])
            if np.prod(tensor["shape"]) == np.prod(pool_shape)
        }

    assert names_with_a_pool("outputs") == {"aclnnInplaceIndexCopy"}
    assert names_with_a_pool("inputs") <= {"aclnnInplaceIndexCopy", "aclnnIndexSelect", FUSED}


if __name__ == "__main__":
    device.start_device("ascend")
    Path("result.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
