"""How paths are numbered, freed, and compared with saved ones."""

import pytest

from templates import TemplateError
from templates._state.paths import Paths


def test_numbers_pass_over_paths_and_folders_that_are_taken():
    paths = Paths()
    paths.take("w_1"), paths.take("w_2/kernel")
    assert [paths.take_numbered("w") for _ in range(3)] == ["w", "w_3", "w_4"]


def test_a_freed_number_is_used_again():
    paths = Paths()
    taken = [paths.take_numbered("w") for _ in range(3)]
    paths.release("w_1")
    assert paths.take_numbered("w") == "w_1"
    paths.keep_only(taken[2:])
    assert [paths.take_numbered("w") for _ in range(3)] == ["w", "w_1", "w_3"]


def test_an_object_has_its_folder_until_that_is_dropped():
    class Layer:
        pass

    paths, one, other = Paths(), Layer(), Layer()
    assert [paths.choose_folder(layer, "dense") for layer in (one, other, one)] == ["dense/", "dense_1/", "dense/"]
    paths.keep_only(["dense_1/kernel"])
    assert (paths.folder_of(one), paths.folder_of(other)) == (None, "dense_1/")


def test_only_automatic_numbers_must_match_the_saved_ones():
    paths = Paths()
    ours = [paths.take_numbered("dense") + "/kernel", paths.take("block_1/w")]
    paths.check_numbering("model", ours, ["dense/kernel", "block_1/w", "block_2/w"])
    with pytest.raises(TemplateError, match="numbered in the order they are made"):
        paths.check_numbering("model", ours, ["dense/kernel", "dense_1/kernel"])
