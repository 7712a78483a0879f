"""The tiles of each kernel, for cards on which `fastattn tune` has measured none.

A key is (architecture, bytes an element, largest head dim), and a value has the fields of `Tiles`.
"backward" is the five-product form of the `keys` kernel, and takes its tiles where it has none.
"""

TABLE: dict[tuple[str, int, int], dict[str, tuple[int, int, int, int]]] = {
    ("sm_90", 2, 64): {
        "forward": (128, 64, 8, 3),
        "queries": (64, 64, 4, 3),
        "keys": (64, 64, 4, 3),
        "backward": (128, 64, 8, 3),
        "decode": (16, 128, 4, 3),
        "bias": (64, 64, 4, 1),
        "forward with options": (64, 64, 4, 3),
    },
    ("sm_90", 2, 128): {
        "forward": (128, 128, 8, 3),
        "queries": (128, 64, 8, 3),
        "keys": (128, 64, 8, 2),
        "decode": (16, 64, 4, 3),
        "bias": (64, 64, 4, 1),
        "forward with options": (128, 64, 8, 3),
        "keys with options": (128, 32, 8, 3),
    },
    ("sm_90", 2, 256): {
        "forward": (128, 64, 8, 2),
        "queries": (64, 32, 4, 2),
        "keys": (64, 32, 8, 2),
        "decode": (16, 32, 4, 3),
        "bias": (64, 64, 4, 1),
        "forward with options": (128, 32, 8, 2),
    },
    ("sm_100", 2, 128): {
        "forward": (128, 64, 8, 3),
        "queries": (128, 32, 8, 3),
        "keys": (64, 32, 8, 3),
        "decode": (16, 64, 4, 3),
        "bias": (64, 64, 4, 1),
    },
    ("sm_80", 2, 128): {
        "forward": (128, 64, 8, 3),
        "queries": (128, 32, 8, 3),
        "keys": (128, 32, 8, 4),
        "backward": (128, 32, 8, 3),
        "decode": (16, 64, 4, 3),
        "bias": (64, 64, 4, 1),
    },
    ("any", 2, 64): {
        "forward": (128, 64, 8, 3),
        "queries": (64, 32, 4, 3),
        "keys": (64, 32, 4, 3),
        "backward": (128, 32, 8, 3),
        "decode": (16, 64, 4, 3),
        "bias": (64, 64, 4, 1),
    },
    ("any", 2, 128): {
        "forward": (128, 32, 8, 2),
        "queries": (64, 32, 4, 2),
        "keys": (64, 32, 4, 2),
        "backward": (64, 16, 4, 2),
        "decode": (16, 64, 4, 2),
        "bias": (32, 32, 4, 1),
    },
    ("any", 2, 256): {
        "forward": (64, 16, 4, 2),
        "queries": (32, 16, 4, 2),
        "keys": (32, 16, 4, 2),
        "decode": (16, 32, 4, 2),
        "bias": (32, 32, 4, 1),
    },
    ("any", 2, 512): {
        "forward": (32, 16, 8, 2),
        "queries": (16, 16, 4, 1),
        "keys": (16, 16, 8, 1),
        "decode": (16, 16, 4, 2),
        "bias": (16, 16, 4, 1),
    },
    ("any", 4, 128): {
        "forward": (32, 16, 4, 2),
        "queries": (32, 16, 4, 2),
        "keys": (32, 16, 4, 2),
        "decode": (8, 32, 4, 2),
        "bias": (16, 16, 4, 1),
    },
    ("any", 4, 256): {
        "forward": (16, 16, 8, 1),
        "queries": (8, 16, 4, 1),
        "keys": (8, 16, 8, 1),
        "decode": (4, 16, 4, 1),
        "bias": (8, 8, 4, 1),
    },
    ("any", 4, 512): {
        "forward": (8, 16, 8, 1),
        "queries": (4, 16, 4, 1),
        "keys": (4, 16, 8, 1),
        "decode": (4, 16, 4, 1),
        "bias": (8, 8, 4, 1),
    },
}
