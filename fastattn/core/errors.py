"""The validator's errors. They have classes of their own, so that a bug is never taken for one."""


class Refusal(Exception):
    """A call that fastattn does not take. No kernel has run."""


class ArgumentTypeError(Refusal, TypeError):
    pass


class ArgumentValueError(Refusal, ValueError):
    pass
