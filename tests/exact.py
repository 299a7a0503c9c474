"""For tests that compare bits."""

from contextlib import contextmanager
from unittest import mock

import torch


def bits(numbers):
    """Tells 0.0 from -0.0, and takes any NaN as equal to any other."""
    return numbers.where(~numbers.isnan(), torch.nan).view(torch.int32).tolist()


@contextmanager
def threads(count):
    """This many, however few processors there are."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch("engine.system.threads._processors", lambda: count):
            yield
    finally:
        torch.set_num_threads(before)
