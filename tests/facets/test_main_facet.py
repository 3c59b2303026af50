import torch

from mufacet._facets.main_facet import merged


def test_a_type_that_the_treatment_still_parts_is_joined_before_two_close_types():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(4).repeat_interleave(300)
    centers = torch.tensor([[0.0, 0], [5, 0], [40, 0], [40, 9]])
    points = centers[labels] + torch.randn(1200, 2, generator=generator)
    at_random = torch.randint(2, (1200,), generator=generator)
    treated = torch.where(labels < 2, at_random, labels - 2)
    assert merged(points, labels, 3, at_random)[::300].tolist() == [0, 0, 1, 2]
    assert merged(points, labels, 3, treated)[::300].tolist() == [0, 1, 2, 2]
