"""A workflow that was saved with any release still runs, and means the same."""

import pytest

from support import interface


def assert_takes_as_much(new, old):
    assert (new["name"], new["type"], new.get("default")) == (old["name"], old["type"], old.get("default"))
    assert old["required"] or not new["required"], f"{old['name']} was optional"
    assert set(old.get("choices", ())) <= set(new.get("choices", ()))
    if "min" in new:
        assert new["min"] <= old.get("min", float("-inf"))
    if "max" in new:
        assert new["max"] >= old.get("max", float("inf"))


@pytest.mark.parametrize(("release", "name", "old"), interface.recorded("interface.json", "nodes"))
def test_node(comfy, name, release, old):
    """Workflows hold widget values and links by position, so inputs and outputs may only be added at the end."""
    new = interface.node(name)
    count = len(old["inputs"])
    for new_input, old_input in zip(new["inputs"][:count], old["inputs"], strict=True):
        assert_takes_as_much(new_input, old_input)
    assert not any(added["required"] for added in new["inputs"][count:]), "a saved API workflow would be refused"
    assert new["outputs"][: len(old["outputs"])] == old["outputs"]
    assert new["is_output"] == old["is_output"]


@pytest.mark.parametrize(("release", "name", "old"), interface.recorded("interface.json", "settings"))
def test_setting(new_comfy, name, release, old):
    """Users' saved settings and their scripts hold these names."""
    from triptych.host.ui import settings

    (toggle,) = (one for one in vars(settings).values() if getattr(one, "setting", None) == name)
    assert {"variable": toggle.variable, "default": toggle.default} == old
