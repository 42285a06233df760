import gc
import os

import pytest
from hypothesis import settings

os.environ.setdefault("GLOG_v", "3")

from tests import skips
from tests.helpers import ROOT, TINY_RUN
from transformer import Translator, load_config, train
from transformer.cli.main import main
from transformer.runtime import cpu_library

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LEARNING_RUN = [
    *TINY_RUN,
    "model={hidden_size: 64, ffn_size: 128, heads: 4, decoder_layers: 2}",
    "tokenizer.vocab_size=1200",
    "training={max_updates: 400, validate_every: 200, log_every: 20}",
    "training.optimizer={name: muon, learning_rate: 0.01}",
    "training.schedule.warmup=30",
]


def pytest_configure(config):
    config.pluginmanager.register(skips)


@pytest.fixture(scope="session", autouse=True)
def _cpu():
    from transformer.runtime.device import start_device

    start_device("cpu")
    cpu_library.library()
    gc.freeze()  # Each compile runs the garbage collector, which can then skip PyTorch's objects.


@pytest.fixture(autouse=True)
def _private_cache(monkeypatch, tmp_path_factory):
    """Give each test an empty cache, in which only the compiled operators are shared."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(cpu_library.library().path.parent)
    monkeypatch.setenv("MINDSEQ_CACHE", str(cache))


@pytest.fixture
def three_threads():
    """Make the CPU operators split their work into three unequal parts."""
    library = cpu_library.library()
    before = library.threads
    library.configure(cpu_library.find_blas(), 3)
    yield
    library.configure(cpu_library.find_blas(), before)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A small model that has learnt the sample task. Tests must not change it."""
    run = tmp_path_factory.mktemp("trained") / "a run"
    train(load_config(ROOT / "config/base.yaml", [*LEARNING_RUN, f"run_dir={run}"]))
    return run


@pytest.fixture(scope="session")
def translator(trained_run):
    return Translator.load(trained_run)


@pytest.fixture(scope="session")
def export_folder(trained_run, tmp_path_factory):
    """The export of `trained_run`, moved since it was written."""
    folder = tmp_path_factory.mktemp("exported")
    assert (
        main(["export", "--model", str(trained_run), "--output", str(folder / "für 你 (1)")]) == 0
    )
    return (folder / "für 你 (1)").rename(folder / "moved here")
