"""Every private name of torch that fastattn uses, with the feature that needs it."""

from fastattn._private import PrivateNames

NAMES = PrivateNames()
_find = NAMES.find

# GPU back ends

current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", "the cuda back end")

# Converted models

# Modules

# The encoder-decoder

foreach_add_ = _find("torch:_foreach_add_", "the Muon optimiser")
foreach_lerp = _find("torch:_foreach_lerp", "the Muon optimiser")
foreach_lerp_ = _find("torch:_foreach_lerp_", "the Muon optimiser")
foreach_mul_ = _find("torch:_foreach_mul_", "the Muon optimiser")
onednn_linear = _find("torch:ops.mkldnn._linear_pointwise.default", "generation")
onednn_pack_weight = _find("torch:ops.mkldnn._reorder_linear_weight", "generation")

# The call path
