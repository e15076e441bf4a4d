import numpy as np

import ttafit
from ttafit.evaluation.review import ReviewCandidate, rank_for_review


def create_mask(side_length=10, fragment_count=0, has_second_class=True):
    mask = np.zeros((40, 40), np.uint8)
    mask[:side_length, :side_length] = 1
    mask[38, : 2 * fragment_count : 2] = 1
    mask[30:34, 30:34] = 2 * has_second_class
    return mask


def rank_masks(masks, qualities):
    cases = ttafit.measure(masks).cases
    return rank_for_review([ReviewCandidate(*pair) for pair in zip(cases, qualities, strict=True)])


def test_each_unusual_mask_gets_its_reason():
    unusual_masks = [
        np.zeros((40, 40), np.uint8),
        create_mask(25),
        create_mask(fragment_count=6),
        create_mask(has_second_class=False),
    ]
    masks = [create_mask(side_length) for side_length in (9, 10, 10, 11, 10)] + unusual_masks
    items = rank_masks(masks, [0.9] * 5 + [0, 0.1, 0.2, 0.3])
    assert [item.reasons for item in items] == [
        ("The mask is empty.",),
        ("The size of label 1 is 625% of the cohort's median.",),
        ("It has 7 components of label 1; the median is 1.",),
        ("It has no label 2, unlike 7 of the 9 cases.",),
        *[()] * 5,
    ]


def test_cohort_with_widely_varying_sizes_has_no_outlier():
    items = rank_masks([create_mask(side_length) for side_length in (4, 6, 9, 13, 19, 27)], [0.9] * 6)
    assert not any(item.reasons for item in items)
