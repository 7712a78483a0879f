"""The names under which fastattn is registered with transformers."""

NAME = "fastattn"

backend_of: dict[str | None, str | None] = {}  # for each registered name
