"""`patch(model, unpad=True)`: runs the layer stacks of a model on its real tokens alone.

`chunks` packs a batch and pads the results again, for every kind of stack. `hf_stacks` and
`torch_stacks` say what each kind takes and gives, `heads` finds the calls in which a stack's holder
reads padding, and `safeguards` has the allow list of parts.
"""

from fastattn.dropin.unpad.conversion import convert, plan, restore

__all__ = ["convert", "plan", "restore"]
