from zeropoint.base.settings import Settings


def test_keys_that_nothing_read_are_listed():
    values = {"a": 1, "b": 2, "c": None, "use_x": 3, "d": 4, "rope": {"theta": 5, "factor": 6}}
    settings = Settings(values, "config.json")
    settings.set_defaults({"d": 0, "e": 7})
    assert (settings.integer("a"), settings.section("rope").number("theta")) == (1, 5)
    assert settings.unread(["use_*"]) == ["b", "rope.factor"]
    assert (settings.section("rope").get("factor"), settings.get("d")) == (6, 4)
    assert settings.unread() == ["b", "use_x"] and settings.get("e") == 7
