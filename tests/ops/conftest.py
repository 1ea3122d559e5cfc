import pytest
import torch


@pytest.fixture(params=["cpu"])
def device(request):
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads. The tests of threading choose their own count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
