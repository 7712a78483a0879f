"""FlexAttention's mask and score functions, from Python callables to what the kernels take.

A function is run on scalars (`tracing`), and its `steps` are lowered (`lowering`) to a short
`program`. The kernels run a score function's program. That of a mask function fills the partial
`cells` of a block mask. Steps that have no program are run by torch itself (`replay`).
"""
