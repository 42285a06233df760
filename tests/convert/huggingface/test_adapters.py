"""Tests the reading and the writing of LoRA adapters against PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from tests.convert import llama_models, multilingual_models
from tests.convert.hub_models import TransformersReference, build
from tests.helpers import write_lines
from transformer import Translator, UserError, load_config, train
from transformer.cli.main import main
from transformer.convert.huggingface.adapters.writing import TrainedAdapter, export_adapter
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs
from transformer.model.lora import merge_finetuned_weights
from transformer.model.saved_model import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PAIRS = [pair for pair in sample_pairs("test") if len(pair[1]) < 42][:3]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    folders = {family: build(family, root / family) for family in ("t5", "marian", "gpt2")}
    return {**folders, "llama": build_llama(folders["gpt2"], root / "llama")}


def build_llama(gpt2_folder, folder):
    """Build a model whose Q, K and V differ in size."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 400}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **heads, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    del settings["rope_parameters"]  # Most published models have this older form of the config.
    (folder / "config.json").write_text(json.dumps(settings))
    transformers.AutoTokenizer.from_pretrained(gpt2_folder).save_pretrained(folder)
    return folder


def assert_same_scores(model, reference):
    scores = Translator.load(model).score(*zip(*PAIRS))
    assert scores == pytest.approx(reference.scores(PAIRS), abs=2e-3)


def save_adapter(base, folder, safe_serialization=True, new_tokens=(), **settings):
    """Save a random adapter with PEFT, and return a reference that runs it without merging."""
    reference = TransformersReference(base)
    torch.manual_seed(1)
    if new_tokens:
        reference.tokenizer.add_tokens(list(new_tokens))
        reference.model.resize_token_embeddings(len(reference.tokenizer), mean_resizing=False)
        reference.tokenizer.save_pretrained(folder)
    adapted = peft.get_peft_model(reference.model, peft.LoraConfig(**{"r": 4, **settings}))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.eval().save_pretrained(folder, safe_serialization=safe_serialization)
    return reference


def edit_adapter_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


PATTERNS = {
    "rank_pattern": {r"1\.self_attn\.k_proj": 2},
    "alpha_pattern": {"v_proj": 3, "up_proj": 1},
}
CASES = {
    "patterns": ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "transposed": ("gpt2", {"target_modules": "all-linear", "bias": "all"}),
    "pickled": ("t5", {"target_modules": ["q", "wi_1"], "safe_serialization": False}),
    "whole modules": (
        "marian",
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "fc1", "final_layer_norm"]},
    ),
    "tied output": ("gpt2", {"target_modules": ["lm_head"]}),
    "tied input": ("gpt2", {"target_modules": ["wte"]}),
    "both embeddings": ("marian", {"target_modules": ["embed_tokens", "q_proj"]}),
    "new tokens": ("gpt2", {"target_modules": ["c_attn"], "new_tokens": [PAIRS[0][1][:6]]}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_an_adapter_alone_gives_the_scores_of_peft(folders, tmp_path, family, settings):
    reference = save_adapter(folders[family], tmp_path, **settings)
    assert_same_scores(tmp_path, reference)


@pytest.fixture(scope="module")
def marian_adapter(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folders["marian"], folder, target_modules=["q_proj", "v_proj"], lora_alpha=64)
    return folder


def test_an_adapter_beside_a_model_is_applied(folders, marian_adapter, tmp_path):
    for folder in (folders["marian"], marian_adapter):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_adapter_config(tmp_path, base_model_name_or_path=None)
    reference = TransformersReference(tmp_path)
    assert_same_scores(tmp_path, reference)
    assert reference.scores(PAIRS) != TransformersReference(folders["marian"]).scores(PAIRS)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"peft_type": "IA3", "feedforward_modules": ["fc1"]}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"a_future_variant": {"size": 2}}, "a_future_variant"),
        ({"r": 3}, r"needs a lora_A of the shape \[3, 32\]"),
        ({"r": 0}, "r cannot be used"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern cannot be used"),
        ({"base_model_name_or_path": None}, "names no base model. Set base_model_name_or_path"),
        ({"base_model_name_or_path": "/absent/model"}, "/absent/model is not a Hugging Face"),
    ],
)
def test_an_unusable_adapter_is_refused_by_name(
    marian_adapter, tmp_path, changes, expected_message
):
    shutil.copytree(marian_adapter, tmp_path, dirs_exist_ok=True)
    edit_adapter_config(tmp_path, **changes)
    with pytest.raises(UserError, match=expected_message):
        open_any_model(tmp_path)


def test_no_tensor_of_an_adapter_is_ignored(marian_adapter, tmp_path):
    shutil.copytree(marian_adapter, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    for name in ("classifier.weight", "model.decoder.layers.7.fc1.lora_A.weight"):
        extra = {f"base_model.model.{name}": np.ones((4, 32), "f")}
        safetensors.numpy.save_file({**tensors, **extra}, path)
        with pytest.raises(UserError, match=r"does not fit its base model.*(classifier|7\.fc1)"):
            open_any_model(tmp_path)


def load_with_peft(folder):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    reference = TransformersReference(base)
    peft.PeftModel.from_pretrained(reference.model, folder).eval()
    return reference


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "marian"])
def test_peft_gives_the_scores_of_the_merged_model(folders, tmp_path, family):
    stored = open_any_model(folders[family])
    start = stored.read_weights()
    rng = np.random.RandomState(0)
    matrices, trained = {}, {}
    for name, shape in stored.card.spec.weight_shapes().items():
        if ".layers." in name and name.endswith(".weight"):
            pair = [rng.randn(*size).astype("f") / 9 for size in ((2, shape[1]), (shape[0], 2))]
            matrices[name] = tuple(pair)
            trained.update(zip((name.replace("weight", f"lora_{side}") for side in "ab"), pair))
    save_model(tmp_path / "merged", stored.card, merge_finetuned_weights(start, trained, 1.25))
    # Without a name, the base model is written too.
    base_name = None if family == "t5" else str(folders[family])
    export_adapter(stored.card, TrainedAdapter(matrices, 1.25, start, base_name), tmp_path / "peft")
    reference = load_with_peft(tmp_path / "peft")
    assert_same_scores(tmp_path / "merged", reference)
    assert_same_scores((tmp_path / "peft").rename(tmp_path / "moved"), reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "training.average_last=2",
        pytest.param("training.keep_checkpoints=1", marks=pytest.mark.exhaustive),
    ],
)
def test_the_adapter_of_a_run_is_exported(folders, tmp_path, setting):
    corpus = write_lines(tmp_path / "a.tsv", map("\t".join, sample_pairs("train")[:60]))
    training = (
        "training={tokens_per_update: 256, max_updates: 4, checkpoint_every: 2, "
        "schedule: {warmup: 1}, optimizer: {learning_rate: 0.03}}"
    )
    finetune = f"finetune={{model: {folders['gpt2']}, lora: {{rank: 2, targets: [qkv]}}}}"
    settings = [finetune, f"data.train.a.tsv={corpus}", training, f"run_dir={tmp_path / 'run'}"]
    run = train(load_config("base.yaml", [*settings, setting])).parent
    for _ in range(2):  # The second export replaces the first.
        assert main(["export", f"--model={run}", "--format=peft"]) == 0
    reference = load_with_peft(run / "export-peft")
    assert reference.model.name_or_path == str(folders["gpt2"])
    assert reference.scores(PAIRS) != TransformersReference(folders["gpt2"]).scores(PAIRS)
    assert_same_scores(run, reference)
    assert open_any_model(run / "export-peft").card.strips_text
    shutil.rmtree(run / "checkpoints")
    assert main(["export", f"--model={run}", "--format=peft"]) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("models", "family", "change"),
    [
        (llama_models, "qwen2", "add_tokens: [Quux]"),
        (multilingual_models, "umt5", "layers: {encoder: [2], decoder: [1]}"),
    ],
    ids=["qwen2", "umt5"],
)
def test_the_adapter_of_a_changed_model_comes_with_its_base(tmp_path, models, family, change):
    folder = models.build(family, tmp_path / family)
    corpus = write_lines(tmp_path / "a.tsv", map("\t".join, sample_pairs("train")[:60]))
    settings = [
        f"finetune={{model: {folder}, lora: {{rank: 2}}, {change}}}",
        f"data.train.a.tsv={corpus}",
        "training={tokens_per_update: 256, max_updates: 3, schedule: {warmup: 1}}",
        "training.optimizer.learning_rate=0.03",
        f"run_dir={tmp_path / 'run'}",
    ]
    run = train(load_config("base.yaml", settings)).parent
    assert main(["export", f"--model={run}", "--format=peft"]) == 0
    reference = load_with_peft(run / "export-peft")
    base = TransformersReference(run / "export-peft/base")
    assert reference.scores(PAIRS) != pytest.approx(base.scores(PAIRS), abs=0.01)
    assert_same_scores(run, reference)
    assert_same_scores(run / "export-peft", reference)


def test_only_a_lora_run_has_an_adapter(folders, tmp_path, capsys):
    assert (
        main(["export", f"--model={folders['t5']}", "--format=peft", f"--output={tmp_path}"]) == 2
    )
    assert "Name the folder of a LoRA run" in capsys.readouterr().err
