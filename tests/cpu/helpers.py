from unittest import mock

import pytest
import torch

from tests.targets.cpu import NATIVE, TARGETS


def over(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


each_instruction_set = over(TARGETS)
# For what does not depend on the vectors: the sets that are fast, where this processor has them.
each_fast_set = over([target for target in NATIVE if target.name != "cpu-portable"])


def kernel_threads(count):
    """Gives the kernels this many threads, and leaves torch's own operations as they are."""
    return mock.patch.object(torch, "get_num_threads", return_value=count)
