from unittest import mock

import pytest
import torch

from engine.console import status_of


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_running_out_of_memory_on_any_device_names_the_remedy(capsys, error):
    assert status_of(mock.Mock(side_effect=error)) == 2
    assert "out of memory; lower max_batch_size" in capsys.readouterr().err


def test_any_other_crash_keeps_its_traceback():
    with pytest.raises(RuntimeError):
        status_of(mock.Mock(side_effect=RuntimeError))
