import pytest

from tests.released import SAVED, promises, released, saved_classes


@pytest.mark.slow
def test_all_that_was_released_is_still_there(tmp_path):
    # An older format of saved programs is held by its sample files and its upgrade.
    due = {line for line in released() if line.startswith(SAVED) or not line.startswith("saved-")}
    due = {line for line in due if not line.endswith(" required")}
    assert sorted(due - promises(tmp_path)) == []


def test_a_field_that_a_saved_class_gains_has_a_default():
    old = released()
    new = [line for line in saved_classes() if line.endswith(" required") and line not in old]
    assert [line for line in new if line.partition(".")[0] in old] == []
