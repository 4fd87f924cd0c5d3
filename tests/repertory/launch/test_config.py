"""Reading config files, `--set` overrides and table specs, and the errors for bad ones."""

import tomllib

import pytest
from harness import ROOT

from protocol.formats.migration import REMOVED_SETTINGS, config_to_2
from protocol.settings import Schedule
from repertory import InputError
from repertory._launch.build import build_experiment
from repertory._launch.config import parse_changes, read_settings, read_tables

CLEAN = 'preset = "dqn-cartpole"\n\n[replay]\ncapacity = 1000000\n\n[env.kwargs]\nname = "é"\n'


def written(tmp_path, data):
    path = tmp_path / "my run.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", '"1000000"'),
    ],
)
def test_a_file_as_people_save_it_changes_its_preset(tmp_path, text):
    settings = read_settings(written(tmp_path, text))
    assert (settings.replay.capacity, settings.env.kwargs) == (1_000_000, {"name": "é"})
    assert settings.learner == read_settings("dqn-cartpole").learner


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("[replay]\ncapacity = 1,000", "not valid TOML.*line 2"),
        ("[replay]\ncapacity = 1.5", "replay.capacity: Expected `int`"),
        ("[replay]\ncapacity = -1", "replay.capacity: Expected `int` >= 1"),
        (
            "[learner]\nbach_size = 1",
            "unknown setting 'learner.bach_size'. Did you mean 'learner.batch_size'",
        ),
        ("batch_size = 1", "Did you mean 'learner.batch_size'"),
        ("learner.lr = 1", "Did you mean 'learner.learning_rate'"),
        ('[learner]\nprecision = "bfloat"', "Did you mean 'bfloat16'"),
        ("[learner]\nlearning_rate = nan", "learner.learning_rate"),
        ("[stop]\nscore = nan", "stop.score"),
        ('preset = "dqn-cartpol"', "Did you mean 'dqn-cartpole'"),
        ("", "holds no settings"),
        ("format = 3", "has format 3"),
        ("[env.kwargs]\na = " + "[" * 5000 + "]" * 5000, "nested"),
        ("[env.kwargs]\n" + "a." * 50 + "a = 1", "nested"),
        ("#" * 2**21, "size limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read_settings(written(tmp_path, data))


def test_set_takes_toml_values_and_plain_text():
    changes = ["env.id=ALE/Pong-v5", "stop.steps = 2e6", "env.kwargs.on=True", "algorithm.hidden=[8, 8]"]
    settings = read_settings("dqn-cartpole", parse_changes([*changes, "learner.learning_rate=1e-4"]))
    assert (settings.env.id, settings.stop.steps, settings.env.kwargs) == (
        "ALE/Pong-v5",
        2_000_000,
        {"on": True},
    )
    assert settings.algorithm["hidden"] == [8, 8]
    assert settings.learner.learning_rate == Schedule(start=1e-4, end=1e-4)
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_changes(["seed"])


def test_one_end_of_a_constant_or_default_schedule_can_be_set(tmp_path):
    constant = read_settings("apex-atari", {"learner.learning_rate.end": 0}).learner.learning_rate
    assert constant == Schedule(start=1.25e-4, end=0)
    default = read_settings(written(tmp_path, "seed = 1"), {"learner.learning_rate.end": 0}).learner.learning_rate
    assert default == Schedule(start=3e-4, end=0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no table"),
        ("[tables.a]\ncapcity = 5", "Did you mean 'tables.a.capacity'"),
        ("[tables.a]\nmin_size = 5", "tables.a: .*`capacity`"),
        ('[tables.a]\ncapacity = 5\norder = "priorty"', "Did you mean 'priority'"),
        ('[tables."../a"]\ncapacity = 5', "table name"),
        ('[tables.a]\ncapacity = 5\nfields.x = {dtype = "float"}', r"tables\.a\.fields\.x\.dtype"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_tables(written(tmp_path, text))


def test_an_invisible_character_is_shown_in_the_error(tmp_path):
    (tmp_path / "run.toml").write_text('seed = 1\npreset =\u00a0"dqn-cartpole"', encoding="utf-8")
    with pytest.raises(InputError, match=r"line 2.*preset =\\xa0"):
        read_settings(tmp_path / "run.toml")


@pytest.mark.parametrize("key", REMOVED_SETTINGS)
def test_a_removed_setting_is_refused_with_what_happens_instead(tmp_path, key):
    users_file = written(tmp_path, f'format = 1\npreset = "dqn-cartpole"\n{key} = 1')
    for source, changes in ((users_file, {}), ("dqn-cartpole", {key: 1})):
        with pytest.raises(InputError, match=f"{key} is no longer a setting: .*Delete the line") as raised:
            build_experiment(read_settings(source, changes))
        assert REMOVED_SETTINGS[key] in str(raised.value)


def test_a_stored_config_loses_a_removed_setting_and_keeps_the_others(tmp_path):
    stored = written(tmp_path, "format = 1\n[learner]\nprefetch = 3\nkeep = 4")
    assert read_settings(stored).learner.keep == 4


def test_a_stored_config_of_a_subclass_of_dqn_loses_a_setting_that_dqn_lost():
    frozen = tomllib.loads((ROOT / "protocol/formats/format_1.toml").read_text())["algorithms"]["dqn"]
    inherited = config_to_2({"algorithm": frozen | {"name": "plugins:Normalised"}})["algorithm"]
    assert inherited.keys() == {"name", *frozen} - {"actor_priorities"}
    own = {"name": "mine:Own", "actor_priorities": 3}
    assert config_to_2({"algorithm": own})["algorithm"] == own


def test_a_setting_that_is_true_false_or_auto_lists_them():
    with pytest.raises(InputError, match="compile must be true, false or auto, and not 'off'"):
        read_settings("ppo", {"learner.compile": "off"})
    assert read_settings("ppo", {"learner.compile": "False"}).learner.compile is False


def test_a_setting_that_is_a_number_or_a_word_says_so():
    with pytest.raises(InputError, match="auto_max must be a whole number or cores, and not 'core'"):
        read_settings("ppo", {"actors.auto_max": "core"})
    assert read_settings("ppo", {"actors.auto_max": "3"}).actors.auto_max == 3


def test_a_name_in_capitals_gets_its_suggestion():
    with pytest.raises(InputError, match="Did you mean 'ppo'"):
        read_settings("PPO")
