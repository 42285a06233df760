"""Test the messages about non-ASCII characters that look like YAML punctuation."""

import pytest

from tests.helpers import ROOT
from transformer import UserError, load_config
from transformer.config.yaml_files import dump_yaml

WIDE_SPACE = "\u3000"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "mine.yaml").write_text(f"extends: base.yaml\n{text}\n")
        return load_config(tmp_path / "mine.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "line", "character"),
    [
        ("training：\n  max_updates: 20", 2, "："),
        ("training：\n  max_updates：20", 2, "："),
        ("training:\n  max_updates：20", 3, "："),
        ("# 训练：中文\nseed： 2\ndevice: cpu", 3, "："),
        (f"training:\n{WIDE_SPACE}max_updates: 20", 3, WIDE_SPACE),
        ("training:\n\xa0\xa0max_updates: 20", 3, "\xa0"),
        (f"seed:{WIDE_SPACE}2", 2, WIDE_SPACE),
        ("model: {heads: 4，dropout: 0}", 2, "，"),
        ("model: {heads：4}", 2, "："),
        ("model: ｛heads: 4｝", 2, "｛"),
        ("data: {train: {a: {tsv: a, columns: [英文，中文]}}}", 2, "，"),
        ("training:\n  optimizer:\n    betas: 【0.9, 0.98】", 4, "【"),
        ("model:\n  dropout: 0。1", 3, "。"),
        ("seed: １x", 2, "１"),
        ("device: “cpu”", 2, "“"),
        ('device: "cpu”', 2, "”"),
        ("＃ 注释\nseed: 2", 2, "＃"),
    ],
)
def test_an_error_names_the_character_and_its_line(load, text, line, character):
    with pytest.raises(UserError) as error:
        load(text)
    assert f"mine.yaml, line {line}: '{character}' (U+" in str(error.value).splitlines()[0]
    assert "Check the brackets" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "character"),
    [
        ("data:\n  target_language: “zh”", "“"),
        (f"data:\n  target_language: zh{WIDE_SPACE}# 中文", WIDE_SPACE),
        ("data:\n  target_language: zh ＃ 中文", "＃"),
        ("data:\n  test: {news：a.tsv}", "："),
        ("data:\n  test: {news: {source: a, target: [b，c]}}", "，"),
        (f"data:\n  root: 数据{WIDE_SPACE}", WIDE_SPACE),
    ],
)
def test_a_lookalike_in_a_valid_config_gets_a_warning(load, caplog, text, character):
    load(text)
    assert f"line 3: '{character}' (U+" in caplog.text


@pytest.mark.parametrize(
    ("override", "character"),
    [
        ("model.heads＝8", "＝"),
        ("model。heads=8", "。"),
        ("model={heads：8}", "："),
        ("model={heads: 8，dropout: 0}", "，"),
        (f"seed=2{WIDE_SPACE}device=cpu", WIDE_SPACE),
    ],
)
def test_a_lookalike_in_an_override_is_reported(load, override, character):
    with pytest.raises(UserError, match=f"--set .*: '{character}' "):
        load("", override)


def test_a_syntax_error_is_reported_together_with_a_lookalike(load):
    with pytest.raises(UserError, match=r"(?s)'“'.*not valid YAML"):
        load("device: “cpu”\nmodel: {heads: 4")


def test_chinese_text_and_stored_configs_get_no_warning(load, caplog, tmp_path):
    config = load(
        """# 注释：“中文”，好
data:
  source_prefix: 翻译成英文：  # 前缀：可选
  train:
    新闻: {tsv: "新闻，一.tsv"}
    web:
      tsv: 【网页】数据（一），新.tsv
callbacks:
  sample_translations:
    sources:
      - 他说：“你好，世界。”
      - Don’t go.
      - '“引文”：好'
      - |
        问题：好吗？
        回答：好，谢谢。"""
    )
    assert config.callbacks["sample_translations"].sources[0] == "他说：“你好，世界。”"
    (tmp_path / "stored.yaml").write_text(dump_yaml(config.model_dump(mode="json")))
    assert load_config(tmp_path / "stored.yaml") == config
    for recipe in (ROOT / "config").glob("*.yaml"):
        load_config(recipe)
    assert not caplog.text
