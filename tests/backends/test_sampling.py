import pytest
import torch

from tests.backends.contract import draws
from tierserve.backends.sampling import sample

SHARES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-5}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, SHARES),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.3, 0.15]),
    ],
)
def test_samples_follow_the_filtered_distribution(settings, weights):
    count, weights = 20_000, torch.as_tensor(weights)
    ids = sample(SHARES.log().expand(count, -1), draws(count, **settings))
    seen = torch.bincount(ids, minlength=5) / count
    torch.testing.assert_close(seen, weights / weights.sum(), atol=0.012, rtol=0)
    assert torch.equal(seen == 0, weights == 0)
