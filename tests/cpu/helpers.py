from unittest import mock

from fastattn.backends import cpu
from tests.conformance.every_target import each_target
from tests.targets.cpu import NATIVE

each_instruction_set = each_target(lambda target: target.backend == "cpu")
# For what does not depend on the vectors: the sets that are fast, where this processor has them.
each_fast_set = each_target(lambda target: target in NATIVE and target.name != "cpu-portable")


def kernel_threads(count):
    """Gives the kernels this many threads, and leaves torch's own operations as they are."""
    return mock.patch.object(cpu, "get_num_threads", return_value=count)
