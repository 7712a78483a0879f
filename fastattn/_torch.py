"""Every private name of torch that fastattn uses, with the feature that needs it."""

from fastattn._private import PrivateNames

NAMES = PrivateNames()
_find = NAMES.find

# GPU back ends

current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", "the cuda back end")

# Converted models

# Modules

# The encoder-decoder

# The call path
