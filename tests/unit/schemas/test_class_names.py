"""Comparing class names."""

from lexidet.schemas.class_names import get_name_key


def test_name_key_folds_hyphens_between_words_and_keeps_signs():
    assert {get_name_key(name) for name in ("black-pawn", "Black_Pawn", "black - pawn", "black\u2011pawn")} == {
        "black pawn"
    }
    assert len({get_name_key(name) for name in ("A", "A-", "-A", "zone -1", "zone 1")}) == 5
