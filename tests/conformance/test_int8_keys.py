"""int8 keys and values give what the floats that they stand for give, with every other option."""

from dataclasses import replace

import pytest
import torch

from fastattn import attention_weights
from fastattn.cache import quantize
from fastattn.conformance import make_call, random_case, verify
from tests.conformance.test_cases import sampled
from tests.conformance.test_fields import WITHOUT_INT8_KEYS


def cases(target):
    if target.backend in WITHOUT_INT8_KEYS:
        return []
    drawn = (random_case(target.limits, 2000 + seed) for seed in range(target.random_cases // 3))
    return [case for case in drawn if ("layout", "packed") not in case.features]


@sampled(cases)
@pytest.mark.parametrize("decodes", [False, True])
def test_mixture(target, case, decodes, launches):
    call = make_call(replace(case, queries=2) if decodes else case, target.device)
    (k, k_scales), (v, v_scales) = quantize(call.k.detach()), quantize(call.v.detach())
    options = {name: getattr(x, "data", x) for name, x in call.options.items()}
    options |= {"k_scales": k_scales, "v_scales": v_scales}
    verify(replace(call, q=call.q.detach(), k=k, v=v, options=options), target.backend)
    assert launches() > 0


def test_the_weights_need_the_scales_of_the_keys_alone():
    q, (k, k_scales) = torch.randn(1, 2, 5, 16), quantize(torch.randn(1, 2, 40, 16))
    for _ in range(2):  # the second call follows a plan
        found = attention_weights(q, k, k_scales=k_scales)
        torch.testing.assert_close(found, attention_weights(q, k * k_scales))
