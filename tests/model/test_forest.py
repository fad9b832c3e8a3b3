from gbdist.model.file import forest_sections
from gbdist.model.forest import Forest
from gbdist.model.tree_checks import check_forest
from tests.model.forests import random_forest, with_cuts


def test_a_forest_can_be_cut_into_rounds_and_joined_again():
    forest = with_cuts(random_forest(0, n_outputs=2, levels={1: 40, 2: 5}))
    parts = [forest.rounds(*span) for span in [(0, 1), (1, 1), (1, 3), (3, 4)]]
    for part in parts:
        check_forest(part, 6)
    assert len(parts[2].statistic_cuts) > 0
    assert forest_sections(Forest.concatenate(parts)) == forest_sections(forest)
