"""`patch(model, unpad=True)`: runs the layer stacks of a model on its real tokens alone.

`chunks` packs a batch and pads the results again, for every kind of stack. `hf_stacks` and
`torch_stacks` say what each kind takes and gives, `heads` finds the calls in which a task head
reads padding, and `safeguards` finds code that could tell a packed batch from a padded one.
"""

from fastattn.dropin.unpad.conversion import convert, plan, restore

__all__ = ["convert", "plan", "restore"]
