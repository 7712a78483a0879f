"""Counts the work of torch's own operators, without changing which way a call takes."""

import math
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile


class Cost(NamedTuple):
    multiply_adds: int
    largest_tensor: int  # in fp32 elements, of those that an operator allocated


def cost_of(function, *args):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_flops=True) as run:
        function(*args)
    events = run.events()
    products = sum(event.flops for event in events if event.name.endswith("mm"))
    largest = max((event.self_cpu_memory_usage for event in events), default=0)
    return Cost(products // 2, math.ceil(largest / 4))
