import shutil
import sys

import pytest

from tests.ascend import lite_standin
from tests.export.variants import SENTENCES
from transformer import Translator, UserError
from transformer.export import lite
from transformer.model.saved_model import open_model
from transformer.translation import open_engine

pytestmark = pytest.mark.slow


@pytest.fixture
def converted(export_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(export_folder, tmp_path / "it's here")
    for command in lite.converter_commands(open_model(folder)):
        lite_standin.convert(command)
    monkeypatch.setitem(sys.modules, "mindspore_lite", lite_standin)
    monkeypatch.setattr(lite_standin.Model, "cards", ())
    monkeypatch.setattr(open_engine, "may_be_ascend", lambda device: device != "cpu")
    monkeypatch.setattr(open_engine, "check_device_request", lambda *_: None)
    return folder


def test_the_printed_commands_give_files_that_translate_as_the_model(converted, translator):
    on_lite = Translator.load(converted, "ascend:3")
    assert lite_standin.Model.cards == (3, 3)
    for lines, options in (
        (SENTENCES[:5], {}),
        (SENTENCES[:1], {"beam": 1, "min_length": 33, "max_length": 35}),  # into the next gear
    ):
        assert on_lite.translate(lines, **options) == translator.translate(lines, **options)
    with pytest.raises(UserError, match="largest beam is 4"):
        on_lite.translate(["a"], beam=5)


def test_a_file_that_lite_refuses_is_named(converted):
    next(converted.glob("encoder_lite*")).write_text("cut")
    with pytest.raises(UserError, match=r"cannot load .*encoder_lite"):
        Translator.load(converted)


def test_files_that_came_of_other_weights_are_not_run(converted):
    stored = open_model(converted)
    assert len(lite.converted_files(stored)) == 2
    stored.description["sha256"]["encoder.mindir"] = "0" * 64
    assert not lite.converted_files(stored)
